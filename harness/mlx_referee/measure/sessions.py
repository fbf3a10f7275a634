"""Times two engines in paired sessions, and checks every reply.

A session is a fresh worker for each side, the same requests, and only one of them running.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise, repeat
from statistics import median
from time import monotonic

from msgspec.structs import asdict

from mlx_referee.errors import RunError
from mlx_referee.formats.golden import Case
from mlx_referee.formats.timings import (
    ChunkTiming,
    Counters,
    RequestTiming,
    Schedule,
    Settling,
    TokenTiming,
    Trace,
    WorkerRun,
)
from mlx_referee.formats.types import SIDES, Side
from mlx_referee.measure.comparison import Compared, compare
from mlx_referee.measure.diagnosis import diagnose
from mlx_referee.measure.engine import Bench, Engine, blaming
from mlx_referee.measure.fidelity import FidelityRule, Verdict
from mlx_referee.measure.gate import answer
from mlx_referee.measure.logits import Reading
from mlx_referee.measure.pairing import Pairing, alternating, groups, open_pairing, orders
from mlx_referee.measure.runtime import LOAD_WORK, LoadedRuntime, Report, Turn, turns_of
from mlx_referee.stats import significant
from mlx_referee.storage.trees import digest_of

WARM_UP_STEPS = 4


@dataclass(frozen=True)
class Workload:
    sessions: Mapping[int, Sequence[Case]]
    """The requests of each session, by its index in the whole run."""
    warm_up: Case
    """A case that anyone may know."""
    stint_seconds: float
    hidden: bool = False
    """Whether a failure must say nothing about the requests."""


@dataclass(frozen=True)
class Session:
    index: int
    first: Side
    schedule: Schedule
    baseline: WorkerRun
    candidate: WorkerRun
    settling: Settling | None = None
    shard: int = 0


@dataclass(frozen=True)
class Measurement:
    sessions: list[Session]
    """`speedups_of` turns these into intervals."""
    verdict: Verdict


def measure(
    bench: Bench,
    baseline: Engine,
    candidate: Engine,
    workload: Workload,
    schedule: Schedule,
    rule: FidelityRule,
    trusted: Engine | None = None,
) -> Measurement:
    """Time both engines, and check every reply. Raises RunError if either is another model.

    If `baseline` is not to be believed, give a `trusted` engine. It does the same requests
    afterwards, and both sides are held to it.
    """
    warm_up, own = warm_up_turns(bench, workload.warm_up), workload.sessions
    work = sum(turn.work for cases in own.values() for c in cases for turn in _turns(bench, c))
    work += len(own) * (LOAD_WORK + sum(turn.work for turn in warm_up))
    title = f"Timing {len(own)} paired sessions ({schedule})"
    bench.progress.stage(title, (3 if trusted else 2) * work)
    sessions = []
    compared: dict[Side, list[Compared]] = {side: [] for side in SIDES}
    with open_pairing(bench, len(own)) as pairing:
        for (index, cases), order in zip(
            own.items(), orders(own, baseline, candidate), strict=True
        ):
            results = run_session(
                pairing, order, warm_up, cases, schedule, workload.stint_seconds, rule.seed
            )
            control, entrant = results if order[0] is baseline else results[::-1]
            runs = [side.record(control) for side in (control, entrant)]
            sessions.append(
                Session(index, order[0].side, schedule, runs[0], runs[1], pairing.take_settling())
            )
            right = (
                answer(bench, trusted, cases, rule.seed).whole() if trusted else control.readings
            )
            for side in (control, entrant) if trusted else (entrant,):
                with blaming(engine := side.runtime.engine):
                    compared[engine.side] += map(
                        compare, cases, repeat(bench.chunk_tokens), right, side.readings
                    )

    # Only at the end, or the time of a failure would say where on hidden data it was.
    for engine in (baseline, candidate) if trusted else (candidate,):
        verdict = rule.judge(requests := compared[engine.side])
        if fault := verdict.fault:
            with blaming(engine):
                raise RunError(fault.code) if workload.hidden else diagnose(bench, requests, fault)
    return Measurement(sessions, verdict)


@dataclass(frozen=True)
class Pace:
    """The baseline's seconds for one token in each phase, at its best in the warm-up."""

    prefill: float
    decode: float

    @classmethod
    def of(cls, turns: Sequence[Turn], seconds: Sequence[float]) -> "Pace":
        rates = [(t.prefill, s / len(t.tokens)) for t, s in zip(turns, seconds, strict=True)]
        return cls(*(min(rate for kind, rate in rates if kind is phase) for phase in (True, False)))


