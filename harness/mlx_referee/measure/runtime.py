"""A loaded runtime in its worker, driven by begin and step on the referee's clock."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.golden import Case, GoldenStep
from mlx_referee.formats.timings import Counters
from mlx_referee.formats.types import COMPARED_SIDES, Count, Part
from mlx_referee.measure.engine import Bench, Engine, blaming
from mlx_referee.measure.kernels import give_kernels
from mlx_referee.measure.logits import Kind, LogitReader, Reading
from mlx_referee.protocol import MAX_VOCABULARY
from mlx_referee.storage.page_cache import make_cold
from mlx_referee.storage.weights import weight_mounts

if TYPE_CHECKING:
    from mlx_referee.isolation.client import Worker
    from mlx_referee.isolation.devices import DeviceWatch

T = TypeVar("T")
Span = tuple[str, float, float]
"""A name, and the seconds at which it began and ended."""
FLOAT32_ROOM = 4
MAX_SPANS = 1_000_000
_VECTOR: Any = tuple[Kind, Annotated[int, Meta(ge=1, le=MAX_VOCABULARY)]]
_log = logging.getLogger(__name__)

# Rough costs in decode steps, for the progress bar alone.
LOAD_WORK = 50
PREFILL_TOKEN_WORK = 1 / 14


class Report(Part, frozen=True):
    active_bytes: Count | None
    peak_bytes: Count | None
    counters: Counters


class Import(Part, frozen=True):
    """A top-level module that a worker has loaded, and whether all of it is the side's own."""

    module: str
    version: str
    own: bool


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
class Script:
    """A request whose answers are in no golden. Like a case, it has a prompt and tokens to feed."""

    name: str
    prompt_tokens: Sequence[int]
    fed_tokens: Sequence[int]
    steps: tuple[GoldenStep, ...] = ()


@dataclass(frozen=True)
class Continuation:
    """What a runtime says by itself after a prompt, up to and with any stop token."""

    first: Reading
    first_token_seconds: float
    tokens: tuple[int, ...]
    readings: list[Reading]
    """Of every reply, each chunk's too."""


def turns_of(prompt: Sequence[int], fed: Sequence[int], chunk_tokens: int) -> list[Turn]:
    starts = range(0, len(prompt), chunk_tokens)
    chunks = [Turn(prompt[start : start + chunk_tokens], True, start == 0) for start in starts]
    return chunks + [Turn([token], prefill=False) for token in fed]


