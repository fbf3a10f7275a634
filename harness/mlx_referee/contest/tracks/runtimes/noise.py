"""Says whose noise made a timed run's interval too wide. Pure, and for any timed track."""

import math
from collections.abc import Sequence
from statistics import stdev

from mlx_referee.formats.score import Noise

FEWEST_SESSIONS = 4
"""With fewer, one side's spread is often several times the other's by chance."""
DOMINANT = 2
"""A side is the source if its times spread this many times as far as the other's."""


def noise_of(
    half_width: float, limit: float, baseline: Sequence[float], candidate: Sequence[float]
) -> Noise:
    """Find the source of the noise, from each side's own time in each session, in any unit."""
    widths = {"half_width": half_width, "max_half_width": limit}
    if len(baseline) < FEWEST_SESSIONS:
        return Noise(**widths, source="unknown")
    control, own = (stdev(map(math.log, times)) for times in (baseline, candidate))
    if own >= DOMINANT * control:
        return Noise(**widths, source="candidate")
    return Noise(**widths, source="baseline" if control >= DOMINANT * own else "machine")


def describe_noise(noise: Noise, rival: bool) -> str:
    source = {
        "candidate": "The submission's own times varied most.",
        "baseline": f"The {'rival' if rival else 'baseline'}'s times varied most.",
        "machine": "Both sides' times varied alike, which points to the machine.",
        "unknown": f"It takes {FEWEST_SESSIONS} sessions to tell whose noise that is.",
    }[noise.source]
    width, limit = 100 * noise.half_width, 100 * noise.max_half_width
    return f"The interval is ±{width:.3g}%, and the limit is ±{limit:.3g}%. {source}"
