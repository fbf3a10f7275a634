"""Made-up official runs for the board's benchmarks, with the referee's own estimators."""

import hashlib
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from mlx_referee.formats.board import BoardRun, Conditions, Origin
from mlx_referee.formats.identity import Digests, Machine, Versions
from mlx_referee.formats.score import (
    Estimates,
    FidelityMetrics,
    Gates,
    HeadToHead,
    Score,
    SpeedMetrics,
)
from mlx_referee.formats.timings import Bootstrap, PhaseEstimates
from mlx_referee.stats import paired_estimate, ratio_estimate

BASELINE = "0" * 64
NOISE = 0.0115
"""A session's standard deviation, in the range that `benchmarks.noise` finds on two cores."""
_EPOCH = datetime(2026, 1, 1, tzinfo=UTC)
_DIGESTS = replace(Digests(**dict.fromkeys(Digests.__struct_fields__, BASELINE)), rival=None)
_MACHINE = Machine(
    system="Simulated",
    processor="A simulated processor",
    cores=8,
    memory_gb=16,
    device="cpu",
    device_name="",
    blas="no BLAS",
    blas_tuned=False,
    threads=7,
    compile=False,
    sandbox="simulated",
    freezer="signals",
    versions=Versions(referee="0", python="0", mlx="0", mlx_lm="0", numpy="0"),
)
_FIDELITY = FidelityMetrics(
    error=0.02,
    baseline_error=0.02,
    allowed_error=0.021,
    rule="budget",
    loosened=False,
    lengths_checked=0,
    lengths_skipped=0,
)
_PASSED = Score(
    passed=True,
    score=1,
    score_ci95=(1, 1),
    status="passed",
    change="faster",
    track="speed",
    mode="official",
    challenge="dense",
    failure=None,
    hold=None,
    counts_as_attempt=True,
    runner="simulated",
    head_to_head=None,
    gates=Gates(correctness="passed", fidelity="passed", first_token="passed"),
    metrics=SpeedMetrics(
        timestamp="2026-01-01T00:00:00Z", decode_speedup_floor=0.95, prefill_speedup_floor=0.95
    ),
    estimates=None,
    digests=_DIGESTS,
    machine=_MACHINE,
)


class SimulatedEntry(NamedTuple):
    code: str
    """It stands for the submission's files."""
    speed: float
    """Its true speedup."""


class Runner:
    """Each session's log ratio is the truth plus normal noise with the deviation `noise`.

    `drift` is the deviation of an error that a whole ordinary run shares, so that its interval
    knows nothing of it: as when two submissions gain differently from a day's conditions.
    """

    def __init__(self, seed: int, noise: float, sessions: int = 8, drift: float = 0) -> None:
        self._draw = np.random.default_rng(seed)
        self._numbers = count(1)
        self._noise = noise
        self._sessions = sessions
        self._drift = drift

    def run(
        self, entry: SimulatedEntry, rival: SimulatedEntry | None = None, plotted: bool = False
    ) -> BoardRun:
        """Make a run. A `plotted` one also has its sessions, which take far longer to make."""
        number = next(self._numbers)
        if rival:
            truth = entry.speed / rival.speed
        else:
            truth = entry.speed * np.exp(self._draw.normal(0, self._drift))
        ratios = self._ratios(truth)
        found = paired_estimate(ratios)
        digests = replace(_DIGESTS, submission=_digest(entry.code))
        match = None
        if rival:
            digests = replace(digests, rival=_digest(rival.code))
            match = HeadToHead(rival=_digest(rival.code), ratio=found.ratio, ci95=found.ci95)
        started = (_EPOCH + timedelta(hours=15 * number)).strftime("%Y-%m-%dT%H:%M:%SZ")
        metrics = replace(_PASSED.metrics, timestamp=started, commit=digests.submission[:40])
        if plotted:
            passed_floors = None if rival else found.ratio >= 0.95
            metrics = replace(
                metrics,
                baseline_decode_seconds_per_token=0.1,
                baseline_prefill_seconds_per_token=0.1,
                decode_seconds_per_token=0.1 / found.ratio,
                prefill_seconds_per_token=0.1 / found.ratio,
                fidelity=_FIDELITY,
                passed_decode_speedup_floor=passed_floors,
                passed_prefill_speedup_floor=passed_floors,
            )
        return BoardRun(
            id=str(number),
            started=started,
            commit=metrics.commit,
            origin=Origin(author=f"author-of-{entry.code}"),
            conditions=Conditions(baseline=BASELINE, bundle=BASELINE, runner="simulated"),
            attempts=20,
            season="",
            fingerprint=_digest(str(number)),
            score=replace(
                _PASSED,
                score=found.ratio,
                score_ci95=found.ci95,
                digests=digests,
                head_to_head=match,
                metrics=metrics,
                estimates=_estimates(ratios) if plotted else None,
            ),
        )

    def estimates(self, speed: float) -> Estimates:
        """Make sessions for a page to plot."""
        return _estimates(self._ratios(speed))

    def _ratios(self, truth: float) -> list[float]:
        noise = self._draw.normal(0, self._noise, self._sessions)
        return [float(ratio) for ratio in truth * np.exp(noise)]


def _estimates(ratios: list[float]) -> Estimates:
    bootstrap = ratio_estimate([[10 * ratio] for ratio in ratios], [[10.0]] * len(ratios))
    phase = PhaseEstimates(
        session_speedups=tuple(ratios),
        paired=paired_estimate(ratios),
        bootstrap=Bootstrap(**vars(bootstrap), recomputed=True),
    )
    return Estimates(
        sessions=len(ratios),
        machines=1,
        schedule="interleaved",
        too_noisy=False,
        decode=phase,
        prefill=phase,
    )


def _digest(code: str) -> str:
    return hashlib.sha256(code.encode()).hexdigest()
