"""Loads each side once, to see what it imports, what it can do, and how its sampler draws."""

import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from mlx_referee.compare.replay_checks import check_sampler
from mlx_referee.compare.plan import long_prompt
from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.comparison import SAMPLER, Check, Imported
from mlx_referee.formats.types import Side
from mlx_referee.measure.alternation import run_alone
from mlx_referee.measure.driver import Pace
from mlx_referee.measure.drivers.shared_noise.driver import SharedNoise
from mlx_referee.measure.drivers.shared_noise.prompts import Drawer, TokenizedCorpus
from mlx_referee.measure.engine import Contenders, Engine
from mlx_referee.measure.runtime import LoadedRuntime, load_runtime

_PACE_PROMPT_TOKENS = 96
_PACE_OUTPUT_TOKENS = 4
_MOST_IMPORTS = 32


@dataclass(frozen=True)
class Look:
    """What a side's first worker shows."""

    imports: Sequence[Imported]
    lacks: Sequence[str]
    sampler: Check | None
    pace: Pace | None


def look_at_both(
    driver: SharedNoise, engines: Contenders, corpus: TokenizedCorpus | None, together: bool
) -> dict[Side, Look]:
    """Load both sides. If both fail, the failure is BASE's.

    With a `corpus`, also find BASE's pace.
    """
    driver.bench.progress.stage("Loading both sides, and trying their samplers")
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


def sampler_check(looks: Mapping[Side, Look]) -> Check:
    base = looks["baseline"].sampler
    if base and base.outcome == "failed":
        raise RunError(Code.BASELINE_FAILED, base.reason)
    reason = "HEAD's engine has no sample()."
    return looks["candidate"].sampler or Check(name=SAMPLER, outcome="skipped", reason=reason)


def _look(driver: SharedNoise, engine: Engine, corpus: TokenizedCorpus | None) -> Look:
    with load_runtime(driver.bench.quiet(), engine) as runtime:
        lacks = runtime.ask("lacks", list[str])
        imports = [
            Imported(
                side=engine.side,
                module=_label(each.module),
                version=_label(each.version),
                own=each.own,
            )
            for each in runtime.imports[:_MOST_IMPORTS]
        ]
        return Look(
            imports=imports,
            lacks=lacks,
            sampler=None if "sample" in lacks else check_sampler(runtime),
            pace=_pace(driver, runtime, corpus) if corpus else None,
        )


def _pace(driver: SharedNoise, runtime: LoadedRuntime, corpus: TokenizedCorpus) -> Pace:
    """Time the second of two short requests, since the first one compiles."""
    tokens = min(_PACE_PROMPT_TOKENS, driver.bench.max_tokens // 2)
    trial = long_prompt("pace", tokens, _PACE_OUTPUT_TOKENS)
    driver.prepare(runtime, noise_seed="pace")
    results = run_alone(driver, runtime, Drawer(corpus).draw_each([trial, trial]))
    return driver.pace(results[1:])


def _label(text: str) -> str:
    return re.sub(r"[^ -~]", "?", text)[:100]
