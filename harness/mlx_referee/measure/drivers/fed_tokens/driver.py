"""The driver that feeds tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import monotonic

from msgspec import structs

from mlx_referee.errors import Code, RunError
from mlx_referee.formats.timings import WorkerRun
from mlx_referee.measure.accuracy import RequestErrors
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.diagnosis import diagnose
from mlx_referee.measure.driver import Pace, SideResults, Stint
from mlx_referee.measure.drivers.fed_tokens.comparison import compare_readings, require_size
from mlx_referee.measure.drivers.fed_tokens.feeder import TimedReading, TokenFeeder
from mlx_referee.measure.drivers.fed_tokens.patterns import describe_pattern, error_table
from mlx_referee.measure.drivers.fed_tokens.requests import FedRequest, Greedy, Step
from mlx_referee.measure.drivers.fed_tokens.results import (
    FedResult,
    SelfReport,
    counted_between,
    read_between,
    request_timing,
)
from mlx_referee.measure.fidelity import Budget, Judgement
from mlx_referee.measure.runtime import LoadedRuntime


@dataclass(frozen=True)
class FedTokens:
    bench: Bench
    sketch_seed: str = ""
    """That of the golden whose cases are fed."""

    def prepare(self, runtime: LoadedRuntime, noise_seed: str) -> None:
        """A worker samples nothing here, so it needs no noise."""

    def begin(
        self, runtime: LoadedRuntime, task: FedRequest, earlier: Sequence[FedResult]
    ) -> "RunningRequest":
        return RunningRequest(TokenFeeder(runtime, self.sketch_seed), task, self.bench.chunk_tokens)

    def greedy_task(
        self, name: str, prompt: Sequence[int], max_tokens: int, stop_tokens: Sequence[int]
    ) -> FedRequest:
        return FedRequest(name, prompt, greedy=Greedy(max_tokens, stop_tokens))

    def pace(self, results: Sequence[FedResult]) -> Pace:
        """Take each phase at its best."""
        prefill = []
        decode = []
        for result in results:
            for step, seconds in zip(result.steps, result.step_seconds, strict=True):
                if step.prefill:
                    prefill.append(seconds / len(step.tokens))
                else:
                    decode.append(seconds)
        return Pace(prefill=min(prefill), decode=min(decode))

    def with_parts(
        self, run: WorkerRun, side: SideResults[FedResult], baseline: SideResults[FedResult]
    ) -> WorkerRun:
        pairs = zip(side.timed, baseline.timed, strict=True)
        return structs.replace(
            run,
            requests=tuple(request_timing(result, beside) for result, beside in pairs),
            counters=counted_between(side.warm_up[-1], side.timed[-1]),
            disk_bytes_read=read_between(side.warm_up[-1], side.timed[-1]),
        )

    def check_form(self, result: FedResult, trusted: FedResult) -> None:
        for reading in result.readings:
            require_size(reading, trusted.readings[0].size)

    def collector(self) -> "_ReadingErrors":
        return _ReadingErrors(self.bench.chunk_tokens)

    def judge(self, rule: Budget, requests: Sequence[RequestErrors], hidden: bool) -> Judgement:
        verdict = rule.judge(requests)
        fault = verdict.fault
        if fault is None:
            return Judgement(verdict)
        if fault.code is Code.BASELINE_FAILED:
            raise RunError(fault.code, "" if hidden else fault.reason)
        if hidden:
            return Judgement(verdict, RunError(fault.code))
        pattern = ["", describe_pattern(requests), "", *error_table(requests)]
        return Judgement(verdict, diagnose(self.bench, requests, fault, more=pattern))


def steps_in_stint(steps: Sequence[Step], stint: Stint) -> int:
    """Return how many of the next steps a side takes in a row. It is at least one.

    A stint has a fixed cost: a thaw, a freeze, and caches that the other side has emptied, by
    accident or on purpose. So it takes all the steps that fit, which makes that cost small.
    """
    pace = stint.baseline_pace
    if pace is None:
        return len(steps)
    seconds = 0.0
    for count, step in enumerate(steps):
        seconds += len(step.tokens) * (pace.prefill if step.prefill else pace.decode)
        if seconds > stint.seconds:
            return max(count, 1)
    return len(steps)


class RunningRequest:
    def __init__(self, feeder: TokenFeeder, request: FedRequest, chunk_tokens: int) -> None:
        self._feeder = feeder
        self._request = request
        self._steps = request.steps(chunk_tokens)
        self._chunks = len(self._steps) - len(request.fed_tokens)
        self._replies: list[TimedReading] = []
        self._began = 0.0
        self._ended = 0.0

    @property
    def busy(self) -> bool:
        return len(self._replies) < len(self._steps)

    def run(self, stint: Stint) -> float:
        if not self._replies:
            self._began = monotonic()
        waiting = self._steps[len(self._replies) :]
        steps = waiting[: steps_in_stint(waiting, stint)]
        self._replies += self._feeder.feed(steps)
        self._ended = monotonic()
        if self._request.greedy and not self.busy:
            output = [reply.reading.ids[0] for reply in self._replies[self._chunks - 1 :]]
            if self._request.greedy.goes_on_after(output):
                self._steps.append(Step(output[-1:], prefill=False))
        return sum(step.work for step in steps)

    def finish(self) -> FedResult:
        runtime = self._feeder.runtime
        runtime.clock.charge_out_of_turn()
        times = [reply.seconds for reply in self._replies]
        times[-1] = runtime.clock.elapsed
        fed_tokens = [step.tokens[0] for step in self._steps[self._chunks :]]
        return FedResult(
            task=replace(self._request, fed_tokens=fed_tokens, greedy=None),
            steps=self._steps,
            readings=[reply.reading for reply in self._replies],
            times=times,
            wall_seconds=self._ended - self._began,
            report=runtime.ask("report", SelfReport),
            peak_bytes=runtime.peak_memory_bytes(),
            disk_bytes_read=runtime.disk_bytes_read(),
        )


class _ReadingErrors:
    """It compares readings as they come, since their errors take far less memory than they do."""

    def __init__(self, chunk_tokens: int) -> None:
        self._chunk_tokens = chunk_tokens
        self._errors: list[RequestErrors] = []

    def add(
        self, noise_seed: str, baseline: Sequence[FedResult], given: Sequence[FedResult]
    ) -> None:
        for trusted, result in zip(baseline, given, strict=True):
            self._errors.append(
                compare_readings(result.task, self._chunk_tokens, trusted.readings, result.readings)
            )

    def errors(self) -> list[RequestErrors]:
        return self._errors
