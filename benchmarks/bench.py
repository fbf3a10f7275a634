"""What the benchmarks share: an example's baseline, a plain process, and how results are shown."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from mlx_referee.contest.commands.baseline import baseline_context
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, read_challenge
from mlx_referee.formats.golden import Golden, read_golden
from mlx_referee.progress import Progress
from mlx_referee.stats import PairedEstimate
from mlx_referee.storage.bundled import EXAMPLES

ROOT = Path(__file__).resolve().parent.parent
DENSE = EXAMPLES / "dense"
GENERATE = EXAMPLES / "generate"
REFEREE = str(Path(sys.executable).with_name("referee"))
PLAIN = [sys.executable, "-u", "-B", "-m", "benchmarks.plain_loop"]


@contextmanager
def example_context(example: Path) -> Iterator[RunContext]:
    with baseline_context(read_challenge(example), example, Progress()) as context:
        machine = context.machine
        print(f"{machine.processor}, {machine.cores} cores, {machine.backend}, {machine.sandbox}")
        yield context


@contextmanager
def dense_context() -> Iterator[tuple[RunContext, Golden]]:
    with example_context(DENSE) as context:
        yield context, read_golden(DENSE / PUBLIC_GOLDEN)


@contextmanager
def converted(context: RunContext) -> Iterator[str]:
    """Give a copy of the model in the baseline's type, for mlx-lm's own benchmark.

    Another process makes it, since memory that was freed before a load changes the model's speed.
    """
    with tempfile.TemporaryDirectory() as folder:
        model = f"{folder}/model"
        command = [sys.executable, "-m", "mlx_lm", "convert"]
        command += ["--hf-path", str(context.model_folder), "--mlx-path", model]
        if not context.on_gpu:
            command += ["--dtype", "float32"]
        subprocess.run(command, check=True)
        yield model


def like_a_worker(context: RunContext) -> dict[str, str]:
    """Return an environment that gives a process a worker's threads and pages."""
    return {**os.environ, **context.launcher.tuning}


@contextmanager
def plain(context: RunContext, *arguments: str) -> Iterator["subprocess.Popen[bytes]"]:
    """Run a role of `plain_loop` outside the sandbox, tuned like a worker and on its cores."""
    command = [*PLAIN, *arguments]
    if context.launcher.cores:
        cores = ",".join(str(core) for core in context.launcher.cores)
        command = ["taskset", "--cpu-list", cores, *command]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        cwd=ROOT,
        env=like_a_worker(context),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def seconds_of(action: Callable[[], object]) -> float:
    began = monotonic()
    action()
    return monotonic() - began


class TimedStage(NamedTuple):
    title: str
    seconds: float


class Stopwatch(Progress):
    """Times each stage that the referee announces."""

    def __init__(self) -> None:
        self.stages: list[TimedStage] = []
        self._title = "Starting"
        self._began = monotonic()

    def stage(self, title: str, total: float | None = None) -> None:
        now = monotonic()
        self.stages.append(TimedStage(self._title, now - self._began))
        self._title = title
        self._began = now

    def stop(self) -> None:
        self.stage("Stopped")

    def seconds_in(self, title_start: str = "") -> float:
        """Add up the finished stages whose titles start like this."""
        return sum(each.seconds for each in self.stages if each.title.startswith(title_start))


def with_interval(estimate: PairedEstimate) -> str:
    low, high = estimate.ci95
    return f"{estimate.ratio:.3f} ({low:.3f} to {high:.3f})"


def at_least(name: str, value: float, target: float) -> bool:
    return _report(name, value, f"at least {target:g}", met=value >= target)


def at_most(name: str, value: float, target: float) -> bool:
    return _report(name, value, f"at most {target:g}", met=value <= target)


def _report(name: str, value: float, target: str, *, met: bool) -> bool:
    print(f"{name}: {value:.4g} (target: {target}) {'met' if met else 'MISSED'}", flush=True)
    return met
