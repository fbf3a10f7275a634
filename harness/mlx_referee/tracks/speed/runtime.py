"""A loaded runtime in its worker, driven by begin and step on the referee's clock."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Annotated, Any, TypeVar

from msgspec import Meta

from mlx_referee.formats.golden import TOP_LOGITS, Case, Logit
from mlx_referee.formats.records import Counters
from mlx_referee.formats.types import Count, Part, TokenId
from mlx_referee.isolation.client import Worker
from mlx_referee.isolation.tree import WATCH_SECONDS
from mlx_referee.tracks.track import Arena, Contender, blaming

T = TypeVar("T")

# Rough costs in decode steps, for the progress bar alone.
LOAD_WORK = 50
PREFILL_TOKEN_WORK = 1 / 14


class Top(Part, frozen=True):
    """A worker's own best tokens at one step."""

    ids: Annotated[tuple[TokenId, ...], Meta(min_length=1)]
    logits: tuple[Logit, ...]

    def __post_init__(self) -> None:
        ordered = list(self.logits) == sorted(self.logits, reverse=True)
        if not ordered or not len(set(self.ids)) == len(self.ids) == len(self.logits):
            raise ValueError("not a ranking")


class Report(Part, frozen=True):
    active_bytes: Count
    peak_bytes: Count
    counters: Counters


@dataclass(frozen=True)
class Turn:
    """One message of a request: a prefill chunk, or one fed token."""

    tokens: Sequence[int]
    prefill: bool
    begins: bool = False

    @property
    def work(self) -> float:
        return len(self.tokens) * PREFILL_TOKEN_WORK if self.prefill else 1


def turns_of(prompt: Sequence[int], fed: Sequence[int], chunk_tokens: int) -> list[Turn]:
    starts = range(0, len(prompt), chunk_tokens)
    chunks = [Turn(prompt[start : start + chunk_tokens], True, start == 0) for start in starts]
    return chunks + [Turn([token], prefill=False) for token in fed]


def fed_tokens(case: Case) -> list[int]:
    """The last step is answered, but nothing is fed after it."""
    return [step.fed for step in case.steps[:-1]]


class LoadedRuntime:
    """A request's turns are timed on a clock that runs whenever the worker can."""

    def __init__(self, worker: Worker, contender: Contender, arena: Arena, seconds: float) -> None:
        self.contender = contender
        self.load_seconds = seconds
        self.elapsed = 0.0
        """Seconds on this worker's clock since the request began."""
        self._worker = worker
        self._allowed = arena.challenge.limits.request_seconds
        self._chunk_tokens = arena.challenge.workload.chunk_tokens
        self._frozen = False
        self._stopped = monotonic()

    def freeze_between_turns(self) -> None:
        self.enforce_caps()
        self._worker.tree.freeze()
        self._frozen = True

    def take(self, turn: Turn, top: int = TOP_LOGITS) -> Top:
        """Only now does the worker learn these tokens; nothing names the token that is expected."""
        if turn.begins:
            self._restart_clock()
            return self._exchange("begin", Top, tokens=turn.tokens, top=top)
        return self._exchange("step", Top, tokens=turn.tokens, top=top, prefill=turn.prefill)

    def batch(self, cases: Sequence[Case]) -> Iterator[Top]:
        """Send every input at once, and yield the answer to each step. For public cases only."""
        inputs = [
            {
                "chunks": [t.tokens for t in turns_of(case.prompt_tokens, (), self._chunk_tokens)],
                "fed": fed_tokens(case),
            }
            for case in cases
        ]
        with blaming(self.contender):
            self._worker.send("batch", monotonic() + self._allowed, cases=inputs, top=TOP_LOGITS)
            for case in cases:
                deadline = monotonic() + self._allowed
                for _ in case.steps:
                    yield self._worker.receive(Top, deadline)
            self._worker.tree.enforce()

    def report(self) -> Report:
        """Between requests only."""
        self._restart_clock()
        return self._exchange("report", Report)

    def enforce_caps(self) -> None:
        with blaming(self.contender):
            self._worker.tree.enforce()

    def peak_memory_bytes(self) -> int:
        self.enforce_caps()
        return self._worker.tree.usage().peak_memory_bytes

    def _restart_clock(self) -> None:
        self.elapsed, self._stopped = 0.0, monotonic()

    def _exchange(self, op: str, kind: type[T], **arguments: Any) -> T:
        tree = self._worker.tree
        with blaming(self.contender):
            # A worker that is not frozen could work between two turns, so that gap is its time too.
            started = monotonic() if self._frozen else self._stopped
            deadline = started + self._allowed - self.elapsed
            if self._frozen:
                tree.thaw()
            self._worker.send(op, deadline, **arguments)
            result = self._worker.receive(kind, deadline)
            if self._frozen:
                tree.freeze()
            self._stopped = monotonic()
            self.elapsed += self._stopped - started
            if self._frozen:
                tree.enforce_if_due(WATCH_SECONDS / 2)  # now, so that none falls due on the clock
        return result


@contextmanager
def load_runtime(arena: Arena, contender: Contender) -> Iterator[LoadedRuntime]:
    challenge = arena.challenge
    with arena.launcher.submission(challenge, contender.code, [contender.weights]) as worker:
        started = monotonic()
        with blaming(contender):
            seconds = challenge.limits.load_seconds
            worker.call("load", type(None), seconds, weights=str(contender.weights))
        runtime = LoadedRuntime(worker, contender, arena, monotonic() - started)
        arena.progress.advance(LOAD_WORK)
        yield runtime
