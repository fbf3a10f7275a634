"""Says whose noise made a timed run's interval too wide. Pure, and for any timed track."""

import math
from collections.abc import Sequence
from statistics import stdev

from mlx_referee.formats.records import NoiseSource
from mlx_referee.formats.score import Noise

FEWEST_SESSIONS = 4
"""With fewer, one side's spread is often several times the other's by chance."""
DOMINANT = 2
"""A side is the source if its times spread this many times as far as the other's."""


def spread_of(times: Sequence[float]) -> float:
    return stdev(map(math.log, times)) if len(times) > 1 else 0.0


def noise_source(baseline: Sequence[float], candidate: Sequence[float]) -> NoiseSource:
    """Find the source of the noise, from each side's own time in each session, in any unit."""
    return source_by_spread(len(baseline), spread_of(baseline), spread_of(candidate))


def source_by_spread(sessions: int, baseline: float, candidate: float) -> NoiseSource:
    if sessions < FEWEST_SESSIONS:
        return "unknown"
    if candidate >= DOMINANT * baseline:
        return "candidate"
    return "baseline" if baseline >= DOMINANT * candidate else "machine"


def describe_noise(noise: Noise, rival: bool) -> str:
    source = {
        "candidate": "The submission's own times varied most.",
        "baseline": f"The {'rival' if rival else 'baseline'}'s times varied most.",
        "machine": "Both sides' times varied alike, which points to the machine.",
        "unknown": f"It takes {FEWEST_SESSIONS} sessions to tell whose noise that is.",
    }[noise.source]
    limit = f"±{100 * noise.max_half_width:.3g}%"
    if noise.half_width is None:
        return f"The interval is wider than the limit of {limit}. {source}"
    return f"The interval is ±{100 * noise.half_width:.3g}%, and the limit is {limit}. {source}"
