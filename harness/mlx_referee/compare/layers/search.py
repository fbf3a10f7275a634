"""Chooses a case in which two sides disagree, and has their layers compared on it."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlx_referee.compare.checks import names
from mlx_referee.compare.checks.case import SideReading
from mlx_referee.compare.checks.checked_side import CheckedSide, CheckedSides, CheckSubject
from mlx_referee.compare.checks.exchanges import random_tokens
from mlx_referee.compare.checks.model_shape import read_shape
from mlx_referee.compare.checks.plain_pass import PlainPassCase
from mlx_referee.compare.checks.verdicts import JudgedCase
from mlx_referee.compare.layers.locating import locate
from mlx_referee.compare.layers.tapped_sides import TappedSides
from mlx_referee.compare.testbed import ModelBench
from mlx_referee.formats.divergence import LayerSearch

TOKENS_IN_16_BITS = 64


@dataclass(frozen=True, kw_only=True)
class Disagreement:
    subject: CheckSubject
    tokens: tuple[int, ...]
    yardstick: CheckedSide


def search_layers(
    judged: Sequence[JudgedCase], sides: CheckedSides, model: ModelBench, are_shipped: bool
) -> LayerSearch | None:
    """Return None if the sides agree. No worker is asked anything then."""
    found = find_disagreement(judged, sides)
    if found is None:
        return None
    subject = found.subject
    shape = read_shape(subject.folder or model.bench.model_folder)
    tokens = found.tokens
    if not are_shipped:  # a runtime.py takes one chunk in a pass
        tokens = tokens[: model.bench.chunk_tokens]
    model.bench.progress.stage("Looking for the layer that differs")
    search = locate(
        TappedSides(
            yardstick=found.yardstick,
            head=sides.head,
            subject=subject,
            workshop=model.workshop,
            fit_together=sides.fit_together,
        ),
        tokens,
        against="BASE" if found.yardstick is sides.base else "the reference",
        has_ties=shape.has_experts or shape.has_sparse_index,
        has_all_logits=are_shipped,
    )
    # A fault in 16 bits may well lie in a cache or a batch, where this does not look.
    return search if subject.float32 or search.divergence else None


def find_disagreement(judged: Sequence[JudgedCase], sides: CheckedSides) -> Disagreement | None:
    return _in_the_plain_pass(judged, sides) or _in_16_bits(judged, sides)


def _in_the_plain_pass(judged: Sequence[JudgedCase], sides: CheckedSides) -> Disagreement | None:
    """Take the user's own model if it shows the difference, and the shortest text that does."""
    found = []
    for each in judged:
        yardstick = _yardstick(each, sides)
        if isinstance(each.case, PlainPassCase) and yardstick:
            subject = each.case.subject
            tokens = each.case.text_tokens
            found.append(Disagreement(subject=subject, tokens=tokens, yardstick=yardstick))

    def rank(each: Disagreement) -> tuple[bool, bool, int]:
        return each.subject.folder is not None, each.subject.is_quantised, len(each.tokens)

    return min(found, key=rank, default=None)


def _yardstick(judged: JudgedCase, sides: CheckedSides) -> CheckedSide | None:
    """Return the side that HEAD disagrees with, if there is one."""
    base = judged.base
    head = judged.head
    if not isinstance(head, SideReading) or judged.verdict in ("passed", "new", "skipped"):
        return None
    reference = sides.reference
    has_loaded = reference is not None and reference.float_type(judged.case.subject) is not None
    if head.right is False and has_loaded:
        return reference
    return sides.base if isinstance(base, SideReading) and sides.base is not sides.head else None


def _in_16_bits(judged: Sequence[JudgedCase], sides: CheckedSides) -> Disagreement | None:
    """Where the sides agree in float32, HEAD may still overflow in the model's own type."""
    plain_passes = {
        each.case.subject: each.case for each in judged if isinstance(each.case, PlainPassCase)
    }
    for each in judged:
        subject = each.case.subject
        plain = plain_passes.get(subject.in_float32())
        both_ran = isinstance(each.base, SideReading) and isinstance(each.head, SideReading)
        if each.case.check == names.OWN_TYPE and each.verdict == "changed" and both_ran and plain:
            length = min(TOKENS_IN_16_BITS, plain.length)
            tokens = random_tokens([plain.seed], length, plain.vocabulary)
            return Disagreement(subject=subject, tokens=tokens, yardstick=sides.base)
    return None