def stints(turns: Sequence[Turn], pace: Pace, seconds: float) -> list[int]:
    """Return how many turns a side takes in a row, each time that it is thawed.

    A stint has a fixed cost: a thaw, a freeze, and caches that the rival has emptied, by accident
    or on purpose. So it takes all the turns that fit in `seconds`, which makes that cost small.
    """
    counts: list[int] = []
    filled = math.inf
    for turn in turns:
        cost = len(turn.tokens) * (pace.prefill if turn.prefill else pace.decode)
        if filled + cost > seconds:
            counts.append(0)
            filled = 0.0
        counts[-1] += 1
        filled += cost
    return counts


ORDINARY_STEP = 1.5
"""What a first decode step takes beyond this many of the baseline's steps counts as prefill."""


def deferred_seconds(steps: Sequence[float], baseline_steps: Sequence[float]) -> float:
    """Return the prefill that was put off into the first decode step. None can wait longer.

    What is ordinary comes from the baseline. By a runtime's own steps, a faster one would pay more.
    """
    if len(steps) < 2:
        return 0.0
    return max(steps[0] - ORDINARY_STEP * median(baseline_steps[1:]), 0.0)


class TimedRequest:
    """One request on one worker: its turns as they are taken, then its record."""

    report: Report

    def __init__(self, runtime: LoadedRuntime, case: Case, turns: Sequence[Turn]) -> None:
        self._runtime, self._case, self._turns = runtime, case, turns
        self._chunks = sum(turn.prefill for turn in turns)
        self.readings: list[Reading] = []
        self._clock: list[float] = []
        self._began = self._ended = 0.0

    def take_turns(self, count: int) -> None:
        if not self.readings:
            self._began = monotonic()
        turns = self._turns[len(self.readings) : len(self.readings) + count]
        with self._runtime.timing():
            replies = self._runtime.take_turns(turns)
        for reading, seconds in replies:
            self.readings.append(reading)
            self._clock.append(seconds)
        self._ended = monotonic()

    def finish(self) -> None:
        """Stop the clock, once the rival has had its last turn too."""
        self._runtime.charge_out_of_turn()
        self._clock[-1] = self._runtime.elapsed
        self.report = self._runtime.report()

    @property
    def decode_steps(self) -> list[float]:
        return [end - start for start, end in pairwise(self._clock[self._chunks - 1 :])]

    def record(self, baseline: "TimedRequest") -> RequestTiming:
        first, last = self._clock[self._chunks - 1], self._clock[-1]
        steps = len(self._case.steps)
        active, peak = self.report.active_bytes, self.report.peak_bytes
        return RequestTiming(
            prompt_tokens=len(self._case.prompt_tokens),
            output_tokens=steps,
            # The reply to the last chunk carries the first token, so the two times are one.
            prefill_seconds=first,
            first_token_seconds=first,
            decode_seconds=last - first if steps > 1 else None,
            deferred_seconds=deferred_seconds(self.decode_steps, baseline.decode_steps),
            wall_seconds=self._ended - self._began,
            mlx_active_gb=active and significant(active / 1e9, 2),
            mlx_peak_gb=peak and significant(peak / 1e9, 2),
            trace=self._trace(),
        )

    def _trace(self) -> Trace:
        chunks, held = [], 0
        spans = pairwise([0.0, *self._clock[: self._chunks]])
        for turn, (start, end) in zip(self._turns, spans, strict=False):
            count = len(turn.tokens)
            chunks.append(
                ChunkTiming(start=held, tokens=count, retained=held + count, seconds=end - start)
            )
            held += count
        ids = [reply.ids[0] for reply in self.readings[self._chunks - 1 :]]
        times = self._clock[self._chunks - 1 :]
        return Trace(
            case=self._case.name,
            output_sha256=digest_of(ids),
            chunks=tuple(chunks),
            tokens=tuple(
                TokenTiming(index=n, id=ids[n], seconds=times[n]) for n in range(len(ids))
            ),
        )


