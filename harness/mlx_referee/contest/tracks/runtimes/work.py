"""All that differs between the timed tracks in a run: the driver, and its tasks."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from mlx_referee.formats.challenge import Plan
from mlx_referee.formats.questions import CalibratedQuestion
from mlx_referee.formats.records import BenchmarkRecord
from mlx_referee.formats.score import Row
from mlx_referee.formats.types import Mode, Outcome
from mlx_referee.measure.accuracy import RequestErrors
from mlx_referee.measure.driver import Driver, SessionPlan, Task


@dataclass(frozen=True, kw_only=True)
class GateTasks:
    """What a public gate asks, in this order. The baseline has to get through all but `lengths`."""

    title: str
    cases: Sequence[Task]
    questions: Sequence[Task] = ()
    lengths: Sequence[Task] = ()
    """Requests at lengths that were drawn for this run."""
    noise_seed: str = ""

    @property
    def plan(self) -> SessionPlan[Any]:
        tasks = [*self.cases, *self.questions, *self.lengths]
        return SessionPlan(tasks=tasks, noise_seed=self.noise_seed)


@dataclass(frozen=True)
class VariantTasks:
    """What `referee mutants` asks of each variant."""

    gate: GateTasks
    longest_reply: int
    """In tokens. A fault that comes late has to come before its end."""


class TrackWork(Protocol):
    """It is made for one run, from the public data and any hidden data."""

    @property
    def public_driver(self) -> Driver[Any, Any]:
        """The driver for the public gate and the questions."""

    @property
    def session_driver(self) -> Driver[Any, Any]: ...

    @property
    def times_the_gates_cases(self) -> bool:
        """Whether the sessions will ask again what the public gate has asked."""

    def reference_at_hand(self) -> AbstractContextManager[None]:
        """Keep the reference loaded within this, if the drivers need it and that is worth it."""

    def gate_tasks(self, mode: Mode, questions: Sequence[CalibratedQuestion]) -> GateTasks: ...

    def variant_tasks(self) -> VariantTasks: ...

    def judged_parts(self, errors: Sequence[RequestErrors]) -> list[Sequence[RequestErrors]]:
        """Return the groups of requests that each have to meet the budget by themselves too."""

    def session_plans(
        self, mode: Mode, plan: Plan, indexes: Sequence[int]
    ) -> Mapping[int, SessionPlan[Any]]:
        """Draw the work of these sessions, out of all that `plan` has."""

    def correctness_rows(self, gate: BenchmarkRecord, outcome: Outcome) -> list[Row]:
        """Say what the public gate found of the candidate's tokens."""
