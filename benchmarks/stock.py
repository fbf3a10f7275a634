"""Times a worker against mlx_lm.benchmark, by turns and on requests of the same size."""

import random
import select
import signal
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import geometric_mean
from time import monotonic
from typing import NamedTuple

from benchmarks.bench import plain, with_interval
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.measure.alternation import alternating, run_alone
from mlx_referee.measure.driver import RunningTask, Stint, new_noise_seed
from mlx_referee.measure.drivers.completions.driver import OwnLoop
from mlx_referee.measure.drivers.shared_noise.driver import SharedNoise
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.pairing import Pairing, open_pairing
from mlx_referee.measure.runtime import LoadedRuntime
from mlx_referee.measure.scenarios.turns import Prompt, Turn, TurnResult
from mlx_referee.measure.thread_cores import ThreadHolder
from mlx_referee.stats import PairedEstimate, paired_estimate

PAIRS = 6
TRIALS = 2
PROMPT_TOKENS = 64


class Batch(NamedTuple):
    streams: int
    output_tokens: int
    temperature: float = 0.8

    def random_turn(self, vocabulary: int) -> Turn:
        prompts = [
            Prompt(
                tokens=random.sample(range(vocabulary), PROMPT_TOKENS),
                temperature=self.temperature,
                offsets=random.sample(range(vocabulary), self.output_tokens),
            )
            for _ in range(self.streams)
        ]
        return Turn("random", prompts)


class StockBenchmark:
    """A process of mlx_lm.benchmark, which is stopped between stints and timed from outside."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout is not None
        self._process = process
        self._output = process.stdout
        self.busy = False
        self.seconds = 0.0

    def await_warm_up(self) -> None:
        for line in self._output:
            if line.startswith(b"Timing"):
                self._process.send_signal(signal.SIGSTOP)
                return
        raise SystemExit("mlx_lm.benchmark ended early.")

    def begin_trial(self) -> None:
        self.busy = True
        self.seconds = 0.0

    def run(self, stint: Stint) -> None:
        began = monotonic()
        self._process.send_signal(signal.SIGCONT)
        readable, _, _ = select.select([self._output], [], [], stint.seconds)
        if readable:
            self.busy = not self._output.readline().startswith(b"Trial")
        self._process.send_signal(signal.SIGSTOP)
        self.seconds += monotonic() - began


def against_mlx_lm(
    context: RunContext, driver: SharedNoise | OwnLoop, engine: Engine, model: str, batch: Batch
) -> PairedEstimate:
    """Estimate a worker's tokens a second over those of mlx_lm.benchmark.

    Each pair of processes is fresh, since one process can be a little faster for life.
    """
    with open_pairing(context) as pairing:
        ratios = [_one_pair(context, pairing, driver, engine, model, batch) for _ in range(PAIRS)]
    estimate = paired_estimate(ratios)
    print(f"{batch.streams} at once: {with_interval(estimate)}")
    return estimate


def _one_pair(
    context: RunContext,
    pairing: Pairing,
    driver: SharedNoise | OwnLoop,
    engine: Engine,
    model: str,
    batch: Batch,
) -> float:
    flags = ["--model", model, "--num-trials", str(TRIALS), "--batch-size", str(batch.streams)]
    flags += ["--prompt-tokens", str(PROMPT_TOKENS)]
    flags += ["--generation-tokens", str(batch.output_tokens)]

    def warm_up(runtime: LoadedRuntime) -> None:
        driver.prepare(runtime, new_noise_seed())
        run_alone(driver, runtime, [batch.random_turn(driver.vocabulary)])

    ratios = []
    threads = ThreadHolder(context.launcher.cores, is_wanted=isinstance(driver, OwnLoop))
    with ThreadPoolExecutor(1) as pool, plain(context, "mlx_lm", *flags) as process:
        stock = StockBenchmark(process)
        stock_ready = pool.submit(stock.await_warm_up)

        def prime(runtime: LoadedRuntime) -> None:
            with threads.watching(runtime):
                warm_up(runtime)
            stock_ready.result()

        with pairing.loaded([engine], prime) as (runtime,), threads.holding([runtime]):
            stock_ready.result()
            warm_up(runtime)
            for _ in range(TRIALS):
                stock.begin_trial()
                turn = driver.begin(runtime, batch.random_turn(driver.vocabulary), earlier=[])
                _take_turns([turn, stock], Stint(context.stint_seconds))
                ratios.append(stock.seconds / turn.finish().seconds)
    return geometric_mean(ratios)


def _take_turns(sides: Sequence[RunningTask[TurnResult] | StockBenchmark], stint: Stint) -> None:
    orders = alternating(sides)
    while any(side.busy for side in sides):
        for side in next(orders):
            if side.busy:
                side.run(stint)
