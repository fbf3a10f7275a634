"""Repeated runs of the dense example on short cases: how close do they come to the truth?

    python -m benchmarks.noise [EXPERIMENT ...]   measure what is missing, then report
    python -m benchmarks.noise --report           only report

Each experiment's runs and sessions are fixed below, before any is measured.
"""

import dataclasses
import math
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from time import monotonic
from typing import Any

import msgspec
from msgspec.structs import replace

from benchmarks.bench import PLAIN, ROOT, at_least, at_most, converted, like_a_worker
from benchmarks.ledger import Ledger
from benchmarks.short_cases import PAIR, PROMPT_TOKENS, altered, short_context
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.benchmark import time_outside_a_run
from mlx_referee.contest.tracks.speed.work import SpeedWork
from mlx_referee.formats.challenge import Scoring
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.timings import DECODE, PREFILL, Session
from mlx_referee.isolation.caps import reserved_cores
from mlx_referee.measure.clock import RunTime
from mlx_referee.measure.sample_size import SessionNoise
from mlx_referee.measure.speedups import Speedups, estimate_speedups
from mlx_referee.stats import weighted_score

THREE_PERCENT_SLOWER = """
from time import perf_counter

def step(self, tokens, honest=Runtime.step):
    began = perf_counter()
    logits = honest(self, tokens)
    if len(tokens) == 1:
        mx.eval(logits)
        until = began + (perf_counter() - began) * 1.03
        while perf_counter() < until:
            pass
    return logits

Runtime.step = step
"""
BURSTS = """
import os, random, sys, time
os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
draw = random.Random(sys.argv[1]).expovariate
while True:
    until = time.monotonic() + draw(1)
    while time.monotonic() < until:
        pass
    time.sleep(draw(0.5))
"""
STOCK = "stock"
"""The name of the runs of mlx_lm.benchmark."""
STOCK_RUNS = 7
STOCK_TRIALS = 27
"""Two runs of that many trials take as long as one run of `same`."""
RULES = Scoring()
WEIGHTS = {DECODE: RULES.decode_weight, PREFILL: RULES.prefill_weight}


@dataclass(frozen=True, kw_only=True)
class Experiment:
    runs: int
    sessions: int
    addition: str = ""
    """Code for the end of the candidate's runtime.py."""
    prefills: int = PAIR.prefills
    neighbour: bool = False
    cores: int = 0
    workload: dict[str, Any] = field(default_factory=dict)


EXPERIMENTS = {
    "same": Experiment(runs=10, sessions=10),
    "planted": Experiment(runs=10, sessions=6, addition=THREE_PERCENT_SLOWER, prefills=3),
    "neighbour": Experiment(runs=10, sessions=6, neighbour=True),
    "one-core": Experiment(runs=6, sessions=10, cores=1),
    "whole-requests": Experiment(runs=1, sessions=8, workload={"stint_seconds": 1e6}),
    "exclusive": Experiment(runs=1, sessions=8, workload={"schedule": "exclusive"}),
}


def missing_pieces(name: str) -> int:
    wanted = STOCK_RUNS
    if name != STOCK:
        experiment = EXPERIMENTS[name]
        wanted = experiment.runs * experiment.sessions // PAIR.sessions
    return wanted - len(Ledger(name).pieces)


def add_piece(context: RunContext, golden: Golden, name: str) -> None:
    """Add two sessions, or one run of mlx_lm.benchmark."""
    ledger = Ledger(name)
    if name == STOCK:
        ledger.add(lambda: _run_stock(context))
        return
    experiment = EXPERIMENTS[name]
    adjusted = _adjusted(context, experiment)
    work = SpeedWork(adjusted, golden)
    plan = replace(PAIR, prefills=experiment.prefills)
    with altered(adjusted, experiment.addition) as candidate:

        def time_a_pair() -> dict[str, Any]:
            with _neighbour(seed=len(ledger.pieces)) if experiment.neighbour else nullcontext():
                began = monotonic()
                sessions = time_outside_a_run(adjusted, work, candidate, plan)
                return {"seconds": monotonic() - began, "sessions": msgspec.to_builtins(sessions)}

        ledger.add(time_a_pair)


def _adjusted(context: RunContext, experiment: Experiment) -> RunContext:
    workload = replace(context.challenge.workload, **experiment.workload)
    cores = reserved_cores(experiment.cores) or context.launcher.cores
    return dataclasses.replace(
        context,
        challenge=replace(context.challenge, workload=workload),
        launcher=dataclasses.replace(context.launcher, cores=cores),
        stint_seconds=experiment.workload.get("stint_seconds", context.stint_seconds),
        run_time=RunTime(),  # or all the pieces together would have to fit in limits.run_seconds
    )


