"""One side as the checks see it: it loads models when they are asked for, and outlives a crash."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

from msgspec import structs

from mlx_referee.completions import (
    CompletionRequest,
    DeclinedError,
    EngineSetup,
    EngineTraits,
    PlainRow,
)
from mlx_referee.errors import Code, RunError
from mlx_referee.formats.settings import Limits
from mlx_referee.isolation.client import Worker
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.drivers.completions.client import CompletionsClient, Reply
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.origin import Import, require_own_modules
from mlx_referee.measure.reference import with_room_for_float32
from mlx_referee.measure.runtime import keep_kernels, start_worker
from mlx_referee.storage.weights import weight_mounts

_SMALL_REQUEST_SECONDS = 120
_SMALL_GPU_REQUEST_SECONDS = 300
"""A request of a small model that takes longer has hung. A GPU first compiles its kernels."""


@dataclass(frozen=True)
class CheckSubject:
    """A model that cases run on, and the type that it is loaded in."""

    title: str
    """As the report calls it, such as "its miniature"."""
    folder: Path | None
    """None for the user's own model, which each engine has as its weights."""
    float32: bool = True
    is_quantised: bool = False

    @property
    def name(self) -> str:
        return f"{self.folder}, {self.float32}"

    @property
    def is_stand_in(self) -> bool:
        """Say whether it has nothing of the user's model."""
        return self.title.startswith("a stand-in")

    def in_its_own_type(self) -> "CheckSubject":
        return replace(self, float32=False)

    def in_float32(self) -> "CheckSubject":
        return replace(self, float32=True)


THE_MODEL = CheckSubject("the model", None)


