"""From the graded tokens to a grade's figures, and to what they mean for the verdict. Pure."""

import math
from collections.abc import Sequence
from statistics import fmean, median

import numpy as np

from mlx_referee.completions import TokenGrade
from mlx_referee.formats.comparison import ModelRecord, Quality
from mlx_referee.formats.grades import (
    LEAST_GRADED_TOKENS,
    LEAST_SEEN_TOKENS,
    POSITION_RANGES,
    Grade,
    PositionGrade,
    TextGrade,
)
from mlx_referee.formats.types import MAX_AMOUNT
from mlx_referee.stats import significant, t_critical

ROUNDING_KL = 2e-6
"""What the checks' limit for float32, an error of 0.002, comes to as a KL divergence."""
_RARE_KL = 1e-4
"""Rounding may pick another expert in a text or two, so the mean of all gets this much room."""
_SHORT_TOKENS = 1024
_FIGURES = 6


def make_grade(
    texts: Sequence[Sequence[TokenGrade | None]],
    first: int,
    *,
    base_bytes: int,
    head_bytes: int,
    top_tokens: int | None = None,
) -> Grade:
    """Each text's first graded token is at position `first`. One that was left out is None."""
    graded = [[token for token in text if token] for text in texts]
    every_kl = [token.kl for text in graded for token in text]
    return Grade(
        texts=tuple(_text_grade(text) for text in graded),
        kl_p99=_figure(float(np.percentile(every_kl, 99))),
        by_position=tuple(_by_position(texts, first)),
        base_bytes=base_bytes,
        head_bytes=head_bytes,
        top_tokens=top_tokens,
    )


def _text_grade(text: Sequence[TokenGrade]) -> TextGrade:
    return TextGrade(
        tokens=len(text),
        kl=_figure(fmean(token.kl for token in text)),
        agreeing=sum(token.agrees for token in text),
        base_loss=_figure(fmean(token.base_loss for token in text)),
        head_loss=_figure(fmean(token.head_loss for token in text)),
    )


def _by_position(texts: Sequence[Sequence[TokenGrade | None]], first: int) -> list[PositionGrade]:
    longest = max(map(len, texts))
    width = math.ceil(longest / POSITION_RANGES)
    ranges = []
    for start in range(0, longest, width):
        end = min(start + width, longest)
        if every_kl := [token.kl for text in texts for token in text[start:end] if token]:
            kl = _figure(fmean(every_kl))
            ranges.append(PositionGrade(first=first + start, last=first + end - 1, kl=kl))
    return ranges


def quality_of(model: ModelRecord, max_kl: float | None) -> Quality | None:
    grade = model.grade
    if grade is None:
        return None
    tokens = graded_tokens(grade)
    kl = _mean_kl(grade)
    margin = t_critical(len(grade.texts) - 1) * _standard_error(grade)
    high = _figure(kl + margin)
    more_loss = sum(text.tokens * (text.head_loss - text.base_loss) for text in grade.texts)
    return Quality(
        model=model.base_model or model.model,
        head_model=model.model,
        tokens=tokens,
        kl=_figure(kl),
        kl_ci95=(_figure(kl - margin), high),
        kl_p99=grade.kl_p99,
        top1_agreement=_figure(sum(text.agreeing for text in grade.texts) / tokens),
        perplexity_ratio=_figure(math.exp(min(more_loss / tokens, math.log(MAX_AMOUNT)))),
        under_limit=None if max_kl is None else high < max_kl,
    )


def graded_tokens(grade: Grade) -> int:
    return sum(text.tokens for text in grade.texts)


def has_enough_tokens(grade: Grade) -> bool:
    least = LEAST_GRADED_TOKENS if grade.top_tokens is None else LEAST_SEEN_TOKENS
    return graded_tokens(grade) >= least


def is_beyond_rounding(grade: Grade) -> bool:
    """A position's angle is rounded in proportion to the position, and KL goes by the square."""
    if grade.top_tokens is not None:  # a server's rounding is its own, and the checks measure it
        return False
    room = max(grade.by_position[-1].last / _SHORT_TOKENS, 1) ** 2
    in_most_texts = median(text.kl for text in grade.texts) > ROUNDING_KL * room
    return in_most_texts or _mean_kl(grade) > max(_RARE_KL, ROUNDING_KL * room)


def is_estimated_over(model: ModelRecord, max_kl: float | None) -> bool:
    """The checks allow for a server's rounding, and so may pass a loss that a limit does not."""
    quality = quality_of(model, max_kl)
    if quality is None or max_kl is None or model.grade is None or model.grade.top_tokens is None:
        return False
    return quality.kl_ci95[0] > max(max_kl, _RARE_KL)


def _mean_kl(grade: Grade) -> float:
    return sum(text.tokens * text.kl for text in grade.texts) / graded_tokens(grade)


def _standard_error(grade: Grade) -> float:
    """The tokens of one text go together, so each text is one sample, weighted by its length."""
    count = len(grade.texts)
    mean = _mean_kl(grade)
    squares = sum((text.tokens * (text.kl - mean)) ** 2 for text in grade.texts)
    return math.sqrt(squares * count / (count - 1)) / graded_tokens(grade)


def _figure(value: float) -> float:
    return significant(min(value, MAX_AMOUNT), _FIGURES) if value > 0 else 0.0