class LoadedRuntime:
    """A request's turns are timed on a clock that runs whenever the worker can."""

    def __init__(self, worker: "Worker", engine: Engine, bench: Bench, seed: str) -> None:
        self.engine = engine
        self.load_seconds = self.out_of_turn_seconds = 0.0
        self.elapsed = 0.0
        """Seconds on this worker's clock since the request began."""
        self.imports: list[Import] = []
        self.worker, self._bench = worker, bench
        self._limits = bench.limits
        self._spent, self._key = bench.spent, str(engine.code)
        self._reader = LogitReader(seed)
        self._vector: tuple[memoryview, Kind] = memoryview(b""), "float32"
        self.card_bytes = self._card_growth = self._most_card_growth = self._card_at_thaw = 0
        self._watch: DeviceWatch | None = None
        self._takes_turns = False
        self._used_when_frozen: float | None = None
        self._stopped = self._started = monotonic()

    def load(self) -> None:
        if self._bench.cold_files:
            self.make_files_cold()
        began, allowed = monotonic(), self._limits.load_seconds
        left = self._limits.run_seconds - self._spent[self._key]
        try:
            self.worker.call(
                "load", type(None), min(allowed, left), weights=str(self.engine.weights)
            )
        except RunError as error:
            raise self._explain(error, out_of_run_time=left < allowed) from None
        self.load_seconds = monotonic() - began
        self._spent[self._key] += self.load_seconds
        _log.debug("The %s loaded in %.1f s.", self.engine.side, self.load_seconds)
        if self.engine.modules:
            self._prove_origin()

    def ask(self, op: str, kind: type[T], **arguments: Any) -> T:
        """Put one question to the worker. Call this only between requests."""
        self.restart_clock()
        with self.turn(more=False) as deadline:
            self.worker.send(op, deadline, **arguments)
            return self.worker.receive(kind, deadline)

    def _prove_origin(self) -> None:
        """Refuse to go on unless the worker runs its own side's code, and no other copy of it."""
        engine, name = self.engine, COMPARED_SIDES[self.engine.side]
        folders, modules = list(map(str, engine.packages)), sorted(engine.modules)
        self.imports = self.ask("imports", list[Import], folders=folders, modules=modules)
        used = [each for each in self.imports if each.module in engine.modules]
        if foreign := [each.module for each in used if not each.own]:
            raise UsageError(
                f"{name} has its own {foreign[0]}, but its worker imported another copy. If it is"
                " a part of a package, bring the whole. If the engine's folder has one too, remove"
                f" that. If {name} is itself the engine, name its folder with --engine."
            )
        if not used:
            raise UsageError(
                f"The engine imported nothing of {name}, which has {', '.join(modules[:8])}. So"
                " the result would not be about it. Name an engine that uses it, with --engine."
            )

    def freeze_between_turns(self) -> None:
        self.enforce_caps()
        self._takes_turns = True
        with blaming(self.engine):
            self._freeze()

    def watch_device(self) -> None:
        """From now on, charge it for what it leaves on the device. No other side may be running."""
        self._watch = self._bench.watch
        self._used_when_frozen = self._used_seconds()

    def count_card_memory(self) -> None:
        """End the worker, and find from what that frees how much of the card it held at most."""
        if self._watch is None or not (before := self._watch.used_bytes()):
            return
        self.worker.tree.kill()
        freed = max(before - self._watch.used_bytes(), 0)
        self.card_bytes = freed + self._most_card_growth - self._card_growth
        if self.card_bytes > self._limits.memory_gb * 1e9:
            limit = f"The limit is {self._limits.memory_gb:g} GB, on the card as on the host."
            with blaming(self.engine):
                raise RunError(Code.MEMORY_LIMIT, limit)

    def take(self, turn: Turn) -> Reading:
        return self.take_turns([turn])[0][0]

    def take_turns(self, turns: Sequence[Turn]) -> list[tuple[Reading, float]]:
        """Take turns with no freeze between them. Return each reply, and the clock when it came.

        A worker learns a turn's tokens only once the referee has its own copy of the reply before.
        That copy is read while the worker is busy with the next turn, or after its clock stops.
        """
        readings: list[Reading] = []
        clock: list[float] = []
        for number, turn in enumerate(turns, start=1):
            if turn.begins:
                self.restart_clock()
            with self.turn(more=number < len(turns)) as deadline:
                if turn.begins:
                    self.worker.send("begin", deadline, tokens=turn.tokens)
                else:
                    self.worker.send("step", deadline, tokens=turn.tokens, prefill=turn.prefill)
                if clock:
                    readings.append(self._reader.read(*self._vector))
                self._copy_vector(*self.worker.receive(_VECTOR, deadline))
            clock.append(self.elapsed)
        with blaming(self.engine):
            readings.append(self._reader.read(*self._vector))
        return list(zip(readings, clock, strict=True))

    def answer(self, request: Case | Script) -> list[Reading]:
        turns = turns_of(request.prompt_tokens, request.fed_tokens, self._bench.chunk_tokens)
        return [reading for reading, _ in self.take_turns(turns)]

    def continue_greedily(
        self, prompt: Sequence[int], max_tokens: int, stop: Collection[int]
    ) -> Continuation:
        readings = self.answer(Script("", tuple(prompt), ()))
        first, seconds, tokens = readings[-1], self.elapsed, [readings[-1].ids[0]]
        while len(tokens) < max_tokens and tokens[-1] not in stop:
            readings.append(self.take(Turn(tokens[-1:], prefill=False)))
            tokens.append(readings[-1].ids[0])
        return Continuation(first, seconds, tuple(tokens), readings)

    def profile(self, turn: Turn, trace: bool) -> list[Span]:
        """Take a turn, and return the worker's own account of where its time went."""
        spans: list[Span] = []
        self.restart_clock()
        with self.turn(more=False) as deadline:
            self.worker.send("profile", deadline, **vars(turn), trace=trace)
            while len(spans) < MAX_SPANS and (more := self.worker.receive(list[Span], deadline)):
                spans += more
        return spans

    def charge_out_of_turn(self) -> None:
        """Add to the clock any processor or GPU time that the worker took while it was frozen."""
        if self._used_when_frozen is not None:
            before, self._used_when_frozen = self._used_when_frozen, self._used_seconds()
            self.out_of_turn_seconds += self._used_when_frozen - before
            self.elapsed += self._used_when_frozen - before

    def report(self) -> Report:
        """Ask the worker for its own figures."""
        return self.ask("report", Report)

    def enforce_caps(self) -> None:
        with blaming(self.engine):
            self.worker.tree.enforce()

    def peak_memory_bytes(self) -> int:
        self.enforce_caps()
        return self.worker.tree.usage().peak_memory_bytes

    def disk_bytes_read(self) -> int | None:
        return self.worker.tree.disk_bytes_read()

    def make_files_cold(self) -> None:
        """Evict the worker's files from the page cache, and any copy that it made of them."""
        for path in (*weight_mounts(self.engine.weights), self.engine.code, self.worker.scratch):
            make_cold(path)

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Refuse the times that were taken within this, if the referee stood still meanwhile."""
        before = self.worker.tree.stalled_seconds
        yield
        if (stalled := self.worker.tree.stalled_seconds - before) > 0:
            raise RunError(Code.REFEREE_STALLED, f"It stood still for {stalled:.0f} s.")

    def now(self) -> float:
        """Read the worker's clock during a turn."""
        return self.elapsed + monotonic() - self._started

    def restart_clock(self) -> None:
        self.elapsed, self._stopped = 0.0, monotonic()

    @contextmanager
    def turn(self, more: bool) -> Iterator[float]:
        """Run the worker's clock, and give the deadline. With `more`, it is not frozen after."""
        # A worker that is not frozen could work between two turns, so that gap is its time too.
        started, frozen = self._stopped, self._used_when_frozen is not None
        if frozen:
            self._card_at_thaw = self._watch.used_bytes() if self._watch else 0
            with blaming(self.engine):  # or a check that fell due meanwhile would be on its clock
                self.worker.tree.check_while_frozen()
            self.charge_out_of_turn()
            started, self._used_when_frozen = monotonic(), None
        self._started = started
        allowed = self._limits.request_seconds - self.elapsed + self.worker.tree.stalled_seconds
        left = self._limits.run_seconds - self._spent[self._key]
        try:
            if frozen:
                self.worker.tree.thaw()
            yield started + min(allowed, left)
            if self._takes_turns and not more:
                self._freeze()
            else:
                self._stopped = monotonic()
        except RunError as error:
            raise self._explain(error, out_of_run_time=left < allowed) from None
        if self._watch and self._card_at_thaw and not more:  # off the clock, as asking takes time
            self._card_growth += self._watch.used_bytes() - self._card_at_thaw
            self._most_card_growth = max(self._most_card_growth, self._card_growth)
        self.elapsed += self._stopped - started
        self._spent[self._key] += self._stopped - started

    def _explain(self, error: RunError, out_of_run_time: bool) -> RunError:
        if error.code is Code.TIMEOUT and out_of_run_time:
            others = [spent for code, spent in list(self._spent.items()) if code != self._key]
            if max(others, default=0) > self._limits.run_seconds / 2:
                return RunError(Code.BASELINE_FAILED, "limits.run_seconds is too small for it too.")
            error = RunError(Code.RUN_TIMEOUT, error.detail)
        return self.engine.blame(error)

    def _copy_vector(self, kind: Kind, size: int) -> None:
        """Copy a reply's logits. That is on the clock, or a worker could go on writing after it."""
        length = size * (4 if kind == "float32" else 2)
        if length != len(raw := self._vector[0]):
            raw = memoryview(bytearray(length))
        self.worker.tree.read_shared(raw)
        self._vector = raw, kind

    def _freeze(self) -> None:
        tree = self.worker.tree
        tree.freeze()
        self._stopped = monotonic()
        if self._watch and self._watch.drain():  # work that it queued goes on while it is frozen
            self._stopped = monotonic()
        self._used_when_frozen = self._used_seconds()
        tree.check_while_frozen()  # a process that this finds is charged for all that it has done

    def _used_seconds(self) -> float:
        tree = self.worker.tree
        return tree.cpu_seconds() + (self._watch.busy_seconds(tree) if self._watch else 0)


