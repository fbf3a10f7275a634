"""One session: a fresh worker for each side, the same requests, and only one of them running."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from msgspec.structs import asdict

from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.golden import Case
from mlx_referee.formats.records import Counters, Machine, Schedule, WorkerRun
from mlx_referee.stats import significant
from mlx_referee.tracks.speed.request import TimedRequest
from mlx_referee.tracks.speed.runtime import (
    LOAD_WORK,
    LoadedRuntime,
    Turn,
    fed_tokens,
    load_runtime,
    turns_of,
)
from mlx_referee.tracks.track import Arena, Contender

WARM_UP_STEPS = 4


@dataclass
class SideResult:
    runtime: LoadedRuntime
    warm_up_seconds: float
    counters_before: Counters
    requests: list[TimedRequest] = field(default_factory=list)
    peak_bytes: int = 0

    def record(self) -> WorkerRun:
        before, after = asdict(self.counters_before), asdict(self.requests[-1].report.counters)
        counted = {
            name: significant(max(value - (before[name] or 0), 0), 2)
            for name, value in after.items()
            if value is not None
        }
        return WorkerRun(
            load_seconds=self.runtime.load_seconds,
            warm_up_seconds=self.warm_up_seconds,
            peak_ram_gb=significant(self.peak_bytes / 1e9, 3),
            counters=Counters(**counted),
            requests=tuple(request.record() for request in self.requests),
        )


def choose_schedule(challenge: Challenge, machine: Machine) -> Schedule:
    """Work queued on a GPU outlives a freeze, and a large model does not fit twice."""
    if challenge.workload.schedule != "auto":
        return challenge.workload.schedule
    fits_twice = 2 * challenge.limits.memory_gb <= 0.9 * machine.memory_gb
    return "interleaved" if machine.device == "cpu" and fits_twice else "exclusive"


def warm_up_turns(challenge: Challenge, public: Case) -> list[Turn]:
    """A public prompt backwards: of full length, yet never one that is timed."""
    prompt = public.prompt_tokens[::-1]
    steps = min(WARM_UP_STEPS, challenge.golden_steps - 1)
    return turns_of(prompt, prompt[:steps], challenge.workload.chunk_tokens)


def session_work(challenge: Challenge, warm_up: Sequence[Turn], cases: Sequence[Case]) -> float:
    turns = [*warm_up, *(turn for case in cases for turn in _case_turns(challenge, case))]
    return 2 * (LOAD_WORK + sum(turn.work for turn in turns))


def run_session(
    arena: Arena,
    order: Sequence[Contender],
    warm_up: Sequence[Turn],
    cases: Sequence[Case],
    schedule: Schedule,
) -> list[SideResult]:
    groups = [order] if schedule == "interleaved" else [[contender] for contender in order]
    return [side for group in groups for side in _run_together(arena, group, warm_up, cases)]


def _run_together(
    arena: Arena, group: Sequence[Contender], warm_up: Sequence[Turn], cases: Sequence[Case]
) -> list[SideResult]:
    with ExitStack() as stack:
        sides = []
        for contender in group:
            runtime = stack.enter_context(load_runtime(arena, contender))
            if len(group) > 1:
                runtime.freeze_between_turns()
            for turn in warm_up:
                runtime.take(turn)
                arena.progress.advance(turn.work)
            sides.append(SideResult(runtime, runtime.elapsed, runtime.report().counters))
        for number, case in enumerate(cases):
            _time_request(arena, sides, case, number)
        for side in sides:
            side.peak_bytes = side.runtime.peak_memory_bytes()
    return sides


def _time_request(arena: Arena, sides: Sequence[SideResult], case: Case, number: int) -> None:
    turns = _case_turns(arena.challenge, case)
    requests = [TimedRequest(side.runtime, case, turns) for side in sides]
    for index, turn in enumerate(turns, start=number):
        for request in requests[:: -1 if index % 2 else 1]:  # A B, B A, A B ...
            request.take_turn()
        if len(sides) > 1:  # both are frozen; a lone worker's clock would still be running
            arena.progress.advance(2 * turn.work)
    for side, request in zip(sides, requests, strict=True):
        request.finish()
        side.requests.append(request)
    if len(sides) == 1:
        arena.progress.advance(sum(turn.work for turn in turns))


def _case_turns(challenge: Challenge, case: Case) -> list[Turn]:
    return turns_of(case.prompt_tokens, fed_tokens(case), challenge.workload.chunk_tokens)
