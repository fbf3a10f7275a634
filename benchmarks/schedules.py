"""Does interleaving change the answer? Each kind of change, under both schedules.

The runtimes are stand-ins with steps of a few milliseconds or less. They make each effect as large
as it can be, and start quickly enough for the exclusive schedule to get a narrow interval.
"""

import sys

from msgspec.structs import replace

from benchmarks.bench import at_most, dense_context
from benchmarks.stand_ins import NEAR, SWEEP, WIDE, stand_ins
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.formats.golden import Case
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.pairing import Pairing
from mlx_referee.measure.runtime import Turn
from mlx_referee.measure.sessions import run_session
from mlx_referee.stats import paired_estimate

SESSIONS = 30
TWICE = "digest(); digest()"
CHANGES = {
    "a working set that fits the cache": (WIDE, NEAR),
    "a helper thread": (TWICE, "half = helper.submit(digest); digest(); half.result()"),
    "a 40 ms stall every 100 tokens": (TWICE, f"{TWICE}; count % 100 or time.sleep(0.04)"),
    "sweeping 32 MB every 50 tokens": (NEAR, f"{NEAR}; count % 50 or {SWEEP}"),
}


def decode_speedups(context: RunContext, sides: list[Engine], case: Case) -> dict[str, list[float]]:
    found: dict[str, list[float]] = {"interleaved": [], "exclusive": []}
    warm_up = [Turn([0], True, True), *[Turn([0], False)] * 20]
    stint = context.stint_seconds
    for session in range(SESSIONS):
        for schedule in ("interleaved", "exclusive"):
            order = sides[:: -1 if session % 2 else 1]
            seconds = {
                side.runtime.engine.side: sum(side.requests[0].decode_steps)
                for side in run_session(Pairing(context), order, warm_up, [case], schedule, stint)
            }
            found[schedule].append(seconds["baseline"] / seconds["candidate"])
    return found


def main() -> bool:
    met = []
    with dense_context() as (context, golden):
        case = replace(golden.cases[0], prompt_tokens=(0,), steps=golden.cases[0].steps * 2)
        for name, works in CHANGES.items():
            with stand_ins(context, *works) as sides:
                found = decode_speedups(context, sides, case)
            found["apart"] = [a / b for a, b in zip(*found.values(), strict=True)]
            estimates = {key: paired_estimate(ratios) for key, ratios in found.items()}
            for key, estimate in estimates.items():
                low, high = estimate.ci95
                print(f"{name}, {key}: {estimate.ratio:.3f} ({low:.3f} to {high:.3f})")
            low, high = estimates["apart"].ci95
            met.append(at_most("Proven difference", max(low - 1, 1 - high, 0), 0))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