class CheckedSide:
    """One worker holds the user's model, and the models in `workshop`."""

    def __init__(
        self,
        bench: Bench,
        engine: Engine,
        workshop: Path,
        seed: int,
        *,
        holds_both_types: bool = False,
    ) -> None:
        self._holds_both_types = holds_both_types
        self._bench = replace(
            bench.quiet(), limits=with_room_for_float32(bench.limits), role="completions"
        )
        self._engine = engine
        self._workshop = workshop
        self._seed = seed
        self._closer = ExitStack()
        self._worker: Worker | None = None
        self._loaded: set[CheckSubject] = set()
        self._traits: dict[CheckSubject, EngineTraits] = {}
        self._lacks: dict[Path | None, str] = {}
        self._fuses = True
        self._is_at_rest = True
        self._abandoned = Event()
        self._early_twins: defaultdict[bool, list[Future[CheckedSide]]] = defaultdict(list)
        """By whether they hold the user's model."""
        self.imports: list[Import] = []
        self.lost_workers = 0

    @property
    def options(self) -> Mapping[str, Any]:
        """They count only where a case asks for them, or as the user's model is loaded."""
        return self._engine.options

    def twin(self, *, with_the_model: bool) -> "CheckedSide":
        """Return the same side with a worker of its own. The caller has to close it.

        An early twin that holds the model also serves for other work.
        """
        for holds_the_model in (with_the_model, True):
            with suppress(IndexError):  # several threads ask at once
                return self._early_twins[holds_the_model].pop().result()
        return self._new_twin()

    @contextmanager
    def starting_twins(self, subjects: Sequence[CheckSubject]) -> Iterator[None]:
        """Start a twin for each subject now, and load that, since both take seconds."""

        def started(twin: CheckedSide, subject: CheckSubject) -> CheckedSide:
            with suppress(RunError, DeclinedError):  # its first case will find that again
                twin.plain_pass(subject, tokens=[3, 4, 5], positions=[2], ids=[[3]])
            return twin

        twins = [self._new_twin() for _ in subjects]
        with ExitStack() as stack:
            for twin in twins:
                stack.callback(twin.close)
            pool = stack.enter_context(ThreadPoolExecutor(max(len(twins), 1)))
            stack.callback(self._early_twins.clear)
            for twin in twins:  # or a side that cannot load would have to wait for them
                stack.callback(twin._interrupt)
            for twin, subject in zip(twins, subjects, strict=True):
                self._early_twins[subject is THE_MODEL].append(pool.submit(started, twin, subject))
            yield

    def _interrupt(self) -> None:
        """End its worker, if another thread is waiting on that."""
        if (worker := self._worker) and not self._is_at_rest:
            worker.tree.abort()

    def _new_twin(self) -> "CheckedSide":
        twin = copy.copy(self)
        twin._closer = ExitStack()
        twin._worker = None
        twin._loaded = set()
        twin._fuses = True
        twin._is_at_rest = True
        return twin

    def traits(self, subject: CheckSubject) -> EngineTraits:
        """Load the subject, unless it has been before."""
        if subject not in self._traits:
            with self._client(subject):
                pass
        return self._traits[subject]

    def float_type(self, subject: CheckSubject) -> str | None:
        """Name the type that it computed in, if it has loaded the subject."""
        return self._traits[subject].float_type if subject in self._traits else None

    def decline(self, folder: Path | None, reason: str) -> None:
        """Have it decline every case on that model, which it cannot load."""
        self._lacks[folder] = reason

    def complete(
        self,
        subject: CheckSubject,
        setup: EngineSetup | None,
        requests: Sequence[CompletionRequest],
    ) -> list[Reply]:
        """With no `setup`, these follow the last requests, and may find them in the cache."""
        with self._client(subject) as client:
            if any(request.sampling.temperature for request in requests):
                client.ask("seed", type(None), seed=self._seed)
            return client.complete(subject.name, setup, requests)

    def plain_pass(
        self,
        subject: CheckSubject,
        tokens: Sequence[int],
        positions: Sequence[int],
        ids: Sequence[Any],
    ) -> list[PlainRow]:
        with self._client(subject) as client:
            return client.plain_pass(subject.name, tokens, positions, ids)

    def ask(self, subject: CheckSubject, op: str, kind: Any, **arguments: Any) -> Any:
        """Put another question to the worker that holds the subject."""
        with self._client(subject) as client:
            return client.ask(op, kind, **arguments)

    def move_from_scratch(self, name: str, destination: Path) -> None:
        """Take what the worker has just written. Nothing in it is opened or followed."""
        assert self._worker is not None
        (self._worker.scratch / name).rename(destination)

    def abandon(self) -> None:
        """Have the next question to it or a twin raise. Another thread may call this."""
        self._abandoned.set()

    def close(self) -> None:
        """End the worker. The next question starts another."""
        with self._closer:
            if self._worker and self._is_at_rest:
                keep_kernels(self._bench, self._engine, self._worker)
        self._worker = None
        self._loaded.clear()
        self._fuses = True

    @contextmanager
    def _client(self, subject: CheckSubject) -> Iterator[CompletionsClient]:
        if self._abandoned.is_set():
            raise RunError(Code.INTERRUPTED)
        if reason := self._lacks.get(subject.folder):
            raise DeclinedError(reason)
        worker = self._worker or self._start()
        client = CompletionsClient(worker, self._limits(subject))
        self._is_at_rest = False  # if it is ended now, a kernel may be half written
        try:
            if subject not in self._loaded:
                self._load(client, subject)
            fuses = subject.folder is None  # small models would spend most of their time on it
            if fuses != self._fuses:
                self._fuses = fuses
                client.ask("fuse_kernels", type(None), fuses=fuses)
            yield client
            self._is_at_rest = True
        except DeclinedError:
            self._is_at_rest = True
            raise
        except RunError as error:
            # After an exception the worker can go on. After anything else it cannot.
            if error.code is not Code.CRASHED or worker.tree.exit_code(seconds=0) is not None:
                self.lost_workers += 1
                self.close()
            raise

    def _limits(self, subject: CheckSubject) -> Limits:
        if subject.folder is None:
            return self._bench.limits
        seconds = _SMALL_GPU_REQUEST_SECONDS if self._bench.on_gpu else _SMALL_REQUEST_SECONDS
        return structs.replace(self._bench.limits, request_seconds=seconds)

    def _start(self) -> Worker:
        engine = replace(self._engine, float32=True)  # which also turns off a GPU's TF32
        mounts = [self._workshop, *weight_mounts(engine.weights)]
        starting = start_worker(self._bench, engine, mounts)
        self._worker = self._closer.enter_context(starting)
        return self._worker

    def _load(self, client: CompletionsClient, subject: CheckSubject) -> None:
        engine = self._engine
        in_another_type = replace(subject, float32=not subject.float32)
        if (
            subject.folder is None
            and in_another_type in self._loaded
            and not self._holds_both_types
        ):
            client.ask("unload", type(None), name=in_another_type.name)
            self._loaded.remove(in_another_type)
        weights = subject.folder or engine.weights
        options = {} if subject.folder else engine.options
        self._traits[subject] = client.open(
            subject.name, weights, float32=subject.float32, options=options
        )
        self._loaded.add(subject)
        if not (self.imports or engine.server):  # a server imports in another process
            folders = [str(folder) for folder in engine.packages]
            modules = sorted(engine.modules)
            self.imports = client.ask("imports", list[Import], folders=folders, modules=modules)
            if modules:
                require_own_modules(engine, self.imports)


class LaneTerms(NamedTuple):
    """What decides how a side's cases are shared out among workers."""

    workers: int = 1
    small: int = 0
    """How many of those have no room for the user's model."""
    have_kernels: bool = False
    """Whether an earlier run has left kernels for both sides."""


@dataclass(frozen=True, kw_only=True)
class CheckedSides:
    """BASE and HEAD are one object if an engine is checked against itself."""

    base: CheckedSide
    head: CheckedSide
    reference: CheckedSide | None = None
    """A third engine, which says whose plain pass is right."""
    share_an_engine: bool = True
    share_weights: bool = True
    """Not if HEAD has a conversion of the user's model, or the sides have different adapters."""
    fit_together: bool = True
    lanes: LaneTerms = field(default_factory=LaneTerms)
