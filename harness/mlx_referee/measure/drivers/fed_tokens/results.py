"""What came of a fed request, and its record as prefill and decode. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from mlx_referee.formats.timings import ChunkTiming, Counters, RequestTiming, TokenTiming, Trace
from mlx_referee.formats.types import Count, Part
from mlx_referee.measure.drivers.fed_tokens.logits import Reading
from mlx_referee.measure.drivers.fed_tokens.requests import FedRequest, Step
from mlx_referee.stats import significant
from mlx_referee.storage.trees import digest_of

ORDINARY_STEP = 1.5
"""What a first decode step takes beyond this many of the baseline's steps counts as prefill."""


class SelfReport(Part, frozen=True):
    """A worker's own figures, which never move a score. The counters are running totals."""

    active_bytes: Count | None
    peak_bytes: Count | None
    counters: Counters


@dataclass(frozen=True, kw_only=True)
class FedResult:
    """`steps`, `readings` and `times` have an entry for each chunk, and for each fed token."""

    task: FedRequest
    steps: Sequence[Step]
    readings: Sequence[Reading]
    times: Sequence[float]
    """The worker's clock after each reply."""
    wall_seconds: float
    peak_bytes: int
    disk_bytes_read: int | None
    """Since the worker began."""
    report: SelfReport

    @property
    def chunks(self) -> int:
        return len(self.steps) - len(self.task.fed_tokens)

    @property
    def seconds(self) -> float:
        return self.times[-1]

    @property
    def first_token_seconds(self) -> float:
        """The reply to the last chunk carries the first token, so this is the prefill's time."""
        return self.times[self.chunks - 1]

    @property
    def output_readings(self) -> Sequence[Reading]:
        return self.readings[self.chunks - 1 :]

    @property
    def output_tokens(self) -> list[int]:
        return [reading.ids[0] for reading in self.output_readings]

    @property
    def step_seconds(self) -> list[float]:
        return [end - start for start, end in pairwise([0.0, *self.times])]

    @property
    def decode_step_seconds(self) -> list[float]:
        return self.step_seconds[self.chunks :]


def deferred_seconds(steps: Sequence[float], baseline_steps: Sequence[float]) -> float:
    """Return the prefill that was put off into the first decode step. None can wait longer.

    What is ordinary comes from the baseline. By a runtime's own steps, a faster one would pay more.
    """
    if len(steps) < 2:
        return 0.0
    return max(steps[0] - ORDINARY_STEP * median(baseline_steps[1:]), 0.0)


def request_timing(result: FedResult, baseline: FedResult) -> RequestTiming:
    decodes = bool(result.task.fed_tokens)
    return RequestTiming(
        prompt_tokens=result.task.prompt_length,
        output_tokens=len(result.output_readings),
        prefill_seconds=result.first_token_seconds,
        first_token_seconds=result.first_token_seconds,
        decode_seconds=result.seconds - result.first_token_seconds if decodes else None,
        deferred_seconds=deferred_seconds(result.decode_step_seconds, baseline.decode_step_seconds),
        wall_seconds=result.wall_seconds,
        mlx_active_gb=_gigabytes(result.report.active_bytes),
        mlx_peak_gb=_gigabytes(result.report.peak_bytes),
        trace=_trace(result),
    )


def counted_between(before: FedResult, after: FedResult) -> Counters:
    counts = {
        name: _gain(getattr(before.report.counters, name), getattr(after.report.counters, name))
        for name in Counters.__struct_fields__
    }
    return Counters(**counts)


def read_between(before: FedResult, after: FedResult) -> float | None:
    return _gain(before.disk_bytes_read, after.disk_bytes_read)


def _gain(before: float | None, after: float | None) -> float | None:
    if after is None:
        return None
    return significant(max(after - (before or 0), 0), 2)


def _gigabytes(size: int | None) -> float | None:
    return None if size is None else significant(size / 1e9, 2)


def _trace(result: FedResult) -> Trace:
    chunks = []
    held = 0
    for step, seconds in zip(result.steps[: result.chunks], result.step_seconds, strict=False):
        count = len(step.tokens)
        chunks.append(ChunkTiming(start=held, tokens=count, retained=held + count, seconds=seconds))
        held += count
    ids = result.output_tokens
    times = result.times[result.chunks - 1 :]
    tokens = [TokenTiming(index=n, id=ids[n], seconds=times[n]) for n in range(len(ids))]
    return Trace(
        case=result.task.name,
        output_sha256=digest_of(ids),
        chunks=tuple(chunks),
        tokens=tuple(tokens),
    )
