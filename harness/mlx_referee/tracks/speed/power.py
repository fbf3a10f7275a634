"""Measures how far a known fault, or a known honest change, moves the logits."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from mlx_referee.errors import Exit, RunError
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.text import neutralise
from mlx_referee.stats import significant
from mlx_referee.tracks.runtime import load_runtime
from mlx_referee.tracks.speed.fidelity import compare
from mlx_referee.tracks.track import Arena, Contender

HONEST = (
    "unchanged",
    "other-threads",
    "other-chunks",
    "fused-projections",
    "compiled",
    "plain-attention",
    "split-sums",
)
MUTANTS = (
    "weights-8-bit",
    "weights-4-bit",
    "cache-8-bit",
    "layer-skipped",
    "short-window",
    "wrong-rope-base",
    "position-off-by-one",
    "late-fault",
)


@dataclass(frozen=True)
class Trial:
    """`error` is the largest over a full case, or None if the variant does not suit the model."""

    error: float | None
    note: str


def try_variant(arena: Arena, contender: Contender, golden: Golden, name: str) -> Trial:
    if name == "other-threads":
        threads = 2 if arena.launcher.threads == 1 else 1
        settings = replace(arena.launcher.settings, threads=threads)
        launcher = dataclasses.replace(arena.launcher, settings=settings)
        arena = dataclasses.replace(arena, launcher=launcher)
    case = max(golden.cases, key=lambda case: len(case.steps))
    arena.progress.stage(f"Trying {name}")
    try:
        with load_runtime(arena, contender) as runtime:
            pairs = list(zip(case.steps, runtime.batch([case]), strict=True))
    except RunError as error:
        if error.exit is not Exit.FAILED:
            raise
        cause = neutralise(error.detail).rpartition("\n")[2][:100]
        return Trial(None, f"did not run here ({error.code}): {cause}")
    wrong = sum(step.expected != answer.ids[0] for step, answer in pairs)
    worst = max(compare(step, answer, 0).error for step, answer in pairs)
    return Trial(worst, f"another token at {wrong} of {len(pairs)} steps")


def between(honest: Sequence[float], mutants: Sequence[float]) -> float | None:
    """The tolerance with as many times room on one side as on the other, if there is one."""
    if not honest or not mutants:
        return None
    low, high = max(*honest, 1e-6), min(mutants)
    middle = significant(math.sqrt(low * high), 2)
    return middle if low < middle < high else None