@contextmanager
def start_worker(
    bench: Bench, engine: Engine, read_only: Sequence[Path], outputs: Sequence[Path] = ()
) -> Iterator["Worker"]:
    """Start a worker with the engine's code on its path, none of which has run yet."""
    name = "baseline" if engine.side == "baseline" and not engine.is_rival else "submission"
    launcher = replace(bench.launcher, packages=(*engine.packages, *bench.launcher.packages))
    with launcher.submission(bench.limits, engine.code, read_only, outputs, name) as worker:
        try:
            worker.call(
                "start",
                type(None),
                max(bench.limits.load_seconds, 120),
                device=bench.launcher.settings.device,
                code=str(engine.code),
                scratch=str(worker.scratch),
                memory_bytes=int(bench.limits.memory_gb * 1e9),
                max_tokens=bench.max_tokens,
                chunk_tokens=bench.chunk_tokens,
                float32=bench.float32,
                on_gpu=bench.device != "cpu",
            )
        except RunError as error:
            raise error.blamed_on(Code.ENVIRONMENT_BROKEN) from None
        try:
            yield worker
        finally:
            if bench.shows_output and engine.side == "candidate":
                _show_output(bench, worker)


def _show_output(bench: Bench, worker: "Worker") -> None:
    with suppress(RunError):  # too much output is reported where it is found
        worker.tree.exit_code(seconds=0)
    if printed := worker.tree.output.decode(errors="replace").rstrip():
        bench.progress.quote("The submission printed:", printed)


def for_the_reference(bench: Bench) -> Bench:
    """Return a bench on which the baseline computes in float32, with room for that."""
    keys = ("memory_gb", "load_seconds", "request_seconds", "run_seconds")
    roomy = {key: FLOAT32_ROOM * getattr(bench.limits, key) for key in keys}
    limits = msgspec.structs.replace(bench.limits, **roomy)
    return replace(
        bench, limits=limits, float32=True, cold_files=False, watch=None, spent=defaultdict(float)
    )


@contextmanager
def start_runtime(bench: Bench, engine: Engine, seed: str) -> Iterator[LoadedRuntime]:
    """Start a worker for the engine, which is still to be loaded."""
    with start_worker(bench, engine, weight_mounts(engine.weights)) as worker:
        give_kernels(bench, engine, worker.scratch)
        yield LoadedRuntime(worker, engine, bench, seed)


@contextmanager
def load_runtime(bench: Bench, engine: Engine, seed: str = "") -> Iterator[LoadedRuntime]:
    """Start a worker and load the engine in it. `seed` is for the sketches of its replies."""
    with start_runtime(bench, engine, seed) as runtime:
        runtime.load()
        bench.progress.advance(LOAD_WORK)
        yield runtime
