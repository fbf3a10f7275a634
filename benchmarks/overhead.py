"""Tokens a second through the sandbox and protocol, against the same runtime in a plain loop.

A shared machine drifts by far more than 2%, so the two take turns in the stints of a run, with the
idle one stopped. Each pair of processes is fresh.
"""

import json
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from statistics import geometric_mean
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks.bench import at_least, dense_context, plain, with_interval
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.speed.work import SpeedWork
from mlx_referee.formats.timings import DECODE, PREFILL
from mlx_referee.measure.alternation import alternating, run_alone
from mlx_referee.measure.driver import WHOLE_TASK, SessionPlan, Stint
from mlx_referee.measure.drivers.fed_tokens.driver import FedTokens, steps_in_stint
from mlx_referee.measure.drivers.fed_tokens.requests import FedRequest, Step
from mlx_referee.measure.pairing import Pairing, open_pairing
from mlx_referee.measure.runtime import LoadedRuntime
from mlx_referee.stats import paired_estimate

PAIRS = 8


class TimedSteps(NamedTuple):
    """Steps, and the seconds that each took on either side."""

    steps: list[Step]
    sandboxed: list[float]
    plain: list[float]

    def rate(self, seconds: Sequence[float], phase: str) -> float:
        """Return one side's tokens a second."""
        chosen = [n for n, step in enumerate(self.steps) if step.prefill == (phase == PREFILL)]
        return sum(len(self.steps[n].tokens) for n in chosen) / sum(seconds[n] for n in chosen)


class PlainRequest:
    """One request in the plain loop. It takes the same steps in a stint as a worker does."""

    def __init__(self, process: "subprocess.Popen[bytes]", steps: Sequence[Step]) -> None:
        self._process = process
        self._steps = steps
        self.step_seconds: list[float] = []

    def run(self, stint: Stint) -> None:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        waiting = self._steps[len(self.step_seconds) :]
        steps = [asdict(step) for step in waiting[: steps_in_stint(waiting, stint)]]
        self._process.send_signal(signal.SIGCONT)
        self._process.stdin.write(json.dumps(steps).encode() + b"\n")
        self.step_seconds += json.loads(self._process.stdout.readline())
        self._process.send_signal(signal.SIGSTOP)


def time_a_pair(
    context: RunContext, pairing: Pairing, driver: FedTokens, plan: SessionPlan[FedRequest]
) -> TimedSteps:
    def prime(runtime: LoadedRuntime) -> None:
        run_alone(driver, runtime, plan.warm_up)

    engine = context.baseline
    timed = TimedSteps(steps=[], sandboxed=[], plain=[])
    with (
        plain(context, "loop", str(engine.code), str(engine.weights)) as process,
        pairing.loaded([engine], prime) as (runtime,),
    ):
        for request in plan.warm_up:
            PlainRequest(process, request.steps(context.chunk_tokens)).run(WHOLE_TASK)
        pace = driver.pace(run_alone(driver, runtime, plan.warm_up))
        stint = Stint(context.stint_seconds, pace)
        orders = alternating(["plain", "sandboxed"])
        for request in plan.tasks:
            in_plain_loop = PlainRequest(process, request.steps(context.chunk_tokens))
            in_worker = driver.begin(runtime, request, earlier=[])
            while in_worker.busy:
                for side in next(orders):
                    running = in_plain_loop if side == "plain" else in_worker
                    running.run(stint)
            result = in_worker.finish()
            timed.steps.extend(result.steps)
            timed.sandboxed.extend(result.step_seconds)
            timed.plain.extend(in_plain_loop.step_seconds)
    return timed


def report(phase: str, pairs: Sequence[TimedSteps]) -> bool:
    in_worker = [pair.rate(pair.sandboxed, phase) for pair in pairs]
    in_plain_loop = [pair.rate(pair.plain, phase) for pair in pairs]
    estimate = paired_estimate([a / b for a, b in zip(in_worker, in_plain_loop, strict=True)])
    print(
        f"{phase}: sandboxed {geometric_mean(in_worker):.2f} tok/s,"
        f" plain {geometric_mean(in_plain_loop):.2f}; ratio {with_interval(estimate)}"
    )
    return at_least(f"{phase}, sandboxed over plain", estimate.ratio, 0.98)


def main() -> bool:
    with dense_context() as (context, golden), open_pairing(context) as pairing:
        work = SpeedWork(context, golden)
        official = replace(context.challenge.official, sessions=PAIRS)
        plans = work.session_plans("official", official, range(PAIRS))
        pairs = [time_a_pair(context, pairing, work.session_driver, p) for p in plans.values()]
    met = [report(phase, pairs) for phase in (PREFILL, DECODE)]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