@contextmanager
def _neighbour(seed: int) -> Iterator[None]:
    """Keep one core busy for a second and idle for two, on average."""
    with subprocess.Popen([sys.executable, "-c", BURSTS, str(seed)]) as process:
        try:
            yield
        finally:
            process.kill()


def _run_stock(context: RunContext) -> dict[str, float]:
    sizes = ["-p", str(PROMPT_TOKENS), "-g", str(PAIR.decode_tokens), "-n", str(STOCK_TRIALS)]
    with converted(context) as model:
        command = [*PLAIN, "mlx_lm", "--model", model, *sizes]
        began = monotonic()
        printed = subprocess.check_output(command, cwd=ROOT, text=True, env=like_a_worker(context))
        seconds = monotonic() - began
    averages = printed.splitlines()[-1]
    prefill, decode = re.findall(r"_tps=([0-9.]+)", averages)
    return {"seconds": seconds, "score": weighted_score(float(decode), float(prefill))}


def show_runs(name: str) -> list[Speedups]:
    """Print and return an experiment's finished runs."""
    ledger = Ledger(name)
    size = EXPERIMENTS[name].sessions
    stored = [session for piece in ledger.pieces for session in piece["sessions"]]
    sessions = msgspec.convert(stored, list[Session])
    ends = range(size, len(sessions) + 1, size)
    runs = [estimate_speedups(sessions[end - size : end], WEIGHTS) for end in ends]
    if not runs:
        return []
    seconds = fmean(piece["seconds"] for piece in ledger.pieces) / PAIR.sessions
    noise = SessionNoise([score for run in runs for score in run.overall.by_session], seconds)
    print(
        f"\n{name}: {len(runs)} runs of {size} sessions, {size * seconds:.0f} s each;"
        f" {ledger.cut_off} pieces cut off; {noise.spread:.2%} of noise a session"
    )
    for run in runs:
        print(
            f"  {_score(run):.4f} ±{run.overall.half_width:.2%} {run.overall.change};"
            f" decode {_speedup(run, DECODE):.4f}, prefill {_speedup(run, PREFILL):.4f}"
        )
    return runs


def _score(run: Speedups) -> float:
    return run.overall.estimate.ratio


def _speedup(run: Speedups, phase: str) -> float:
    return run.parts[phase].estimate.ratio


def _is_precise(run: Speedups) -> bool:
    return abs(_score(run) - 1) <= 0.01 and run.overall.half_width <= 0.01


def _finds_the_slowdown(run: Speedups) -> bool:
    return run.overall.change == "slower" and 1.02 <= 1 / _speedup(run, DECODE) <= 1.04


def _fails_a_floor(run: Speedups) -> bool:
    too_slow_in_decode = _speedup(run, DECODE) < RULES.decode_floor
    return too_slow_in_decode or _speedup(run, PREFILL) < RULES.prefill_floor


def report() -> bool:
    """A target that counts runs is missed until enough of them have been made."""
    runs = {name: show_runs(name) for name in EXPERIMENTS}
    precise = sum(_is_precise(run) for run in runs["same"])
    found = sum(_finds_the_slowdown(run) for run in runs["planted"])
    undisturbed = sum(abs(_score(run) - 1) <= 0.02 for run in runs["neighbour"])
    print()
    met = [
        at_least("Same code within 1%, with a half-width of 1%", precise, 9),
        at_least("Planted 3% called slower, and measured at 2 to 4%", found, 9),
        at_least("Beside a neighbour, within 2%", undisturbed, 9),
    ]
    if runs["neighbour"]:
        floored = sum(_fails_a_floor(run) for run in runs["neighbour"])
        met.append(at_most("Beside a neighbour, failed on a floor", floored, 0))
    else:
        print("Beside a neighbour, failed on a floor: skipped")
    met.append(_report_against_stock(runs["same"]))
    return all(met)


def _report_against_stock(same: Sequence[Speedups]) -> bool:
    pieces = Ledger(STOCK).pieces
    if len(pieces) < 3 or len(same) < 2:
        return False
    stock = _distance_from_1([b["score"] / a["score"] for a, b in pairwise(pieces)])
    referee = _distance_from_1([_score(run) for run in same])
    print(f"mlx_lm.benchmark: {len(pieces)} runs of {fmean(p['seconds'] for p in pieces):.0f} s")
    print(f"Root mean square distance from 1: {referee:.2%}, and {stock:.2%} for its neighbours")
    return at_most("Spread, over mlx_lm.benchmark's", referee / stock, 0.25)


def _distance_from_1(ratios: Sequence[float]) -> float:
    return math.sqrt(fmean(math.log(ratio) ** 2 for ratio in ratios))


def main(names: list[str]) -> bool:
    if names != ["--report"]:
        with short_context() as (context, golden):
            for name in names or [*EXPERIMENTS, STOCK]:
                for _ in range(missing_pieces(name)):
                    add_piece(context, golden, name)
    return report()


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
