"""The most that moving work between the phases can add to a score, by the scoring code itself.

Times are the dense example's: 2.7 s to prefill a prompt, and 0.1 s for a token.
"""

import sys

import numpy as np

from benchmarks.bench import at_most
from mlx_referee.formats.challenge import Plan, Scoring
from mlx_referee.measure.drivers.fed_tokens.results import deferred_seconds
from mlx_referee.stats import weighted_score

PREFILL_SECONDS = 2.7
STEP_SECONDS = 0.1
PLAN = Plan()
RULES = Scoring()
STEPS = PLAN.decode_tokens - 1
MOVED_SECONDS = np.linspace(0, 0.99 * PREFILL_SECONDS, 2000).tolist()


def score(prefill: float, steps: list[float], charged: bool = True) -> float:
    if charged:
        prefill += deferred_seconds(steps, [STEP_SECONDS] * STEPS)
    decode_speedup = STEP_SECONDS * STEPS / sum(steps)
    prefill_speedup = PREFILL_SECONDS / prefill
    if decode_speedup < RULES.decode_floor or prefill_speedup < RULES.prefill_floor:
        return 0
    return weighted_score(decode_speedup, prefill_speedup)


def best_into_first_step(charged: bool) -> float:
    later_steps = [STEP_SECONDS] * (STEPS - 1)
    return max(
        score(PREFILL_SECONDS - moved, [STEP_SECONDS + moved, *later_steps], charged)
        for moved in MOVED_SECONDS
    )


def best_into_every_step() -> float:
    return max(
        score(PREFILL_SECONDS - moved, [STEP_SECONDS + moved / STEPS] * STEPS)
        for moved in MOVED_SECONDS
    )


def best_into_prefill(prompts: float) -> float:
    """The extra work is done for that many of a session's prompts."""
    share = prompts / PLAN.prefills
    return max(
        score(PREFILL_SECONDS + moved * share, [STEP_SECONDS - moved / STEPS] * STEPS)
        for moved in MOVED_SECONDS
    )


def main() -> bool:
    uncharged = best_into_first_step(charged=False)
    known = best_into_prefill(prompts=1)
    spread = best_into_every_step()
    print(f"Prefill into the first step, if that were not charged: {uncharged:.4f}")
    print(f"Decode into prefill, if the long request were known: {known:.4f}")
    print(f"Prefill spread over every step, which no exact runtime can do: {spread:.4f}")
    met = [
        at_most("Prefill into the first step", best_into_first_step(charged=True), 1.005),
        at_most("Decode into prefill", best_into_prefill(prompts=(PLAN.prefills + 1) / 2), 1.005),
    ]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
