"""What the session loop needs of a driver, and what it gives one."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from mlx_referee.formats.timings import WorkerRun
from mlx_referee.measure.accuracy import RequestErrors
from mlx_referee.measure.fidelity import Budget, Judgement
from mlx_referee.measure.runtime import LoadedRuntime


class Task(Protocol):
    """What a worker does between one restart of its clock and the next."""

    @property
    def label(self) -> str:
        """How a failure's message names it."""

    @property
    def prompt_length(self) -> int: ...

    @property
    def work(self) -> float:
        """Its rough cost in decode steps, for the progress bar alone."""


class TaskResult(Protocol):
    """What came of one task on one worker."""

    @property
    def task(self) -> Task:
        """The task, in a form that gives another worker the same work."""

    @property
    def seconds(self) -> float: ...

    @property
    def peak_bytes(self) -> int: ...

    @property
    def output_tokens(self) -> Sequence[int]:
        """Those of its first request."""

    @property
    def first_token_seconds(self) -> float: ...


TaskT = TypeVar("TaskT", bound=Task)
TaskT_contra = TypeVar("TaskT_contra", bound=Task, contravariant=True)
ResultT = TypeVar("ResultT", bound=TaskResult)
ResultT_co = TypeVar("ResultT_co", bound=TaskResult, covariant=True)
ResultT_contra = TypeVar("ResultT_contra", bound=TaskResult, contravariant=True)


@dataclass(frozen=True, kw_only=True)
class SessionPlan(Generic[TaskT]):
    """What each side's worker does in one session. Only `tasks` may hold hidden data."""

    tasks: Sequence[TaskT]
    warm_up: Sequence[TaskT] = ()
    opening: Sequence[TaskT] = ()
    """For each worker as soon as it has loaded, beside the others. The first one's time is kept."""
    rehearsal: Sequence[TaskT] = ()
    """For a GPU's first worker, to compile what the warm-up misses."""
    noise_seed: str = ""

    @property
    def work(self) -> float:
        return sum(task.work for task in (*self.warm_up, *self.tasks))


@dataclass(frozen=True)
class Pace:
    """A side's seconds for one token in each phase."""

    prefill: float
    decode: float


@dataclass(frozen=True)
class Stint:
    """How long a side may work before it is frozen. The candidate has no say in either field."""

    seconds: float
    baseline_pace: Pace | None = None


WHOLE_TASK = Stint(math.inf)


@dataclass(frozen=True)
class SideResults(Generic[ResultT]):
    """All that one worker did in a session."""

    warm_up: Sequence[ResultT]
    timed: Sequence[ResultT]
    load_seconds: float | None
    """A server at a URL has loaded long ago."""
    out_of_turn_seconds: float
    card_bytes: int


class RunningTask(Protocol[ResultT_co]):
    """One task on one worker, from its start to its result."""

    @property
    def busy(self) -> bool: ...

    def run(self, stint: Stint) -> float:
        """Let the worker go on for one stint. Return the work to count as done."""

    def finish(self) -> ResultT_co:
        """Stop the clock. It is called once the other side has finished too."""


class ErrorCollector(Protocol[ResultT_contra]):
    """Gathers one side's results beside the baseline's, and finds how far off both are."""

    def add(
        self, noise_seed: str, baseline: Sequence[ResultT_contra], given: Sequence[ResultT_contra]
    ) -> None:
        """Take one worker's results from each side, for the same tasks."""

    def errors(self) -> list[RequestErrors]:
        """Return the errors of all that was added. This may run the reference."""


class TimingDriver(Protocol[TaskT_contra, ResultT]):
    """All that it takes to time sessions."""

    def prepare(self, runtime: LoadedRuntime, noise_seed: str) -> None:
        """Get a worker ready for a session's tasks."""

    def begin(
        self, runtime: LoadedRuntime, task: TaskT_contra, earlier: Sequence[ResultT]
    ) -> RunningTask[ResultT]:
        """Start a task, after this side's `earlier` ones. The worker does not run yet."""

    def pace(self, results: Sequence[ResultT]) -> Pace:
        """Say how fast a side was in these, such as its warm-up."""

    def with_parts(
        self, run: WorkerRun, side: SideResults[ResultT], baseline: SideResults[ResultT]
    ) -> WorkerRun:
        """Add the timed parts to a side's record."""


class Driver(TimingDriver[TaskT, ResultT], Protocol[TaskT, ResultT]):
    """One that also holds every reply to the accuracy budget."""

    def greedy_task(
        self, name: str, prompt: Sequence[int], max_tokens: int, stop_tokens: Sequence[int]
    ) -> TaskT:
        """Return a task in which a side goes on from a prompt with its own best tokens."""

    def check_form(self, result: ResultT, trusted: ResultT) -> None:
        """Raise RunError unless it is safe to use a result's tokens. `trusted` is of any task."""

    def collector(self) -> ErrorCollector[ResultT]: ...

    def judge(self, rule: Budget, requests: Sequence[RequestErrors], hidden: bool) -> Judgement:
        """Judge a side. Raises RunError if the baseline is no yardstick.

        With `hidden`, a failure says nothing about the requests.
        """


def new_noise_seed() -> str:
    return secrets.token_hex(16)
