"""Loads each side as it will be timed, to see what it can do and how quick BASE is."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from mlx_referee.compare.plan import long_prompt
from mlx_referee.errors import UsageError
from mlx_referee.formats.types import Side
from mlx_referee.measure.alternation import run_alone
from mlx_referee.measure.driver import Pace
from mlx_referee.measure.drivers.shared_noise.driver import SharedNoise
from mlx_referee.measure.engine import Contenders, Engine
from mlx_referee.measure.runtime import LoadedRuntime, load_runtime
from mlx_referee.measure.scenarios.prompts import Drawer, TokenizedCorpus

_PACE_PROMPT_TOKENS = 96
_PACE_OUTPUT_TOKENS = 4


@dataclass(frozen=True)
class Look:
    """What a side's first worker shows."""

    lacks: Sequence[str]
    pace: Pace | None


def look_at_both(
    driver: SharedNoise, engines: Contenders, corpus: TokenizedCorpus | None, together: bool
) -> dict[Side, Look]:
    """Load both sides. If both fail, the failure is BASE's.

    With a `corpus`, also find BASE's pace.
    """
    driver.bench.progress.stage("Loading both sides for the timing")
    with ThreadPoolExecutor(2 if together else 1) as pool:
        base = pool.submit(_look, driver, engines.baseline, corpus)
        head = pool.submit(_look, driver, engines.candidate, None)
        looks: dict[Side, Look] = {"baseline": base.result(), "candidate": head.result()}
    if {"begin", "step"} & set(looks["baseline"].lacks):
        raise UsageError(
            "BASE is the reference, so its runtime needs begin(tokens) and step(tokens), which"
            " return logits. Add them."
        )
    return looks


def _look(driver: SharedNoise, engine: Engine, corpus: TokenizedCorpus | None) -> Look:
    with load_runtime(driver.bench.quiet(), engine) as runtime:
        lacks = runtime.ask("lacks", list[str])
        return Look(lacks, pace=_pace(driver, runtime, corpus) if corpus else None)


def _pace(driver: SharedNoise, runtime: LoadedRuntime, corpus: TokenizedCorpus) -> Pace:
    """Time the second of two short requests, since the first one compiles."""
    tokens = min(_PACE_PROMPT_TOKENS, driver.bench.max_tokens // 2)
    trial = long_prompt("pace", tokens, _PACE_OUTPUT_TOKENS)
    driver.prepare(runtime, noise_seed="pace")
    results = run_alone(driver, runtime, Drawer(corpus).draw_each([trial, trial]))
    return driver.pace(results[1:])
