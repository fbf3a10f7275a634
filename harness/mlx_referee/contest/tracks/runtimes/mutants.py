"""Puts known faults, and known honest changes, through a track's public gate."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.rules import SIXTEEN_BITS
from mlx_referee.contest.tracks.runtimes.work import GateTasks
from mlx_referee.errors import Exit, RunError
from mlx_referee.formats.challenge import Allowance
from mlx_referee.formats.text import neutralise
from mlx_referee.measure.accuracy import AllReplies, RequestErrors, rms
from mlx_referee.measure.driver import Driver
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.fidelity import PART_ROOM
from mlx_referee.measure.untimed import UntimedPair, results_to_compare, run_untimed, untimed_work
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
class VariantTrial:
    """A variant's errors. If there are none, it either `crashed` or does not suit the model."""

    errors: Sequence[RequestErrors] = ()
    note: str = ""
    crashed: bool = False


class VariantTrials:
    """Runs the baseline once, and then any number of variants on the same tasks."""

    def __init__(self, context: RunContext, driver: Driver[Any, Any], tasks: GateTasks) -> None:
        self._context = context
        self._driver = driver
        self._tasks = tasks
        context.progress.stage("Running the baseline", untimed_work(tasks.plan))
        self._baseline = run_untimed(context, driver, context.baseline, tasks.plan)

    def run(self, engine: Engine, name: str, decode_steps: int) -> VariantTrial:
        """Run one variant in `engine`, which is a copy of fixtures/variants."""
        (engine.code / "variant.txt").write_text(name)
        (engine.code / "steps.txt").write_text(str(decode_steps))
        plan = self._tasks.plan
        possible = dataclasses.replace(plan, tasks=plan.tasks[: len(self._baseline.results)])
        self._context.progress.stage(f"Trying {name}", untimed_work(possible))
        variant = run_untimed(self._bench_for(name), self._driver, engine, possible)
        collector = self._driver.collector()
        try:
            pair = UntimedPair(self._baseline, variant)
            given = results_to_compare(pair, required=len(self._tasks.cases))
            collector.add(plan.noise_seed, self._baseline.results, given)
        except RunError as error:
            if error.exit is not Exit.FAILED:
                raise
            return _stopped(error)
        return VariantTrial(collector.errors())

    def _bench_for(self, name: str) -> RunContext:
        context = self._context
        launcher = context.launcher
        if name == "other-threads":
            launcher = launcher.with_threads(2 if launcher.threads == 1 else 1)
        # Stock mlx-lm holds the whole model, even where the contest is about streaming it.
        # A variant's speed is not in question, and it has no batches and no prompt cache.
        limits = replace(
            context.limits,
            memory_gb=context.machine.memory_gb,
            request_seconds=1e5,
            run_seconds=1e6,
        )
        return dataclasses.replace(context, launcher=launcher, limits=limits, cold_files=False)


def _stopped(error: RunError) -> VariantTrial:
    cause = neutralise(error.detail).rpartition("\n")[2]
    if _DOES_NOT_APPLY in cause:
        return VariantTrial(note=f"does not apply: {cause.partition(_DOES_NOT_APPLY)[2]}")
    return VariantTrial(note=f"error ({error.code}): {cause[:200]}", crashed=True)


def allowance_for(
    name: str, errors: Sequence[RequestErrors], parts: Sequence[Sequence[RequestErrors]]
) -> Allowance:
    """Measure what a lower precision adds to the baseline's error, or for arithmetic, replaces.

    It also has to suffice in each of the `parts`, with the extra room that a part gets.
    """

    def added_error(requests: Sequence[RequestErrors], column: str) -> float:
        replies = AllReplies.of(requests)
        whole = rms(replies.candidate[column][replies.has_reference])
        rounding = 0 if name == SIXTEEN_BITS else replies.baseline_error(column)
        return math.sqrt(max(whole**2 - rounding**2, 0))

    def allowed_error(column: str) -> float:
        in_parts = [added_error(part, column) / PART_ROOM for part in parts]
        needed = max([added_error(errors, column), *in_parts])
        return significant(ALLOWANCE_ROOM * needed, 2)

    return Allowance(name=name, error=allowed_error("top"), tail_error=allowed_error("tail"))
