"""Keeps the baseline loaded from one recording to the next, since a large model loads slowly."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, cast

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.formats.settings import Limits
from mlx_referee.isolation.client import Worker
from mlx_referee.isolation.launcher import Launcher


class _Done(NamedTuple):
    arguments: dict[str, Any]
    result: Any
    seconds: float


class _LoadsOnce:
    """A worker that passes over a request to start or load that it has already carried out."""

    def __init__(self, worker: Worker, kept: "Kept") -> None:
        self._worker = worker
        self._kept = kept
        self._done: dict[str, _Done] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._worker, name)

    def call(self, op: str, kind: Any, seconds: float, **arguments: Any) -> Any:
        done = self._done.get(op)
        if done is not None and done.arguments == arguments:
            self._kept.saved_seconds += done.seconds
            return done.result
        began = monotonic()
        result = self._worker.call(op, kind, seconds, **arguments)
        if op in ("start", "load"):
            self._done[op] = _Done(arguments, result, seconds=monotonic() - began)
        return result


@dataclass
class Kept:
    """At most one worker. The float32 reference has other limits, and so a worker of its own."""

    stack: ExitStack = field(default_factory=ExitStack)
    purpose: object = None
    worker: _LoadsOnce | None = None
    saved_seconds: float = 0.0


@dataclass(frozen=True)
class _KeepingLauncher(Launcher):
    kept: Kept = field(default_factory=Kept)

    def submission(
        self, limits: Limits, code: Path, read_only: Sequence[Path], *more: Any, **options: Any
    ) -> AbstractContextManager[Worker]:
        kept = self.kept
        purpose = (limits, code, read_only, more, options)
        if purpose != kept.purpose:
            kept.stack.close()
            started = super().submission(limits, code, read_only, *more, **options)
            kept.worker = _LoadsOnce(kept.stack.enter_context(started), kept)
            kept.purpose = purpose
        return nullcontext(cast(Worker, kept.worker))


@contextmanager
def keeping_loaded(context: RunContext) -> Iterator[tuple[RunContext, Kept]]:
    """Yield a context that reuses its last worker. It is for the trusted baseline alone."""
    settings = {part.name: getattr(context.launcher, part.name) for part in fields(Launcher)}
    launcher = _KeepingLauncher(**settings)
    with launcher.kept.stack:
        yield replace(context, launcher=launcher), launcher.kept
