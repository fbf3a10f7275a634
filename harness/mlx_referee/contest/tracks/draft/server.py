"""A drafter's server in its sandbox, with several requests open at once on the referee's clock."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from time import monotonic
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.errors import Code, RunError
from mlx_referee.formats.challenge import Draft
from mlx_referee.measure.engine import Engine, blaming

if TYPE_CHECKING:
    from mlx_referee.isolation.client import Worker

Fault = Literal["timeout", "transport", "status", "malformed"]
_OUTCOME: Any = list[Annotated[int, msgspec.Meta(ge=0)]] | Fault
_RELAY_SECONDS = 120


@dataclass(frozen=True)
class Reply:
    """With a `fault`, the draft is empty."""

    ticket: str
    draft: Sequence[int]
    fault: Fault | None
    seconds: float


class Drafter:
    def __init__(self, worker: "Worker", rules: Draft, began: float) -> None:
        self.worker, self._rules = worker, rules
        self._ends = began + rules.total_seconds
        self._open: dict[str, float] = {}
        self._unanswered: set[str] = set()
        """The open requests, and those that timed out, whose late replies are dropped."""

    def ask(self, tokens: Sequence[int]) -> str:
        """Send a request, and return the ticket that its reply will carry."""
        rules, now = self._rules, monotonic()
        ticket = self.worker.send(
            "draft",
            now + _RELAY_SECONDS,
            body=msgspec.json.encode({"tokens": tokens}).decode(),
            seconds=rules.request_seconds,
            retries=rules.transport_retries,
            most=rules.max_draft_tokens,
        )
        self._open[ticket] = now
        self._unanswered.add(ticket)
        return ticket

    def next_reply(self) -> Reply:
        """Wait for a reply to any open request. One that runs out of time gets an empty draft."""
        while True:
            ticket, asked = next(iter(self._open.items()))
            outcome: list[int] | Fault = "timeout"
            if self.worker.has_reply(min(asked + self._rules.request_seconds, self._ends)):
                deadline = monotonic() + _RELAY_SECONDS
                ticket, outcome = self.worker.receive_any(_OUTCOME, deadline, self._unanswered)
                self._unanswered.remove(ticket)
            if (now := monotonic()) >= self._ends:
                raise self.worker.failure(Code.RUN_TIMEOUT, "It is over draft.total_seconds.")
            if ticket in self._open:
                return self._reply(ticket, outcome, now - self._open.pop(ticket))

    def _reply(self, ticket: str, outcome: list[int] | Fault, seconds: float) -> Reply:
        if seconds > self._rules.request_seconds:
            outcome = "timeout"
        elif isinstance(outcome, list) and len(outcome) > self._rules.max_draft_tokens:
            outcome = "malformed"
        if isinstance(outcome, list):
            return Reply(ticket, outcome, None, seconds)
        return Reply(ticket, (), outcome, seconds)


@contextmanager
def serve(context: RunContext, engine: Engine) -> Iterator[Drafter]:
    challenge, port = context.challenge, _free_port()
    model = challenge.model.id or PurePath(challenge.model.path or "").name
    context.progress.stage("Starting the drafter's server")
    with context.launcher.relay(challenge.limits, engine.code, port) as worker:
        place = {"code": str(engine.code), "scratch": str(worker.scratch), "port": port}
        began = monotonic()
        try:
            worker.call("prepare", type(None), _RELAY_SECONDS, model=model, **place)
        except RunError as error:  # none of the submission has run yet
            raise error.blamed_on(Code.ENVIRONMENT_BROKEN) from None
        with blaming(engine):
            _await_health(worker, challenge.draft.health_seconds)
            yield Drafter(worker, challenge.draft, began)
            worker.tree.enforce()


def _await_health(worker: "Worker", seconds: float) -> None:
    worker.send("start", deadline := monotonic() + seconds)
    if not worker.has_reply(deadline):
        raise worker.failure(Code.UNHEALTHY, f"It had {seconds:g} s.")
    code_or_none: Any = int | None
    if (code := worker.receive(code_or_none, deadline + 1)) is not None:
        raise worker.failure(Code.UNHEALTHY, f"serve.sh ended with exit code {code}.")


def _free_port() -> int:
    """Find a free port, which matters where the sandbox has no network stack of its own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
