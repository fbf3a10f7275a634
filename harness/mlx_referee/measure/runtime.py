"""A loaded runtime in its worker, driven by begin and step on the referee's clock."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeVar

from msgspec import Meta

from mlx_referee.errors import Code, RunError
from mlx_referee.formats.golden import TOP_LOGITS, Case, Logit
from mlx_referee.formats.timings import Counters
from mlx_referee.formats.types import Count, Part, TokenId
from mlx_referee.measure.engine import Bench, Engine, blaming
from mlx_referee.storage.page_cache import make_cold

if TYPE_CHECKING:
    from mlx_referee.isolation.client import Worker

T = TypeVar("T")
_log = logging.getLogger(__name__)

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
    active_bytes: Count | None
    peak_bytes: Count | None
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


@dataclass(frozen=True)
class Continuation:
    """What a runtime says by itself after a prompt, up to and with any stop token."""

    first: Top
    first_token_seconds: float
    tokens: tuple[int, ...]


def turns_of(prompt: Sequence[int], fed: Sequence[int], chunk_tokens: int) -> list[Turn]:
    starts = range(0, len(prompt), chunk_tokens)
    chunks = [Turn(prompt[start : start + chunk_tokens], True, start == 0) for start in starts]
    return chunks + [Turn([token], prefill=False) for token in fed]


class _Allowance:
    """Counts a side's time for the whole run. A generator would slow down every token."""

    def __init__(self, bench: Bench, engine: Engine) -> None:
        self._spent, self._contender, self._key = bench.spent, engine, str(engine.code)
        self._total = bench.limits.run_seconds

    def wait(self, started: float, seconds: float) -> Self:
        """Start a wait. Entering gives its deadline: `seconds` on, or the end of the run's time."""
        self._started, self._seconds = started, seconds
        self._left = self._total - self._spent[self._key]
        return self

    def __enter__(self) -> float:
        return self._started + min(self._seconds, self._left)

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._spent[self._key] += monotonic() - self._started
        if isinstance(error, RunError):
            used_up = error.code is Code.TIMEOUT and self._left < self._seconds
            others = (spent for code, spent in self._spent.items() if code != self._key)
            if used_up and max(others, default=0) > self._total / 2:  # the gates take the rest
                raise RunError(Code.BASELINE_FAILED, "limits.run_seconds is too small for it too.")
            with blaming(self._contender):
                raise RunError(Code.RUN_TIMEOUT, error.detail) if used_up else error


