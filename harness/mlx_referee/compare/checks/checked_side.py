"""One side as the checks see it: it loads models when they are asked for, and outlives a crash."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from mlx_referee.completions import (
    CompletionRequest,
    DeclinedError,
    EngineSetup,
    EngineTraits,
    PlainRow,
)
from mlx_referee.errors import Code, RunError
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.drivers.completions.client import CompletionsClient, Reply
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.origin import Import, require_own_modules
from mlx_referee.measure.reference import with_room_for_float32
from mlx_referee.measure.runtime import start_worker
from mlx_referee.storage.weights import weight_mounts

_SMALL_REQUEST_SECONDS = 300
"""No request of a small model takes longer, even on a GPU that compiles its kernels."""


@dataclass(frozen=True)
class CheckSubject:
    """A model that cases run on, and the type that it is loaded in."""

    title: str
    """As the report calls it, such as "its miniature"."""
    folder: Path | None
    """None for the user's own model, which each engine has as its weights."""
    float32: bool = True

    @property
    def name(self) -> str:
        return f"{self.folder}, {self.float32}"

    def in_its_own_type(self) -> "CheckSubject":
        return replace(self, float32=False)

    def in_float32(self) -> "CheckSubject":
        return replace(self, float32=True)


@dataclass
class _OpenWorker:
    client: CompletionsClient
    closer: ExitStack
    traits: dict[CheckSubject, EngineTraits] = field(default_factory=dict)


class CheckedSide:
    """The user's model gets a worker to itself, and the small models in `workshop` share one."""

    def __init__(self, bench: Bench, engine: Engine, workshop: Path, seed: int) -> None:
        self._bench = replace(bench.quiet(), limits=with_room_for_float32(bench.limits))
        self._engine = engine
        self._workshop = workshop
        self._seed = seed
        self._workers: dict[CheckSubject | None, _OpenWorker] = {}
        self._traits: dict[CheckSubject, EngineTraits] = {}
        self._lacks: dict[Path | None, str] = {}
        self.imports: list[Import] = []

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

    def unload_the_model(self) -> None:
        """Give back the memory of the user's own model."""
        for key in [key for key in self._workers if key is not None]:
            self._workers.pop(key).closer.close()

    def close(self) -> None:
        while self._workers:
            _, worker = self._workers.popitem()
            worker.closer.close()

    @contextmanager
    def _client(self, subject: CheckSubject) -> Iterator[CompletionsClient]:
        if reason := self._lacks.get(subject.folder):
            raise DeclinedError(reason)
        key = None if subject.folder else subject
        worker = self._workers.get(key) or self._start(key)
        try:
            if subject not in worker.traits:
                self._load(worker, subject)
            yield worker.client
        except RunError as error:
            # After an exception the worker is as good as new. After anything else it is not.
            has_ended = worker.client.worker.tree.exit_code(seconds=0) is not None
            if has_ended or error.code is not Code.CRASHED:
                self._workers.pop(key).closer.close()
            raise

    def _start(self, key: CheckSubject | None) -> _OpenWorker:
        bench = self._bench
        mounts = [self._workshop, *bench.model_mounts]
        if key is None:
            limits = structs.replace(bench.limits, request_seconds=_SMALL_REQUEST_SECONDS)
            bench = replace(bench, limits=limits)
        else:
            self.unload_the_model()
            mounts = weight_mounts(self._engine.weights)
        closer = ExitStack()
        engine = replace(self._engine, float32=True)  # which also turns off a GPU's TF32
        worker = closer.enter_context(start_worker(bench, engine, mounts, role="completions"))
        self._workers[key] = _OpenWorker(CompletionsClient(worker, bench.limits), closer)
        return self._workers[key]

    def _load(self, worker: _OpenWorker, subject: CheckSubject) -> None:
        engine = self._engine
        weights = subject.folder or engine.weights
        traits = worker.client.open(subject.name, weights, float32=subject.float32)
        is_first = not worker.traits
        worker.traits[subject] = traits
        self._traits[subject] = traits
        if is_first:
            folders = [str(folder) for folder in engine.packages]
            modules = sorted(engine.modules)
            self.imports = worker.client.ask(
                "imports", list[Import], folders=folders, modules=modules
            )
            if modules:
                require_own_modules(engine, self.imports)


@dataclass(frozen=True, kw_only=True)
class CheckedSides:
    """BASE and HEAD are one object if an engine is checked against itself."""

    base: CheckedSide
    head: CheckedSide
    reference: CheckedSide | None = None
    """A third engine, which says whose plain pass is right."""
    share_an_engine: bool = True
    fit_together: bool = True
