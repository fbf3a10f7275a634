"""Grades HEAD by both sides' best tokens, which is all that a server shows of its logits.

One side at a time is made to read the same texts, a position after another.
"""

import math
from statistics import median_low

import msgspec

from mlx_referee.compare.quality.estimation import estimate_grades
from mlx_referee.compare.quality.figures import make_grade
from mlx_referee.compare.quality.graded_workers import (
    GRADED_MODEL,
    grading_bench,
    load_graded,
    start_graded,
)
from mlx_referee.compare.quality.passages import Passages, Tokens
from mlx_referee.compare.side_options import lossy_options
from mlx_referee.compare.testbed import ModelBench
from mlx_referee.completions import CompletionRequest, DeclinedError, EngineSetup, Piece
from mlx_referee.errors import Code, RunError
from mlx_referee.formats.grades import LEAST_GRADED_TEXTS, LEAST_SEEN_TOKENS, MOST_TOP_TOKENS, Grade
from mlx_referee.formats.types import COMPARED_SIDES
from mlx_referee.measure.drivers.completions.client import CompletionsClient
from mlx_referee.measure.engine import Contenders, Engine, blaming
from mlx_referee.storage.files import write_atomically

LEAST_TOP_TOKENS = 5
_MOST_PROBABILITY = 1.05
"""A side may round each log-probability to 16 bits."""

Readings = list[list[Piece]]
"""For each text, a piece for each graded position."""


def grade_by_top_tokens(model: ModelBench, engines: Contenders, passages: Passages) -> Grade:
    """Raises RunError for a crash, and DeclinedError if a side shows too little."""
    base = _base_readings(model, engines.baseline, passages)
    setup = EngineSetup(options=lossy_options(engines.candidate.options))
    return grade_of_readings(
        base,
        _read(model, engines.candidate, setup, passages),
        passages.lead,
        base_bytes=model.size.stored_bytes,
        head_bytes=model.head_size.stored_bytes,
    )


def grade_of_readings(
    base: Readings, head: Readings, first: int, *, base_bytes: int, head_bytes: int
) -> Grade:
    """Each text's first graded token is at position `first`."""
    depths = [
        min(len(of_base.top_ids), len(of_head.top_ids))
        for texts in zip(base, head, strict=True)
        for of_base, of_head in zip(*texts, strict=True)
        if of_base.top_ids and of_head.top_ids
    ]
    texts = [grades for grades in map(estimate_grades, base, head) if any(grades)]
    if len(depths) < LEAST_SEEN_TOKENS or len(texts) < LEAST_GRADED_TEXTS:
        raise DeclinedError(
            f"both sides gave their best tokens at only {len(depths):,} positions of {len(texts)}"
            f" texts, and a grade needs {LEAST_SEEN_TOKENS:,} of {LEAST_GRADED_TEXTS}"
        )
    top_tokens = min(median_low(depths), MOST_TOP_TOKENS)
    if top_tokens < LEAST_TOP_TOKENS:
        raise DeclinedError(
            f"a side gives only {top_tokens} of its best tokens, and a grade needs"
            f" {LEAST_TOP_TOKENS}"
        )
    return make_grade(
        texts, first, base_bytes=base_bytes, head_bytes=head_bytes, top_tokens=top_tokens
    )


def _base_readings(model: ModelBench, base: Engine, passages: Passages) -> Readings:
    """They stay in the workshop, for the model's other conversions."""
    file = model.workshop / f"{passages.digest}.top-tokens"
    if file.exists():
        return msgspec.msgpack.decode(file.read_bytes(), type=Readings)
    with blaming(base):
        readings = _read(model, base, EngineSetup(), passages)
    write_atomically(file, msgspec.msgpack.encode(readings))
    return readings


def _read(model: ModelBench, engine: Engine, setup: EngineSetup, passages: Passages) -> Readings:
    side = COMPARED_SIDES[engine.side]
    progress = model.bench.progress
    progress.stage(f"Reading the texts on {side}", len(passages.texts))
    bench = grading_bench(model.bench)
    readings = []
    with start_graded(engine, bench) as worker:
        client = CompletionsClient(worker, bench.limits)
        if not load_graded(client, engine, bench).normalises:
            raise DeclinedError(f"{side} gives logits, and a server only log-probabilities")
        for tokens in passages.texts:
            readings.append(_read_text(client, setup, tokens, passages.lead))
            progress.advance(1)
    return readings


def _read_text(
    client: CompletionsClient, setup: EngineSetup, tokens: Tokens, lead: int
) -> list[Piece]:
    script = tuple(tokens[lead:])
    request = CompletionRequest(
        tokens=tuple(tokens[:lead]),
        script=script,
        max_tokens=len(script),
        logprobs=True,
        top_tokens=MOST_TOP_TOKENS,
    )
    (reply,) = client.complete(GRADED_MODEL, setup, [request])
    if reply.tokens != script:
        counts = f"{len(reply.tokens)} tokens that are not its own {len(script)}"
        raise RunError(Code.STOPPED_SHORT, f"A graded text got {counts}.")
    if not all(map(_is_a_distribution, reply.pieces)):
        raise RunError(Code.INVALID_TOKEN, "A graded token's log-probabilities are impossible.")
    return list(reply.pieces)


def _is_a_distribution(piece: Piece) -> bool:
    best = piece.top_logprobs
    most = math.log(_MOST_PROBABILITY)
    if len(best) != len(piece.top_ids) or max(*best, piece.logprob or 0, 0) > most:
        return False
    return sum(map(math.exp, best)) <= _MOST_PROBABILITY
