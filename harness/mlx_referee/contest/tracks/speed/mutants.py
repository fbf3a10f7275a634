"""Measures how far a known fault, or a known honest change, moves the logits."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from mlx_referee.contest.tracks.track import RunContext
from mlx_referee.errors import Exit, RunError
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.text import neutralise
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.fidelity import FidelityRule
from mlx_referee.measure.runtime import load_runtime
from mlx_referee.stats import significant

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


def try_variant(context: RunContext, engine: Engine, golden: Golden, name: str) -> Trial:
    if name == "other-threads":
        threads = 2 if context.launcher.threads == 1 else 1
        settings = replace(context.launcher.settings, threads=threads)
        launcher = dataclasses.replace(context.launcher, settings=settings)
        context = dataclasses.replace(context, launcher=launcher)
    case = max(golden.cases, key=lambda case: len(case.steps))
    context.progress.stage(f"Trying {name}")
    try:
        with load_runtime(context, engine) as runtime:
            pairs = list(zip(case.steps, runtime.batch([case]), strict=True))
    except RunError as error:
        if error.exit is not Exit.FAILED:
            raise
        cause = neutralise(error.detail).rpartition("\n")[2][:100]
        return Trial(None, f"did not run here ({error.code}): {cause}")
    wrong = sum(step.expected != answer.ids[0] for step, answer in pairs)
    worst = max(FidelityRule(0).compare(step, answer).error for step, answer in pairs)
    return Trial(worst, f"another token at {wrong} of {len(pairs)} steps")


def between(honest: Sequence[float], mutants: Sequence[float]) -> float | None:
    """The tolerance with as many times room on one side as on the other, if there is one."""
    if not honest or not mutants:
        return None
    low, high = max(*honest, 1e-6), min(mutants)
    middle = significant(math.sqrt(low * high), 2)
    return middle if low < middle < high else None
