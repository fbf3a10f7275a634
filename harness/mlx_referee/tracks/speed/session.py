"""One session: a fresh worker for each side, the same requests, and only one of them running."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise

from msgspec.structs import asdict

from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.golden import Case
from mlx_referee.formats.sessions import Counters, Schedule, WorkerRun
from mlx_referee.stats import significant
from mlx_referee.tracks.runtime import (
    LOAD_WORK,
    LoadedRuntime,
    Turn,
    fed_tokens,
    load_runtime,
    turns_of,
)
from mlx_referee.tracks.speed.request import TimedRequest
from mlx_referee.tracks.speed.schedule import Pace, stints
from mlx_referee.tracks.track import Arena, Contender

WARM_UP_STEPS = 4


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

    def record(self) -> WorkerRun:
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
            peak_ram_gb=significant(self.peak_bytes / 1e9, 3),
            out_of_turn_seconds=self.runtime.out_of_turn_seconds,
            disk_bytes_read=read and significant(read, 2),
            counters=Counters(**counted),
            requests=tuple(request.record() for request in self.requests),
        )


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
            sides.append(_warm_up(arena, runtime, warm_up))
        for side in sides:
            side.runtime.out_of_turn_seconds = 0.0  # only what the timed requests pay for is shown
        stint = 0
        for case in cases:
            stint = _time_request(arena, sides, case, stint)
        for side in sides:
            side.peak_bytes = side.runtime.peak_memory_bytes()
            side.read_after = side.runtime.disk_bytes_read()
    return sides


def _warm_up(arena: Arena, runtime: LoadedRuntime, turns: Sequence[Turn]) -> SideResult:
    clock = [0.0]
    for turn in turns:
        runtime.take(turn)
        clock.append(runtime.elapsed)
        arena.progress.advance(turn.work)
    pace = Pace.of(turns, [end - start for start, end in pairwise(clock)])
    counters = runtime.report().counters
    return SideResult(runtime, clock[-1], pace, counters, runtime.disk_bytes_read())


def _time_request(arena: Arena, sides: Sequence[SideResult], case: Case, stint: int) -> int:
    """`stint` counts the session's stints, so that the order carries on: A B, B A, A B ..."""
    workload, turns = arena.challenge.workload, _case_turns(arena.challenge, case)
    requests = [TimedRequest(side.runtime, case, turns) for side in sides]
    counts = [len(turns)]
    if len(sides) > 1:  # the candidate has no say in the length of a stint
        (baseline,) = (side for side in sides if side.runtime.contender.side == "baseline")
        counts = stints(turns, baseline.pace, workload.stint_seconds)
    elif workload.cold_files:
        sides[0].runtime.make_files_cold()
    done = 0
    for count in counts:
        for request in requests[:: -1 if stint % 2 else 1]:
            request.take_turns(count)
        arena.progress.advance(len(sides) * sum(turn.work for turn in turns[done : done + count]))
        stint, done = stint + 1, done + count
    for side, request in zip(sides, requests, strict=True):
        request.finish()
        side.requests.append(request)
    return stint


def _case_turns(challenge: Challenge, case: Case) -> list[Turn]:
    return turns_of(case.prompt_tokens, fed_tokens(case), challenge.workload.chunk_tokens)
