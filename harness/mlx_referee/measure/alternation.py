"""Runs tasks on one or two workers, of which only one is running at any time."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import cycle
from typing import Generic, TypeVar

from mlx_referee.measure.driver import WHOLE_TASK, ResultT, Stint, TaskT, TimingDriver
from mlx_referee.measure.runtime import LoadedRuntime
from mlx_referee.progress import Progress

T = TypeVar("T")


def alternating(sides: Sequence[T]) -> Iterator[Sequence[T]]:
    """Yield A B, then B A, without end, so that a steady drift favours neither."""
    return cycle((sides, sides[::-1]))


class Alternation(Generic[TaskT, ResultT]):
    """Runs each task on every worker, in alternating stints. With no `stint`, nothing is timed."""

    def __init__(
        self,
        driver: TimingDriver[TaskT, ResultT],
        runtimes: Sequence[LoadedRuntime],
        progress: Progress,
        stint: Stint | None = None,
    ) -> None:
        self._driver = driver
        self._runtimes = runtimes
        self._progress = progress
        self._stint = stint
        self._orders = alternating(runtimes)  # it goes on from one task to the next
        self.results: dict[LoadedRuntime, list[ResultT]] = {each: [] for each in runtimes}

    def run(self, task: TaskT) -> None:
        running = {
            runtime: self._driver.begin(runtime, task, self.results[runtime])
            for runtime in self._runtimes
        }
        while any(each.busy for each in running.values()):
            work = 0.0
            for runtime in next(self._orders):
                if not running[runtime].busy:
                    continue
                alone = sum(each.busy for each in running.values()) == 1
                stint = WHOLE_TASK if alone or self._stint is None else self._stint
                with runtime.clock.refusing_stalls() if self._stint else nullcontext():
                    work += running[runtime].run(stint)
            self._progress.advance(work)
        for runtime in self._runtimes:
            self.results[runtime].append(running[runtime].finish())


def run_alone(
    driver: TimingDriver[TaskT, ResultT], runtime: LoadedRuntime, tasks: Sequence[TaskT]
) -> list[ResultT]:
    """Run tasks whose times do not count towards a score, such as a warm-up."""
    alternation = Alternation(driver, [runtime], Progress())
    for task in tasks:
        alternation.run(task)
    return alternation.results[runtime]