class LoadedRuntime:
    """A request's turns are timed on a clock that runs whenever the worker can."""

    def __init__(self, worker: "Worker", engine: Engine, bench: Bench) -> None:
        self.engine = engine
        self.load_seconds = self.out_of_turn_seconds = 0.0
        self.elapsed = 0.0
        """Seconds on this worker's clock since the request began."""
        self._worker, self._bench = worker, bench
        self._limits = bench.limits
        self._allowance = _Allowance(bench, engine)
        self._takes_turns = False
        self._cpu_when_frozen: float | None = None
        self._stopped = monotonic()

    def load(self) -> None:
        began, weights = monotonic(), str(self.engine.weights)
        with self._allowance.wait(began, self._limits.load_seconds) as deadline:
            self._worker.send("load", deadline, weights=weights)
            self._worker.receive(type(None), deadline)
        self.load_seconds = monotonic() - began

    def freeze_between_turns(self) -> None:
        self.enforce_caps()
        self._takes_turns = True
        with blaming(self.engine):
            self._freeze()

    def take(self, turn: Turn, top: int = TOP_LOGITS, *, more: bool = False) -> Top:
        """Send one turn and return its reply. Only now does the worker learn these tokens.

        With `more`, the next turn follows at once, so the worker is not frozen in between.
        """
        if turn.begins:
            self._restart_clock()
            return self._exchange("begin", Top, more, tokens=turn.tokens, top=top)
        return self._exchange("step", Top, more, tokens=turn.tokens, top=top, prefill=turn.prefill)

    def continue_greedily(
        self, prompt: Sequence[int], max_tokens: int, stop: Collection[int]
    ) -> Continuation:
        for turn in turns_of(prompt, (), self._bench.chunk_tokens):
            first = self.take(turn)
        seconds, tokens = self.elapsed, [first.ids[0]]
        while len(tokens) < max_tokens and tokens[-1] not in stop:
            tokens.append(self.take(Turn(tokens[-1:], prefill=False)).ids[0])
        return Continuation(first, seconds, tuple(tokens))

    def charge_out_of_turn(self) -> None:
        """Add to the clock any processor time that the worker took while it was frozen."""
        if self._cpu_when_frozen is not None:
            before, self._cpu_when_frozen = self._cpu_when_frozen, self._worker.tree.cpu_seconds()
            self.out_of_turn_seconds += self._cpu_when_frozen - before
            self.elapsed += self._cpu_when_frozen - before

    def batch(self, cases: Sequence[Case]) -> Iterator[Top]:
        """Send every input at once, and yield the answer to each step. For public cases only."""
        chunk = self._bench.chunk_tokens
        inputs = [
            {
                "chunks": [turn.tokens for turn in turns_of(case.prompt_tokens, (), chunk)],
                "fed": case.fed_tokens,
            }
            for case in cases
        ]
        for case in cases:
            with self._allowance.wait(monotonic(), self._limits.request_seconds) as deadline:
                if case is cases[0]:
                    self._worker.send("batch", deadline, cases=inputs, top=TOP_LOGITS)
                for _ in case.steps:
                    yield self._worker.receive(Top, deadline)
        self.enforce_caps()

    def report(self) -> Report:
        """Ask the worker for its own figures. Call this only between requests."""
        self._restart_clock()
        return self._exchange("report", Report, False)

    def enforce_caps(self) -> None:
        with blaming(self.engine):
            self._worker.tree.enforce()

    def peak_memory_bytes(self) -> int:
        self.enforce_caps()
        return self._worker.tree.usage().peak_memory_bytes

    def disk_bytes_read(self) -> int | None:
        return self._worker.tree.disk_bytes_read()

    def make_files_cold(self) -> None:
        """Evict the worker's files from the page cache, and any copy that it made of them."""
        for folder in (self.engine.weights, self.engine.code, self._worker.scratch):
            make_cold(folder)

    def _restart_clock(self) -> None:
        self.elapsed, self._stopped = 0.0, monotonic()

    def _exchange(self, op: str, kind: type[T], more: bool, **arguments: Any) -> T:
        # A worker that is not frozen could work between two turns, so that gap is its time too.
        started, frozen = self._stopped, self._cpu_when_frozen is not None
        if frozen:
            self.charge_out_of_turn()
            started, self._cpu_when_frozen = monotonic(), None
        with self._allowance.wait(started, self._limits.request_seconds - self.elapsed) as deadline:
            if frozen:
                self._worker.tree.thaw()
            self._worker.send(op, deadline, **arguments)
            result = self._worker.receive(kind, deadline)
            if self._takes_turns and not more:
                self._freeze()
            else:
                self._stopped = monotonic()
        self.elapsed += self._stopped - started
        return result

    def _freeze(self) -> None:
        tree = self._worker.tree
        tree.freeze()
        self._stopped, self._cpu_when_frozen = monotonic(), tree.cpu_seconds()
        tree.check_while_frozen()  # a process that this finds is charged for all that it has done


@contextmanager
def start_worker(
    bench: Bench, code: Path, read_only: Sequence[Path], outputs: Sequence[Path] = ()
) -> Iterator["Worker"]:
    """Start a worker with `code` on its path, none of which has run yet."""
    with bench.launcher.submission(bench.limits, code, read_only, outputs) as worker:
        try:
            worker.call(
                "start",
                type(None),
                max(bench.limits.load_seconds, 120),
                device=bench.launcher.settings.device,
                code=str(code),
                scratch=str(worker.scratch),
                memory_bytes=int(bench.limits.memory_gb * 1e9),
                max_tokens=bench.max_tokens,
                chunk_tokens=bench.chunk_tokens,
            )
        except RunError as error:
            raise error.blamed_on(Code.ENVIRONMENT_BROKEN) from None
        yield worker


@contextmanager
def load_runtime(bench: Bench, engine: Engine) -> Iterator[LoadedRuntime]:
    with start_worker(bench, engine.code, [engine.weights]) as worker:
        runtime = LoadedRuntime(worker, engine, bench)
        if bench.cold_files:
            runtime.make_files_cold()
        runtime.load()
        _log.debug("The %s loaded in %.1f s.", engine.side, runtime.load_seconds)
        bench.progress.advance(LOAD_WORK)
        yield runtime
