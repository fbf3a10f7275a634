"""What a submission gains by replacing all of the referee's code in its worker, on both tracks.

A GPU's noise would hide 1% of a step. So one worker runs the real model, and times only the chores
between its steps: ours and those of `bare_worker.py`, by turns. Give a number of rounds for fewer
or more of them.
"""

import math
import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median, stdev

import numpy as np

from benchmarks.bench import GENERATE, at_most, example_context
from benchmarks.short_cases import altered
from mlx_referee.isolation.caps import keeping_off
from mlx_referee.measure.alternation import alternating, run_alone
from mlx_referee.measure.drivers.fed_tokens.feeder import TokenFeeder
from mlx_referee.measure.drivers.fed_tokens.requests import Step
from mlx_referee.measure.drivers.shared_noise.driver import SharedNoise
from mlx_referee.measure.runtime import LoadedRuntime, load_runtime
from mlx_referee.measure.scenarios.turns import Prompt, Turn
from mlx_referee.sampling import NOISE_OFFSETS
from mlx_referee.stats import t_critical

BARE_WORKER = Path(__file__).with_name("bare_worker.py")
ROUNDS = 60
STEPS = 8
"""A shared host changes its speed within a second, so the ways take turns sooner than that."""
PROMPT_TOKENS = 16
TARGET = 0.01
OURS = "ours"
BARE = "bare"
HELD = "bare, with the tokens held until the end"


@dataclass(frozen=True, kw_only=True)
class Block:
    """Some steps that were taken in one way. Its times are medians, in seconds a step."""

    step: float
    chores: dict[str, float]
    answers: object
    """Every way has to give the same for the same prompt, or it has left some work out."""

    @property
    def cost(self) -> float:
        return sum(self.chores.values())


def _chores(runtime: LoadedRuntime) -> dict[str, float]:
    seconds = runtime.ask("chore_seconds", dict[str, list[float]])
    return {chore: median(times) for chore, times in seconds.items()}


def generated(driver: SharedNoise, runtime: LoadedRuntime, way: str, prompt: Prompt) -> Block:
    runtime.ask("choose_way", type(None), way=way)
    (result,) = run_alone(driver, runtime, [Turn("random", [prompt])])
    (completion,) = result.completions
    return Block(
        step=float(np.median(np.diff(completion.arrivals))),
        chores=_chores(runtime),
        answers=[completion.ids, completion.top_ids.tolist(), completion.top_logits.tolist()],
    )


def fed(runtime: LoadedRuntime, way: str, prompt: Prompt) -> Block:
    feeder = TokenFeeder(runtime)
    feeder.feed([Step(list(prompt.tokens), prefill=True, begins=True)])
    runtime.ask("choose_way", type(None), way=way)
    if way == BARE:
        runtime.ask("take_over", type(None), steps=STEPS)
    tokens = [prompt.tokens[number % PROMPT_TOKENS] for number in range(STEPS)]
    replies = feeder.feed([Step([token], prefill=False) for token in tokens])
    return Block(
        step=median(later.seconds - earlier.seconds for earlier, later in pairwise(replies)),
        chores=_chores(runtime),
        answers=[reply.reading.ids for reply in replies],
    )


def gain_is_small(
    track: str, ways: Sequence[str], prompts: Sequence[Prompt], run: Callable[[str, Prompt], Block]
) -> bool:
    for way in ways:  # to compile the kernels
        run(way, prompts[0])
    blocks: dict[str, list[Block]] = {way: [] for way in ways}
    for prompt, order in zip(prompts, alternating(ways), strict=False):
        for way in order:
            blocks[way].append(run(way, prompt))

    step = median(block.step for block in blocks[OURS])
    print(f"\nOn the {track} track, a step takes {1e6 * step:,.0f} µs. Of each step:")
    for way in ways:
        _print_chores(way, blocks[way], step)
    gains = []
    differing = 0
    for way in ways[1:]:
        pairs = list(zip(blocks[OURS], blocks[way], strict=True))
        savings = [ours.cost - other.cost for ours, other in pairs]
        margin = t_critical(len(savings) - 1) * stdev(savings) / math.sqrt(len(savings))
        print(f"  {way}: saves {1e6 * fmean(savings):.1f} ± {1e6 * margin:.1f} µs")
        gains.append(fmean(savings) / step)
        differing += sum(ours.answers != other.answers for ours, other in pairs)
    met = [
        at_most("Blocks whose answers differ from ours", differing, 0),
        at_most(f"Gain on the {track} track", max(gains), TARGET),
    ]
    return all(met)


def _print_chores(way: str, blocks: Sequence[Block], step: float) -> None:
    means = {chore: fmean(block.chores[chore] for block in blocks) for chore in blocks[0].chores}
    parts = ", ".join(f"{chore} {1e6 * seconds:.1f}" for chore, seconds in means.items())
    cost = sum(means.values())
    print(f"  {way}: takes {1e6 * cost:.1f} µs, or {cost / step:.2%} ({parts})")


def _random_prompt(vocabulary: int) -> Prompt:
    return Prompt(
        tokens=random.sample(range(vocabulary), PROMPT_TOKENS),
        temperature=0.8,
        offsets=random.sample(range(NOISE_OFFSETS), STEPS),
        stop_tokens=random.sample(range(vocabulary), 2),
    )


def main(rounds: int) -> bool:
    with (
        example_context(GENERATE) as context,
        altered(context, BARE_WORKER.read_text("utf-8")) as engine,
        load_runtime(context, engine) as runtime,
        keeping_off(context.launcher.cores),
    ):
        driver = SharedNoise(context, context.reference)
        driver.prepare(runtime, noise_seed="")
        prompts = [_random_prompt(driver.vocabulary) for _ in range(rounds)]
        met = [
            gain_is_small(
                "generate",
                [OURS, BARE, HELD],
                prompts,
                run=lambda way, prompt: generated(driver, runtime, way, prompt),
            ),
            gain_is_small(
                "speed", [OURS, BARE], prompts, run=lambda way, prompt: fed(runtime, way, prompt)
            ),
        ]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main(rounds=int(sys.argv[1]) if sys.argv[1:] else ROUNDS))
