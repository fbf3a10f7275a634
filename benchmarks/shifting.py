"""The most that moving work between the phases can add to a score, by the scoring code itself.

Times are the dense example's: 2.7 s to prefill a prompt, and 0.1 s for a token.
"""

import sys

import numpy as np

from benchmarks.bench import at_most
from mlx_referee.formats.challenge import Plan, Scoring
from mlx_referee.measure.sessions import deferred_seconds
from mlx_referee.stats import weighted_score

PREFILL, STEP, PLAN, RULES = 2.7, 0.1, Plan(), Scoring()
STEPS = PLAN.decode_tokens - 1


def score(prefill: float, steps: list[float], charged: bool = True) -> float:
    prefill += deferred_seconds(steps, [STEP] * STEPS) * charged
    speedups = STEP * STEPS / sum(steps), PREFILL / prefill
    passes = speedups[0] >= RULES.decode_floor and speedups[1] >= RULES.prefill_floor
    return weighted_score(*speedups) if passes else 0


def main() -> bool:
    amounts = np.linspace(0, 0.99 * PREFILL, 2000).tolist()

    def deferring(charged: bool) -> float:
        return max(score(PREFILL - x, [STEP + x] + [STEP] * (STEPS - 1), charged) for x in amounts)

    def advancing(prompts: float) -> float:
        """The extra work is done for that many of a session's prompts."""
        share = prompts / PLAN.prefills
        return max(score(PREFILL + x * share, [STEP - x / STEPS] * STEPS) for x in amounts)

    spread = max(score(PREFILL - x, [STEP + x / STEPS] * STEPS) for x in amounts)
    print(f"Prefill into the first step, if that were not charged: {deferring(False):.4f}")
    print(f"Decode into prefill, if the long request were known: {advancing(1):.4f}")
    print(f"Prefill spread over every step, which no exact runtime can do: {spread:.4f}")
    return all(
        [
            at_most("Prefill into the first step", deferring(True), 1.005),
            at_most("Decode into prefill", advancing((PLAN.prefills + 1) / 2), 1.005),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main())
