"""How often the intervals and the verdict under load are right, in seeded simulations."""

import sys

from tests.support.queues import QueueWorld, simulate

from benchmarks.bench import at_least
from mlx_referee.formats.load import LoadLimits

RUNS = 1000


def _wait(seconds: float) -> LoadLimits:
    return LoadLimits(first_token_seconds=seconds)


EQUAL_WORLDS = {
    "6 sessions of 4 requests": QueueWorld(requests=4, limits=_wait(1.2)),
    "6 of 20": QueueWorld(limits=_wait(1.7)),
    "6 of 100": QueueWorld(requests=100, limits=LoadLimits(between_tokens_seconds=0.0862)),
    "4 of 8, where a worker's luck decides": QueueWorld(
        sessions=4, requests=8, request_noise=0.002, limits=LoadLimits(between_tokens_seconds=0.08)
    ),
    "20 of 30, near capacity": QueueWorld(sessions=20, requests=30, rates=(0.8,), limits=_wait(4)),
    "40 of 50": QueueWorld(sessions=40, requests=50, limits=_wait(1.7)),
}
"""Each has its limit where about as many requests are within it as a side needs."""
SLOWER_WORLDS = {
    "6 of 20, 10% slower": QueueWorld(head_slowness=1.1, limits=_wait(3)),
    "20 of 30, 10% slower": QueueWorld(sessions=20, requests=30, head_slowness=1.1),
    "6 of 100, 50% slower": QueueWorld(requests=100, head_slowness=1.5, limits=_wait(2.5)),
}


def main() -> bool:
    shares = {}
    print("| World | All four intervals hold | HEAD fails |")
    for name, world in (EQUAL_WORLDS | SLOWER_WORLDS).items():
        shares[name] = simulate(world, RUNS)
        print(f"| {name} | {shares[name].all_intervals_hold:.1%} | {shares[name].fails:.1%} |")
    coverage = min(each.all_intervals_hold for each in shares.values())
    passes = min(1 - shares[name].fails for name in EQUAL_WORLDS)
    covers = at_least("The lowest coverage", coverage, 0.95)
    return at_least("The lowest share of equal sides that pass", passes, 0.99) and covers


if __name__ == "__main__":
    sys.exit(not main())
