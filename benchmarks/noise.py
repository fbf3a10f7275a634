"""Repeated runs of the dense example on short cases: how close do they come to the truth?

    python -m benchmarks.noise [SCENARIO ...]     measure what is missing, then report
    python -m benchmarks.noise --report           only report

Each scenario's runs and sessions are fixed below, before any is measured.
"""

import dataclasses
import math
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
from mlx_referee.contest.tracks.speed.noise_sample import time_plan
from mlx_referee.formats.challenge import Scoring
from mlx_referee.formats.golden import Golden
from mlx_referee.isolation.caps import reserved_cores
from mlx_referee.measure.sample_size import SessionNoise
from mlx_referee.measure.sessions import Session
from mlx_referee.measure.speedups import Speedups, speedups_of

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
STOCK_RUNS, STOCK_TRIALS = 7, 27
"""Two runs of that many trials take as long as one run of `same`."""


@dataclass(frozen=True)
class Scenario:
    runs: int
    sessions: int
    addition: str = ""
    prefills: int = PAIR.prefills
    neighbour: bool = False
    cores: int = 0
    workload: dict[str, Any] = field(default_factory=dict)


SCENARIOS = {
    "same": Scenario(10, 10),
    "planted": Scenario(10, 6, THREE_PERCENT_SLOWER, prefills=3),
    "neighbour": Scenario(10, 6, neighbour=True),
    "one-core": Scenario(6, 10, cores=1),
    "whole-requests": Scenario(1, 8, workload={"stint_seconds": 1e6}),
    "exclusive": Scenario(1, 8, workload={"schedule": "exclusive"}),
}


def missing_pieces(name: str) -> int:
    wanted = STOCK_RUNS if name == "stock" else SCENARIOS[name].runs * SCENARIOS[name].sessions // 2
    return wanted - len(Ledger(name).pieces)


def add_piece(context: RunContext, golden: Golden, name: str) -> None:
    """Two sessions, or one run of mlx_lm.benchmark."""
    ledger = Ledger(name)
    if name == "stock":
        ledger.add(lambda: _stock(context))
        return
    scenario = SCENARIOS[name]
    workload = replace(context.challenge.workload, **scenario.workload)
    cores = reserved_cores(scenario.cores) or context.launcher.cores
    context = dataclasses.replace(
        context,
        challenge=replace(context.challenge, workload=workload),
        launcher=dataclasses.replace(context.launcher, cores=cores),
    )
    context.spent.clear()
    with altered(context, scenario.addition) as candidate:

        def measure() -> dict[str, Any]:
            with _neighbour(len(ledger.pieces)) if scenario.neighbour else ExitStack():
                began, plan = monotonic(), replace(PAIR, prefills=scenario.prefills)
                sessions = time_plan(context, candidate, golden, plan)
                return {"seconds": monotonic() - began, "sessions": msgspec.to_builtins(sessions)}

        ledger.add(measure)


@contextmanager
def _neighbour(seed: int) -> Iterator[None]:
    """On one core: busy for a second and idle for two, on average."""
    with subprocess.Popen([sys.executable, "-c", BURSTS, str(seed)]) as process:
        try:
            yield
        finally:
            process.kill()


def _stock(context: RunContext) -> dict[str, float]:
    sizes = ["-p", str(PROMPT_TOKENS), "-g", str(PAIR.decode_tokens), "-n", str(STOCK_TRIALS)]
    with converted(context) as model:
        began, command = monotonic(), [*PLAIN, "mlx_lm", "--model", model, *sizes]
        printed = subprocess.check_output(command, cwd=ROOT, text=True, env=like_a_worker(context))
        seconds = monotonic() - began
    prefill, decode = map(float, re.findall(r"_tps=([0-9.]+)", printed.splitlines()[-1]))
    return {"seconds": seconds, "score": decode**0.75 * prefill**0.25}


def runs_of(name: str) -> list[Speedups]:
    ledger, size = Ledger(name), SCENARIOS[name].sessions
    stored = [session for piece in ledger.pieces for session in piece["sessions"]]
    sessions = msgspec.convert(stored, list[Session])
    runs = [
        speedups_of(sessions[n - size : n], Scoring().weights)
        for n in range(size, len(stored) + 1, size)
    ]
    if runs:
        seconds = fmean(piece["seconds"] for piece in ledger.pieces) / 2
        noise = SessionNoise([score for run in runs for score in run.session_scores], seconds)
        print(
            f"\n{name}: {len(runs)} runs of {size} sessions, {size * seconds:.0f} s each;", end=" "
        )
        print(f"{ledger.cut_off} pieces cut off; {noise.spread:.2%} of noise a session")
    for run in runs:
        phases = f"decode {run.decode.paired.ratio:.4f}, prefill {run.prefill.paired.ratio:.4f}"
        print(f"  {run.score.ratio:.4f} ±{run.half_width:.2%} {run.change}; {phases}")
    return runs


def report() -> bool:
    """A target that counts runs is missed until enough of them have been made."""
    same, planted, disturbed, *_ = map(runs_of, SCENARIOS)
    close = sum(abs(run.score.ratio - 1) <= 0.01 and run.half_width <= 0.01 for run in same)
    slower = sum(
        r.change == "slower" and 1.02 <= 1 / r.decode.paired.ratio <= 1.04 for r in planted
    )
    floored = sum(min(r.decode.paired.ratio, r.prefill.paired.ratio) < 0.95 for r in disturbed)
    print()
    met = [
        at_least("Same code within 1%, with a half-width of 1%", close, 9),
        at_least("Planted 3% called slower, and measured at 2 to 4%", slower, 9),
        at_least(
            "Beside a neighbour, within 2%",
            sum(abs(r.score.ratio - 1) <= 0.02 for r in disturbed),
            9,
        ),
    ]
    if disturbed:
        met.append(at_most("Beside a neighbour, failed on a floor", floored, 0))
    else:
        print("Beside a neighbour, failed on a floor: skipped")
    stock = Ledger("stock").pieces
    if len(stock) < 3 or len(same) < 2:
        return False
    ratios = [math.log(after["score"] / before["score"]) for before, after in pairwise(stock)]
    theirs = math.sqrt(fmean(ratio**2 for ratio in ratios))
    ours = math.sqrt(fmean(math.log(run.score.ratio) ** 2 for run in same))
    print(f"mlx_lm.benchmark: {len(stock)} runs of {fmean(p['seconds'] for p in stock):.0f} s")
    print(f"Root mean square distance from 1: {ours:.2%}, against {theirs:.2%} for its neighbours")
    return all([*met, at_most("Spread, over mlx_lm.benchmark's", ours / theirs, 0.25)])


def main(names: list[str]) -> bool:
    if names != ["--report"]:
        with short_context() as (context, golden):
            for name in names or [*SCENARIOS, "stock"]:
                for _ in range(missing_pieces(name)):
                    add_piece(context, golden, name)
    return report()


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
