"""A drafter's server in its sandbox, with several requests open at once on the referee's clock."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from time import monotonic
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.errors import Code, RunError
from mlx_referee.formats.challenge import Challenge, Draft
from mlx_referee.measure.engine import Engine, blaming

if TYPE_CHECKING:
    from mlx_referee.isolation.client import Worker

RequestFault = Literal["timeout", "transport", "status", "malformed"]
_DRAFT_OR_FAULT: Any = list[Annotated[int, msgspec.Meta(ge=0)]] | RequestFault
_EXIT_CODE_OR_NONE: Any = int | None
_RELAY_SECONDS = 120


@dataclass(frozen=True, kw_only=True)
class DraftReply:
    """With a `fault`, the draft is empty."""

    ticket: str
    seconds: float
    draft: Sequence[int] = ()
    fault: RequestFault | None = None


class Drafter:
    """A running server. The worker is the relay that passes the requests on to it."""

    def __init__(self, worker: "Worker", rules: Draft, began: float) -> None:
        self._worker = worker
        self._rules = rules
        self._run_deadline = began + rules.total_seconds
        self._sent_at: dict[str, float] = {}
        """When each open request was sent, by its ticket, with the oldest first."""
        self._unanswered: set[str] = set()
        """The open requests, and those that timed out, whose late replies are dropped."""

    def ask(self, tokens: Sequence[int]) -> str:
        """Send a request, and return the ticket that its reply will carry."""
        now = monotonic()
        ticket = self._worker.send(
            "draft",
            now + _RELAY_SECONDS,
            body=msgspec.json.encode({"tokens": tokens}).decode(),
            seconds=self._rules.request_seconds,
            retries=self._rules.transport_retries,
            most=self._rules.max_draft_tokens,
        )
        self._sent_at[ticket] = now
        self._unanswered.add(ticket)
        return ticket

    def next_reply(self) -> DraftReply:
        """Wait for a reply to any open request. One that runs out of time gets an empty draft."""
        while True:
            oldest = next(iter(self._sent_at))
            oldest_deadline = self._sent_at[oldest] + self._rules.request_seconds
            outcome: list[int] | RequestFault
            if self._worker.has_reply(min(oldest_deadline, self._run_deadline)):
                ticket, outcome = self._worker.receive_any(
                    _DRAFT_OR_FAULT, monotonic() + _RELAY_SECONDS, self._unanswered
                )
                self._unanswered.remove(ticket)
            else:
                ticket = oldest
                outcome = "timeout"
            now = monotonic()
            if now >= self._run_deadline:
                raise self.failure(Code.RUN_TIMEOUT, "It is over draft.total_seconds.")
            if ticket in self._sent_at:
                sent_at = self._sent_at.pop(ticket)
                return self._checked_reply(ticket, outcome, seconds=now - sent_at)

    def cpu_seconds(self) -> float:
        """Enforce the caps, and return the processor time that the server has used so far."""
        self._worker.tree.enforce()  # it also finds any new process, whose time counts too
        return self._worker.tree.cpu_seconds()

    def peak_memory_bytes(self) -> int:
        return self._worker.tree.usage().peak_memory_bytes

    def failure(self, code: Code, message: str) -> RunError:
        """Make the error for a fault of this server."""
        return self._worker.failure(code, message)

    def _checked_reply(
        self, ticket: str, outcome: list[int] | RequestFault, seconds: float
    ) -> DraftReply:
        """Apply the limits again, since the relay shares its sandbox with the server."""
        if seconds > self._rules.request_seconds:
            return DraftReply(ticket=ticket, seconds=seconds, fault="timeout")
        if not isinstance(outcome, list):
            return DraftReply(ticket=ticket, seconds=seconds, fault=outcome)
        if len(outcome) > self._rules.max_draft_tokens:
            return DraftReply(ticket=ticket, seconds=seconds, fault="malformed")
        return DraftReply(ticket=ticket, seconds=seconds, draft=outcome)


@contextmanager
def serve(context: RunContext, engine: Engine) -> Iterator[Drafter]:
    from mlx_referee.isolation.launcher import free_port  # scoring has no need of the sandboxes

    challenge = context.challenge
    port = free_port()
    context.progress.stage("Starting the drafter's server")
    with context.launcher.relay(challenge.limits, engine.code, port) as worker:
        began = monotonic()
        try:
            worker.call(
                "prepare",
                type(None),
                _RELAY_SECONDS,
                model=_target_name(challenge),
                code=str(engine.code),
                scratch=str(worker.scratch),
                port=port,
            )
        except RunError as error:  # none of the submission has run yet
            raise error.blamed_on(Code.ENVIRONMENT_BROKEN) from None
        with blaming(engine):
            _await_health(worker, challenge.draft.health_seconds)
            yield Drafter(worker, challenge.draft, began)
            worker.tree.enforce()


def _target_name(challenge: Challenge) -> str:
    if challenge.model.id:
        return challenge.model.id
    return PurePath(challenge.model.path or "").name


def _await_health(worker: "Worker", seconds: float) -> None:
    deadline = monotonic() + seconds
    worker.send("start", deadline)
    if not worker.has_reply(deadline):
        raise worker.failure(Code.UNHEALTHY, f"It had {seconds:g} s.")
    exit_code = worker.receive(_EXIT_CODE_OR_NONE, deadline + 1)
    if exit_code is not None:
        raise worker.failure(Code.UNHEALTHY, f"serve.sh ended with exit code {exit_code}.")
