"""What the benchmarks share: the dense example's baseline, and how a result is reported."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlx_referee.contest.commands.baseline import baseline_context
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, read_challenge
from mlx_referee.formats.golden import Golden, read_golden
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import EXAMPLES

ROOT = Path(__file__).resolve().parent.parent
DENSE = EXAMPLES / "dense"
REFEREE = str(Path(sys.executable).with_name("referee"))
PLAIN = [sys.executable, "-u", "-B", "-m", "benchmarks.plain_loop"]


@contextmanager
def dense_context() -> Iterator[tuple[RunContext, Golden]]:
    challenge = read_challenge(DENSE)
    with baseline_context(challenge, DENSE, Progress()) as context:
        machine = context.machine
        print(f"{machine.processor}, {machine.cores} cores, {machine.blas}, {machine.sandbox}")
        yield context, read_golden(DENSE / PUBLIC_GOLDEN)


@contextmanager
def converted(context: RunContext) -> Iterator[str]:
    """Give a copy of the model in the baseline's type, for mlx-lm's own benchmark.

    Another process makes it, since memory that was freed before a load changes the model's speed.
    """
    with tempfile.TemporaryDirectory() as folder:
        kind = ["--dtype", "float32"] if context.machine.device == "cpu" else []
        paths = ["--hf-path", str(context.reference), "--mlx-path", f"{folder}/model"]
        subprocess.run([sys.executable, "-m", "mlx_lm", "convert", *paths, *kind], check=True)
        yield f"{folder}/model"


def like_a_worker(context: RunContext) -> dict[str, str]:
    """The environment for a control outside the sandbox: the same threads and the same pages."""
    return {**os.environ, **context.launcher.tuning}


@contextmanager
def plain(context: RunContext, *arguments: str) -> Iterator["subprocess.Popen[bytes]"]:
    """Run a role of `plain_loop` as such a control, on the workers' cores."""
    cores = ",".join(map(str, context.launcher.cores))
    command = [*(["taskset", "--cpu-list", cores] if cores else []), *PLAIN, *arguments]
    pipe, env = subprocess.PIPE, like_a_worker(context)
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, bufsize=0, cwd=ROOT, env=env
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def at_least(name: str, value: float, target: float) -> bool:
    return _report(name, value, f"at least {target:g}", value >= target)


def at_most(name: str, value: float, target: float) -> bool:
    return _report(name, value, f"at most {target:g}", value <= target)


def _report(name: str, value: float, target: str, met: bool) -> bool:
    print(f"{name}: {value:.4g} (target: {target}) {'met' if met else 'MISSED'}", flush=True)
    return met
