"""What the referee costs a side that it times, for one stream and for a batch.

A stopwatch in mlx-lm finds how long our code has each step. On a CPU the side also takes turns with
mlx_lm.benchmark, on the same request.
"""

import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from benchmarks.bench import GENERATE, at_least, at_most, converted, example_context
from benchmarks.sides import copy_of_mlx_lm
from benchmarks.stock import Batch, against_mlx_lm
from mlx_referee.compare.copies import LeftOut
from mlx_referee.compare.environments import Recipe, prepare_side
from mlx_referee.compare.kept_kernels import kept_kernels
from mlx_referee.compare.sides import Installed
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.measure.alternation import Alternation
from mlx_referee.measure.driver import Stint, new_noise_seed
from mlx_referee.measure.drivers.completions.driver import OwnLoop
from mlx_referee.measure.drivers.shared_noise.streaming import vocabulary_of
from mlx_referee.measure.engine import Contenders, Engine
from mlx_referee.measure.runtime import LoadedRuntime, load_runtime
from mlx_referee.measure.scenarios.turns import Prompt, Turn
from mlx_referee.progress import Progress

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
def shipped_engine(context: RunContext, addition: str) -> Iterator[tuple[RunContext, Engine]]:
    """Give the mlx-lm engine on a copy of that library, and a bench that times its own loop."""
    with tempfile.TemporaryDirectory() as folder:
        recipe = Recipe("baseline", Installed(), "mlx-lm")
        engine = prepare_side(recipe, Path(folder, "side"), Progress(), LeftOut())
        packages = (copy_of_mlx_lm(Path(folder, "library"), addition),)
        engine = replace(engine, weights=context.model_folder, packages=packages)
        engines = Contenders(engine, replace(engine, side="candidate"))
        kernels = kept_kernels(engines, context.machine.hardware)
        yield replace(context, role="completions", kernels=kernels), engine


def seconds_for(context: RunContext, side: LoadedRuntime, streams: int, tokens: int) -> float:
    """Time a greedy request to its last token."""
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


def against_stock(example: RunContext) -> bool:
    """Both load the same float32 file, and both choose greedily."""
    met = []
    with converted(example) as model, shipped_engine(example, "") as (context, engine):
        driver = OwnLoop(vocabulary_of(context))
        for batch in (Batch(1, 48, temperature=0), Batch(4, 24, temperature=0)):
            estimate = against_mlx_lm(
                context, driver, replace(engine, weights=Path(model)), model, batch
            )
            met.append(at_least("  Tokens a second, over mlx_lm.benchmark's", estimate.ratio, 0.98))
    return all(met)


def main() -> bool:
    with example_context(GENERATE) as example:
        with (
            shipped_engine(example, STOPWATCH) as (context, engine),
            load_runtime(context, engine) as side,
        ):
            side.freeze_between_stints()
            met = [own_cost(context, side, streams) for streams in (1, 8)]
        if not example.on_gpu:
            met.append(against_stock(example))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
