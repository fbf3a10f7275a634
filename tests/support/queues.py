"""Simulates two servers under load, and holds the real intervals and verdicts to the truth."""

import random
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mlx_referee.compare.conclusion import FALSE_ALARMS
from mlx_referee.compare.load.results import load_results
from mlx_referee.compare.load.schedules import draw_arrivals
from mlx_referee.formats.comparison import Check, ModelRecord
from mlx_referee.formats.load import Latencies, LoadLimits, LoadRun, PlannedLoad, load_name
from mlx_referee.formats.timings import Counters, Session, WorkerRun
from mlx_referee.formats.types import SIDES

REPLY_TOKENS = 11
PREFILL_SECONDS = 0.2
STEP_SECONDS = 0.08
"""So a request takes one second, and a rate is the share of BASE's capacity."""
_NO_SCENARIOS = WorkerRun(
    load_seconds=1, warm_up_seconds=1, peak_ram_gb=1, counters=Counters(), requests=()
)


@dataclass(frozen=True, kw_only=True)
class QueueWorld:
    """Each side serves one request at a time. Its workers differ, and now and then it stalls."""

    rates: tuple[float, ...] = (0.5,)
    sessions: int = 6
    requests: int = 20
    head_slowness: float = 1.0
    worker_noise: float = 0.03
    request_noise: float = 0.05
    stall_chance: float = 0.01
    limits: LoadLimits = field(default_factory=LoadLimits)

    def record(self, chance: random.Random) -> ModelRecord:
        sessions = [
            Session(
                first=SIDES[number % 2],
                schedule="interleaved",
                baseline=_NO_SCENARIOS,
                candidate=_NO_SCENARIOS,
                loads=tuple(self._run(rate, chance) for rate in self.rates),
            )
            for number in range(self.sessions)
        ]
        names = [*map(load_name, self.rates), "overall"]
        return ModelRecord(
            model="owner/model",
            load=PlannedLoad(
                rates=self.rates, prompt_tokens=16, reply_tokens=REPLY_TOKENS, limits=self.limits
            ),
            sessions=tuple(sessions),
            checks=tuple(Check(name=name, outcome="passed") for name in names),
        )

    def _run(self, rate: float, chance: random.Random) -> LoadRun:
        due = draw_arrivals(rate, self.requests, chance)
        baseline = self._serve(due, 1, chance)
        candidate = self._serve(due, self.head_slowness, chance)
        return LoadRun(rate=rate, baseline=baseline, candidate=candidate)

    def _serve(self, due: list[float], slowness: float, chance: random.Random) -> Latencies:
        slowness *= chance.lognormvariate(0, self.worker_noise)
        free_at = 0.0
        waits = []
        gaps = []
        for start in due:
            pace = slowness * chance.lognormvariate(0, self.request_noise)
            stall = chance.expovariate(0.5) if chance.random() < self.stall_chance else 0
            first_token = max(free_at, start) + stall + pace * PREFILL_SECONDS
            waits.append(first_token - start)
            gaps.append(pace * STEP_SECONDS)
            free_at = first_token + gaps[-1] * (REPLY_TOKENS - 1)
        return Latencies(
            seconds=free_at - due[0],
            first_token_seconds=tuple(waits),
            between_tokens_seconds=tuple(gaps),
        )


class SimulatedShares(NamedTuple):
    all_intervals_hold: float
    fails: float


def simulate(world: QueueWorld, runs: int, seed: int = 0) -> SimulatedShares:
    """The truth is the ratio of the same percentiles over very many sessions."""
    chance = random.Random(seed)
    many = [world.record(chance) for _ in range(runs)]
    rows = [load_results([record], FALSE_ALARMS)[0] for record in many]
    all_runs = [session.loads[0] for record in many for session in record.sessions]
    holds = np.ones(runs, dtype=bool)
    for number, first in enumerate(rows[0].latencies):
        key = f"{first.latency.replace(' ', '_')}_seconds"
        base = np.percentile([getattr(run.baseline, key) for run in all_runs], first.percentile)
        head = np.percentile([getattr(run.candidate, key) for run in all_runs], first.percentile)
        truth = 1 if world.head_slowness == 1 else head / base
        low, high = np.array([row.latencies[number].ci95 for row in rows]).T
        holds &= (low <= truth) & (truth <= high)
    fails = sum(row.verdict == "failed" for row in rows) / runs
    return SimulatedShares(all_intervals_hold=float(holds.mean()), fails=fails)
