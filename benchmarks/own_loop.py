"""What the referee costs a side that it times, for one stream and for a batch.

A stopwatch in mlx-lm finds how long our code has each step. On a CPU the side also takes turns with
mlx_lm.benchmark, on the same request.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from time import sleep

from benchmarks.bench import (
    GENERATE,
    at_least,
    at_most,
    example_context,
    like_a_worker,
    with_interval,
)
from benchmarks.sides import STOCK, copy_of_mlx_lm
from mlx_referee.compare.copies import LeftOut
from mlx_referee.compare.environments import Recipe, prepare_side
from mlx_referee.compare.kept_kernels import kept_kernels
from mlx_referee.compare.sides import Installed
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.measure.alternation import Alternation
from mlx_referee.measure.driver import Stint, new_noise_seed
from mlx_referee.measure.drivers.completions.driver import OwnLoop
from mlx_referee.measure.drivers.shared_noise.streaming import vocabulary_of
from mlx_referee.measure.engine import Contenders
from mlx_referee.measure.runtime import LoadedRuntime, load_runtime
from mlx_referee.measure.scenarios.turns import Prompt, Turn
from mlx_referee.progress import Progress
from mlx_referee.stats import paired_estimate

PAIRS = 24
PROMPT_TOKENS = 16
STOPWATCH = """
def _report(laps):
    print(f"ours {sum(laps) / len(laps):.9f}", flush=True)

def stream_generate(*args, _sound=stream_generate, **options):
    laps = []
    for response in _sound(*args, **options):
        began = time.perf_counter()
        yield response
        laps.append(time.perf_counter() - began)
    _report(laps)

class BatchGenerator(BatchGenerator):
    def next(self):
        if "_left" in self.__dict__:
            self.__dict__.setdefault("_laps", []).append(time.perf_counter() - self._left)
        result = super().next()
        self._left = time.perf_counter()
        return result

    def close(self):
        if laps := self.__dict__.pop("_laps", None):
            _report(laps)
        super().close()
"""


@contextmanager
def timed_side(context: RunContext) -> Iterator[LoadedRuntime]:
    with tempfile.TemporaryDirectory() as folder:
        recipe = Recipe("baseline", Installed(), "mlx-lm")
        engine = prepare_side(recipe, Path(folder, "side"), Progress(), LeftOut())
        packages = (copy_of_mlx_lm(Path(folder, "library"), STOPWATCH),)
        engine = replace(engine, weights=context.model_folder, packages=packages)
        machine = context.machine
        engines = Contenders(engine, replace(engine, side="candidate"))
        kernels = kept_kernels(engines, machine.device_name or machine.processor)
        with load_runtime(replace(context, role="completions", kernels=kernels), engine) as runtime:
            runtime.freeze_between_stints()
            yield runtime


def seconds_for(context: RunContext, side: LoadedRuntime, streams: int, tokens: int) -> float:
    """Time a greedy request to its last token, as mlx_lm.benchmark does."""
    prompts = [
        Prompt(range(100 * number, 100 * number + PROMPT_TOKENS), 0.0, [0] * tokens)
        for number in range(1, streams + 1)
    ]
    driver = OwnLoop(vocabulary_of(context))
    driver.prepare(side, new_noise_seed())
    alternation = Alternation(driver, [side], Progress(), Stint(context.stint_seconds))
    alternation.run(Turn("chat", prompts))
    (result,) = alternation.results[side]
    return max(float(each.arrivals[-1]) for each in result.completions)


def own_cost(context: RunContext, side: LoadedRuntime, streams: int) -> bool:
    tokens = 128 if context.on_gpu else 16
    seconds_for(context, side, streams, tokens)
    steps = [seconds_for(context, side, streams, tokens) / tokens for _ in range(5)]
    side.worker.tree.exit_code(seconds=0)
    printed = re.findall(rb"ours ([\d.]+)", side.worker.tree.output)
    ours = fmean(float(each) for each in printed[-len(steps) :])
    print(f"{streams} at once: {1e6 * ours:.0f} us of a step of {1e6 * fmean(steps):.0f} us")
    return at_most("  Our share of a step", ours / fmean(steps), 0.02)


def against_stock(context: RunContext, side: LoadedRuntime, streams: int) -> bool:
    """mlx_lm.benchmark is held still in its pause. Each of the two starts after a second's rest."""
    tokens = 16
    command = [sys.executable, "-u", "-c", STOCK, "--model", str(context.model_folder)]
    command += ["--delay", "1"]
    command += ["-p", str(PROMPT_TOKENS), "-g", str(tokens), "-b", str(streams), "-n", str(PAIRS)]
    ratios = []
    with subprocess.Popen(
        command, env=like_a_worker(context), stdout=subprocess.PIPE, text=True
    ) as stock:
        assert stock.stdout is not None
        for line in stock.stdout:
            if found := re.search(r"total_time=([\d.]+)", line):
                sleep(0.5)  # for the step that it has begun ahead
                os.kill(stock.pid, signal.SIGSTOP)
                try:
                    sleep(0.5)
                    ratios.append(float(found[1]) / seconds_for(context, side, streams, tokens))
                    sleep(1)
                finally:
                    os.kill(stock.pid, signal.SIGCONT)
    estimate = paired_estimate(ratios)
    print(f"{streams} at once: {with_interval(estimate)}")
    return at_least("  Tokens a second, over mlx_lm.benchmark's", estimate.ratio, 0.98)


def main() -> bool:
    with example_context(GENERATE) as context, timed_side(context) as side:
        met = [own_cost(context, side, streams) for streams in (1, 8)]
        if not context.on_gpu:
            met += [against_stock(context, side, streams) for streams in (1, 3)]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
