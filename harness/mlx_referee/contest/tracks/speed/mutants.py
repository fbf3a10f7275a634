"""Puts known faults, and known honest changes, through the public gate."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.rules import SIXTEEN_BITS
from mlx_referee.errors import Exit, RunError
from mlx_referee.formats.challenge import Allowance
from mlx_referee.formats.text import neutralise
from mlx_referee.measure.comparison import Compared, rms
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.fidelity import joined
from mlx_referee.measure.gate import Answers, Requests, answer, compare_answers, work_of
from mlx_referee.stats import significant

HONEST = (
    "unchanged",
    "other-threads",
    "other-chunks",
    "fused-projections",
    "compiled",
    "plain-attention",
    "split-sums",
    "one-flipped-expert",
)
MUTANTS = (
    "weights-8-bit",
    "weights-4-bit",
    "weights-fewer-bits",
    "cache-8-bit",
    "layer-skipped",
    "short-window",
    "wrong-rope-base",
    "position-off-by-one",
    "late-fault",
    "expert-skipped",
    "smaller-top-k",
)
ALLOWABLE = (*MUTANTS, SIXTEEN_BITS)
"""The last is tried only when it is named: a GPU does it anyway, and on a CPU it is very slow."""
ALLOWANCE_ROOM = 1.15
"""An allowance is measured on the public cases, and has to hold on other texts too."""
_DOES_NOT_APPLY = "DoesNotApplyError: "


@dataclass(frozen=True)
class Trial:
    """A variant's replies. If there are none, it either `crashed` or does not suit the model."""

    compared: Sequence[Compared] = ()
    note: str = ""
    crashed: bool = False


def try_variant(
    context: RunContext, engine: Engine, name: str, requests: Requests, trusted: Answers, seed: str
) -> Trial:
    """Run one variant in `engine`, a copy of fixtures/variants, and compare it with `trusted`."""
    (engine.code / "variant.txt").write_text(name)
    (engine.code / "steps.txt").write_text(str(context.challenge.golden_steps))
    launcher = context.launcher
    if name == "other-threads":
        launcher = launcher.with_threads(2 if launcher.threads == 1 else 1)
    bench = dataclasses.replace(
        context,
        launcher=launcher,
        # Stock mlx-lm holds the whole model, even where the contest is about streaming it.
        limits=replace(context.limits, memory_gb=context.machine.memory_gb, run_seconds=1e6),
        cold_files=False,
    )
    context.progress.stage(f"Trying {name}", work_of(context, requests))
    given = answer(bench, engine, requests[: len(trusted.readings)], seed)
    try:
        return Trial(compare_answers(context, requests, trusted, given))
    except RunError as error:
        if error.exit is not Exit.FAILED:
            raise
        cause = neutralise(error.detail).rpartition("\n")[2]
        if _DOES_NOT_APPLY in cause:
            return Trial(note=f"does not apply: {cause.partition(_DOES_NOT_APPLY)[2]}")
        return Trial(note=f"error ({error.code}): {cause[:200]}", crashed=True)


def allowance_for(name: str, trial: Trial) -> Allowance:
    """Measure what a lower precision adds to the baseline's error, or for arithmetic, replaces."""
    candidate, baseline, in_golden = joined(trial.compared)

    def figure(kind: str) -> float:
        own = 0 if name == SIXTEEN_BITS else rms(baseline[kind][in_golden])
        added = math.sqrt(max(rms(candidate[kind][in_golden]) ** 2 - own**2, 0))
        return significant(ALLOWANCE_ROOM * added, 2)

    return Allowance(name=name, error=figure("top"), tail_error=figure("tail"))


def between(honest: Sequence[float], mutants: Sequence[float]) -> float | None:
    """Return the tolerance with as many times room on one side as on the other, if there is one."""
    if not honest or not mutants:
        return None
    low, high = max(*honest, 1e-6), min(mutants)
    middle = significant(math.sqrt(low * high), 2)
    return middle if low < middle < high else None
