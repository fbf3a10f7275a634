"""One request on one worker: its turns as they are taken, then its check and its record."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from time import monotonic

from mlx_referee.formats.golden import Case
from mlx_referee.formats.sessions import Chunk, Request, Token, Trace
from mlx_referee.stats import significant
from mlx_referee.storage.trees import digest_of
from mlx_referee.tracks.runtime import LoadedRuntime, Report, Top, Turn
from mlx_referee.tracks.speed.diagnosis import Mismatch
from mlx_referee.tracks.speed.fidelity import compare

ORDINARY_STEP = 1.5
"""A first decode step may take this many times the median before the rest counts as prefill."""


def deferred_seconds(token_times: Sequence[float]) -> float:
    """The second token depends on the whole prompt, so prefill cannot be put off beyond it."""
    steps = [end - start for start, end in pairwise(token_times)]
    return max(steps[0] - ORDINARY_STEP * median(steps[1:]), 0.0) if steps[1:] else 0.0


class TimedRequest:
    report: Report

    def __init__(self, runtime: LoadedRuntime, case: Case, turns: Sequence[Turn]) -> None:
        self._runtime, self._case, self._turns = runtime, case, turns
        self._chunks = sum(turn.prefill for turn in turns)
        self._replies: list[Top] = []
        self._clock: list[float] = []
        self._began = self._ended = 0.0

    def take_turns(self, count: int) -> None:
        if not self._replies:
            self._began = monotonic()
        for left in reversed(range(count)):
            turn = self._turns[len(self._replies)]
            self._replies.append(self._runtime.take(turn, more=left > 0))
            self._clock.append(self._runtime.elapsed)
        self._ended = monotonic()

    def finish(self) -> None:
        """Call this once the rival has had its last turn too."""
        self._runtime.charge_out_of_turn()
        self._clock[-1] = self._runtime.elapsed
        self.report = self._runtime.report()

    def mismatch(self, tolerance: float) -> Mismatch | None:
        answers = self._replies[self._chunks - 1 :]
        for index, (step, answer) in enumerate(zip(self._case.steps, answers, strict=True)):
            comparison = compare(step, answer, tolerance)
            if comparison.fault:
                return Mismatch(comparison.fault, self._case, index, answer, comparison, tolerance)
        return None

    def record(self) -> Request:
        first, last = self._clock[self._chunks - 1], self._clock[-1]
        steps = len(self._case.steps)
        return Request(
            prompt_tokens=len(self._case.prompt_tokens),
            output_tokens=steps,
            # The reply to the last chunk carries the first token, so the two times are one.
            prefill_seconds=first,
            first_token_seconds=first,
            decode_seconds=last - first if steps > 1 else None,
            deferred_seconds=deferred_seconds(self._clock[self._chunks - 1 :]),
            wall_seconds=self._ended - self._began,
            mlx_active_gb=significant(self.report.active_bytes / 1e9, 2),
            mlx_peak_gb=significant(self.report.peak_bytes / 1e9, 2),
            trace=self._trace(),
        )

    def _trace(self) -> Trace:
        chunks, held = [], 0
        spans = pairwise([0.0, *self._clock[: self._chunks]])
        for turn, (start, end) in zip(self._turns, spans, strict=False):
            count = len(turn.tokens)
            chunks.append(
                Chunk(start=held, tokens=count, retained=held + count, seconds=end - start)
            )
            held += count
        ids = [reply.ids[0] for reply in self._replies[self._chunks - 1 :]]
        times = self._clock[self._chunks - 1 :]
        return Trace(
            case=self._case.name,
            output_sha256=digest_of(ids),
            chunks=tuple(chunks),
            tokens=tuple(Token(index=n, id=ids[n], seconds=times[n]) for n in range(len(ids))),
        )
