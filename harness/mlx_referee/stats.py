"""The estimators behind a score. Everything here is pure and repeatable."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 10_000
SESSION_SEED = 260913
RATIO_SEED = 260914
_WIDEST = 600.0
"""A half-width in logarithms, beyond which an end of the interval would not fit in a float."""

Sessions = Sequence[Sequence[float]]
"""The samples of each session."""


@dataclass(frozen=True)
class SessionEstimate:
    mean: float
    ci95: tuple[float, float]
    session_means: tuple[float, ...]
    samples: int
    sessions: int
    estimator: str = "mean of session means, percentile bootstrap"
    bootstrap_resamples: int = RESAMPLES


@dataclass(frozen=True)
class RatioEstimate:
    ratio: float
    ci95: tuple[float, float]
    current: SessionEstimate
    control: SessionEstimate
    estimator: str = "ratio of means of session means, independent percentile bootstrap"
    bootstrap_resamples: int = RESAMPLES


@dataclass(frozen=True)
class PairedEstimate:
    ratio: float
    ci95: tuple[float, float]

    @classmethod
    def with_margin(cls, ratio: float, margin: float) -> "PairedEstimate":
        return cls(ratio, (ratio * math.exp(-margin), ratio * math.exp(margin)))

    @property
    def margin(self) -> float:
        """Half of the interval, in logarithms."""
        _, high = self.ci95
        return max(math.log(high / self.ratio), 0.0)


@dataclass(frozen=True)
class PairSums:
    """All that a ratio of two totals and its interval depend on."""

    count: int
    x: int
    y: int
    xx: int
    xy: int
    yy: int

    @classmethod
    def of(cls, xs: Sequence[int], ys: Sequence[int]) -> "PairSums":
        def dot(left: Sequence[int], right: Sequence[int]) -> int:
            return sum(a * b for a, b in zip(left, right, strict=True))

        return cls(
            count=len(xs), x=sum(xs), y=sum(ys), xx=dot(xs, xs), xy=dot(xs, ys), yy=dot(ys, ys)
        )


class _Uncertainty(NamedTuple):
    """The variance of a mean, and its degrees of freedom."""

    variance: float
    degrees: int


def session_estimate(sessions: Sessions) -> SessionEstimate:
    """Return the mean of the session means, all of equal weight, with a bootstrap interval.

    Raises ValueError for fewer than two sessions, an empty one, or a value that is not finite.
    """
    _require_two(len(sessions))
    for number, session in enumerate(sessions):
        if len(session) == 0 or not all(math.isfinite(sample) for sample in session):
            raise ValueError(f"session {number} needs at least one sample, and only finite ones")
    means = np.array([np.mean(session) for session in sessions], dtype=np.float64)
    count = len(means)
    picks = np.random.default_rng(SESSION_SEED).integers(0, count, size=(RESAMPLES, count))
    return SessionEstimate(
        mean=float(means.mean()),
        ci95=_central_95(means[picks].mean(axis=1)),
        session_means=tuple(means.tolist()),
        samples=sum(len(session) for session in sessions),
        sessions=count,
    )


def ratio_estimate(current: Sessions, control: Sessions) -> RatioEstimate:
    """Return the current mean over the control mean, with the two sides resampled independently."""
    top = session_estimate(current)
    bottom = session_estimate(control)
    if min(bottom.session_means) <= 0:
        raise ValueError("every control session needs a mean above zero")
    # One row is one resample, in the published order: current's indices, then control's.
    bounds = np.repeat([top.sessions, bottom.sessions], [top.sessions, bottom.sessions])
    picks = np.random.default_rng(RATIO_SEED).integers(0, bounds, size=(RESAMPLES, len(bounds)))
    tops = np.array(top.session_means)[picks[:, : top.sessions]].mean(axis=1)
    bottoms = np.array(bottom.session_means)[picks[:, top.sessions :]].mean(axis=1)
    return RatioEstimate(
        ratio=top.mean / bottom.mean, ci95=_central_95(tops / bottoms), current=top, control=bottom
    )


def paired_estimate(
    ratios: Sequence[float],
    machines: Sequence[int] = (),
    orders: Sequence[str] = (),
    confidence: float = 0.95,
) -> PairedEstimate:
    """Return the geometric mean of per-session ratios, with a t interval on their logarithms.

    One machine's sessions share its quirks, so where `machines` names several, they are the
    independent units. On one machine the side that starts is often a little slower. Where `orders`
    has each side start equally often, that cancels in the mean, so it is left out of the error.
    """
    _require_two(len(ratios))
    logs = np.log(np.array(ratios, dtype=np.float64))
    if len(set(machines)) > 1:
        uncertainty = _between_machines(logs, machines)
    else:
        uncertainty = _within_a_machine(logs, orders)
    centre = float(logs.mean())
    margin = t_critical(uncertainty.degrees, confidence) * math.sqrt(uncertainty.variance)
    margin = min(margin, _WIDEST)
    return PairedEstimate(
        ratio=math.exp(centre), ci95=(math.exp(centre - margin), math.exp(centre + margin))
    )


def _between_machines(logs: NDArray[np.float64], machines: Sequence[int]) -> _Uncertainty:
    """Use a jackknife, since the machines may have unequal shares of the sessions."""
    _, machine_indexes = np.unique(machines, return_inverse=True)
    sums = np.bincount(machine_indexes, weights=logs)
    counts = np.bincount(machine_indexes)
    means_without_each = (logs.sum() - sums) / (len(logs) - counts)
    degrees = len(means_without_each) - 1
    return _Uncertainty(variance=degrees * means_without_each.var(), degrees=degrees)


def _within_a_machine(logs: NDArray[np.float64], orders: Sequence[str]) -> _Uncertainty:
    """Take the variance within each order if the two are equally common, and otherwise over all."""
    count = len(logs)
    in_first_order = np.array([order == orders[0] for order in orders], dtype=bool)
    if count >= 4 and 2 * in_first_order.sum() == count:
        pooled = (logs[in_first_order].var(ddof=1) + logs[~in_first_order].var(ddof=1)) / 2
        return _Uncertainty(variance=pooled / count, degrees=count - 2)
    return _Uncertainty(variance=logs.var(ddof=1) / count, degrees=count - 1)


def totals_estimate(sums: PairSums) -> PairedEstimate:
    """Total x over total y, with a t interval over the pairs, by the delta method on its log."""
    _require_two(sums.count)
    ratio = sums.x / sums.y
    count = sums.count
    # In whole numbers, so that equal pairs give exactly no spread.
    scatter = sums.xx * sums.y**2 - 2 * sums.xy * sums.x * sums.y + sums.yy * sums.x**2
    margin = t_critical(count - 1) * math.sqrt(scatter * count / (count - 1)) / (sums.x * sums.y)
    return PairedEstimate.with_margin(ratio, margin)


def weighted_score(
    decode_speedup: float,
    prefill_speedup: float,
    *,
    decode_weight: float = 0.75,
    prefill_weight: float = 0.25,
) -> float:
    """Return the weighted geometric mean of the two speedups."""
    if not (0 < decode_speedup < math.inf and 0 < prefill_speedup < math.inf):
        raise ValueError("a speedup must be a finite number above zero")
    return math.pow(decode_speedup, decode_weight) * math.pow(prefill_speedup, prefill_weight)


def significant(value: float, figures: int) -> float:
    return float(f"{value:.{figures}g}")


@cache
def t_critical(degrees: int, confidence: float = 0.95) -> float:
    """Return the two-sided point of Student's t.

    It is found by bisection, because importing scipy would outlast a whole validation.
    """
    low = 0.0
    high = math.pi / 2
    for _ in range(60):
        angle = (low + high) / 2
        if _t_mass(angle, degrees) < confidence:
            low = angle
        else:
            high = angle
    return math.sqrt(degrees) * math.tan(high)


def _t_mass(angle: float, degrees: int) -> float:
    """P(|T| < sqrt(degrees) * tan(angle)), by the finite series for whole degrees of freedom."""
    odd = degrees % 2
    term = math.cos(angle) ** odd
    series = 0.0
    for power in range(odd, degrees - 1, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    mass = math.sin(angle) * series
    return (angle + mass) * 2 / math.pi if odd else mass


def _require_two(sessions: int) -> None:
    if sessions < 2:
        raise ValueError(f"an estimate needs at least two complete sessions, not {sessions}")


def _central_95(values: NDArray[np.float64]) -> tuple[float, float]:
    """Return what numpy.quantile gives, without its slow import of masked arrays."""
    low, high = np.interp([0.025, 0.975], np.linspace(0, 1, len(values)), np.sort(values))
    return float(low), float(high)