@dataclass
class SideResult:
    runtime: LoadedRuntime
    warm_up_seconds: float
    pace: Pace
    counters_before: Counters
    read_before: int | None
    requests: list[TimedRequest] = field(default_factory=list)
    peak_bytes: int = 0
    read_after: int | None = None

    @property
    def readings(self) -> list[list[Reading]]:
        return [request.readings for request in self.requests]

    def record(self, baseline: "SideResult") -> WorkerRun:
        before, after = asdict(self.counters_before), asdict(self.requests[-1].report.counters)
        counted = {
            name: significant(max(value - (before[name] or 0), 0), 2)
            for name, value in after.items()
            if value is not None
        }
        read = self.read_after and max(self.read_after - (self.read_before or 0), 0)
        return WorkerRun(
            load_seconds=self.runtime.load_seconds,
            warm_up_seconds=self.warm_up_seconds,
            peak_ram_gb=significant(max(self.peak_bytes, self.runtime.card_bytes) / 1e9, 3),
            out_of_turn_seconds=self.runtime.out_of_turn_seconds,
            disk_bytes_read=read and significant(read, 2),
            counters=Counters(**counted),
            requests=tuple(map(TimedRequest.record, self.requests, baseline.requests)),
        )


def warm_up_turns(bench: Bench, public: Case) -> list[Turn]:
    """Return a public prompt backwards: of full length, yet never one that is timed."""
    prompt = public.prompt_tokens[::-1]
    steps = min(WARM_UP_STEPS, max(len(public.steps) - 1, 1))
    return turns_of(prompt, prompt[:steps], bench.chunk_tokens)


def run_session(
    pairing: Pairing,
    order: Sequence[Engine],
    warm_up: Sequence[Turn],
    cases: Sequence[Case],
    schedule: Schedule,
    stint_seconds: float,
    seed: str = "",
) -> list[SideResult]:
    results, bench = [], pairing.bench
    for group in groups(order, schedule):
        with pairing.loaded(group, seed, lambda it: it.take_turns(warm_up)) as runtimes:
            sides = pairing.settle(partial(_warm_up_all, runtimes, warm_up))
            bench.progress.advance(len(sides) * sum(turn.work for turn in warm_up))
            _time_requests(bench, sides, cases, stint_seconds)
        results += sides
    return results


def _warm_up_all(
    runtimes: Sequence[LoadedRuntime], turns: Sequence[Turn]
) -> tuple[list[SideResult], float | None]:
    sides = [warm_up_side(runtime, turns) for runtime in runtimes]
    return sides, next((s.pace.decode for s in sides if s.runtime.engine.side == "baseline"), None)


def warm_up_side(runtime: LoadedRuntime, turns: Sequence[Turn]) -> SideResult:
    clock = [0.0]
    for turn in turns:
        runtime.take(turn)
        clock.append(runtime.elapsed)
    pace = Pace.of(turns, [end - start for start, end in pairwise(clock)])
    counters = runtime.report().counters
    return SideResult(runtime, clock[-1], pace, counters, runtime.disk_bytes_read())


def _time_requests(
    bench: Bench, sides: Sequence[SideResult], cases: Sequence[Case], stint_seconds: float
) -> None:
    for side in sides:
        side.runtime.out_of_turn_seconds = 0.0  # only what the timed requests pay for is shown
    directions = alternating(range(len(sides)))  # on from one request to the next
    for case in cases:
        turns = _turns(bench, case)
        requests, counts = [TimedRequest(side.runtime, case, turns) for side in sides], [len(turns)]
        if len(sides) > 1:  # the candidate has no say in the length of a stint
            (baseline,) = (side for side in sides if side.runtime.engine.side == "baseline")
            counts = stints(turns, baseline.pace, stint_seconds)
        elif bench.cold_files:
            sides[0].runtime.make_files_cold()
        for start, end in pairwise(accumulate(counts, initial=0)):
            for number in next(directions):
                requests[number].take_turns(end - start)
            bench.progress.advance(len(sides) * sum(turn.work for turn in turns[start:end]))
        for side, request in zip(sides, requests, strict=True):
            request.finish()
            side.requests.append(request)
    for side in sides:
        side.peak_bytes = side.runtime.peak_memory_bytes()
        side.read_after = side.runtime.disk_bytes_read()


def _turns(bench: Bench, case: Case) -> list[Turn]:
    return turns_of(case.prompt_tokens, case.fed_tokens, bench.chunk_tokens)
