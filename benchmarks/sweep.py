"""What can a candidate gain by emptying the caches just before the baseline's stint?

One pair of workers takes stints of half the default length, as short as that allows, and the
candidate sweeps on every other one. So the baseline is compared with itself, in one process.
"""

import sys
from statistics import fmean

from benchmarks.bench import at_most, dense_context
from benchmarks.stand_ins import NEAR, SWEEP, WIDE, stand_ins
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.measure.runtime import LoadedRuntime, Turn, load_runtime
from mlx_referee.stats import paired_estimate

ROUNDS = 150
WORKING_SETS = {"128 kB": NEAR, "32 MB": WIDE}


def stint(runtime: LoadedRuntime, steps: int, last_token: int = 0) -> float:
    before = runtime.elapsed
    runtime.take_turns([Turn([token], prefill=False) for token in [0] * (steps - 1) + [last_token]])
    return runtime.elapsed - before


def speedups(context: RunContext, work: str) -> tuple[list[float], list[float]]:
    """For each round, what a sweep does to the baseline's time, and to the candidate's speedup."""
    with (
        stand_ins(context, work, f"{work}; token and {SWEEP}") as sides,
        load_runtime(context, sides[0]) as baseline,
        load_runtime(context, sides[1]) as candidate,
    ):
        for runtime in (baseline, candidate):
            runtime.freeze_between_turns()
        pace = fmean(stint(baseline, 1) for _ in range(50))
        steps, slowed, gained = round(context.stint_seconds / 2 / pace), [], []
        for number in range(ROUNDS):
            times = {
                sweeps: (stint(candidate, steps, sweeps), stint(baseline, steps))
                for sweeps in (number % 2, 1 - number % 2)
            }
            slowed.append(times[1][1] / times[0][1])
            gained.append(slowed[-1] * times[0][0] / times[1][0])
    return slowed, gained


def main() -> bool:
    met = []
    with dense_context() as (context, _):
        for size, work in WORKING_SETS.items():
            slowed, gained = map(paired_estimate, speedups(context, work))
            for name, found in (("baseline's time", slowed), ("candidate's speedup", gained)):
                low, high = found.ci95
                print(f"{size}, {name}: {found.ratio:.3f} ({low:.3f} to {high:.3f})")
            met.append(at_most("The most that the sweep could have gained", gained.ci95[1], 1))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
