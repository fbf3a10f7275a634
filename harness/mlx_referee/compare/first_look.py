"""Loads each side once, to see what it imports, what it can do, and how its sampler draws."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from mlx_referee.compare.checks import check_sampler
from mlx_referee.compare.plan import Pace, long_prompt
from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.comparison import SAMPLER, Check, Imported
from mlx_referee.formats.types import Side
from mlx_referee.measure.engine import Bench, Engine
from mlx_referee.measure.generation import Generator, converse, give_noise
from mlx_referee.measure.prompts import Drawer, Material, vocabulary_of
from mlx_referee.measure.runtime import LoadedRuntime, load_runtime
from mlx_referee.progress import Progress

_PACE_PROMPT = 96


@dataclass(frozen=True)
class Look:
    """What a side's first worker shows."""

    imports: Sequence[Imported]
    lacks: Sequence[str]
    sampler: Check | None
    pace: Pace | None


def look_at_both(
    bench: Bench, base: Engine, head: Engine, material: Material | None, together: bool
) -> dict[Side, Look]:
    """Load both sides.

    With `material`, also find BASE's pace. If both fail, the failure is BASE's.
    """
    bench.progress.stage("Loading both sides, and trying their samplers")
    quiet = replace(bench, progress=Progress())
    with ThreadPoolExecutor(2 if together else 1) as pool:
        looks = {
            base.side: pool.submit(_look, quiet, base, material),
            head.side: pool.submit(_look, quiet, head, None),
        }
        found = {side: look.result() for side, look in looks.items()}
    if {"begin", "step"} & set(found["baseline"].lacks):
        raise UsageError(
            "BASE is the reference, so its runtime needs begin(tokens) and step(tokens), which"
            " return logits. Add them."
        )
    return found


def _look(bench: Bench, engine: Engine, material: Material | None) -> Look:
    with load_runtime(bench, engine) as runtime:
        lacks = runtime.ask("lacks", list[str])
        imports = [
            Imported(
                side=engine.side, module=_label(i.module), version=_label(i.version), own=i.own
            )
            for i in runtime.imports[:32]
        ]
        sampler = None if "sample" in lacks else check_sampler(runtime)
        return Look(imports, lacks, sampler, _pace(bench, runtime, material) if material else None)


def _pace(bench: Bench, runtime: LoadedRuntime, material: Material) -> Pace:
    """Time the second of two short requests, since the first one compiles."""
    tokens = min(_PACE_PROMPT, bench.max_tokens // 2)
    trial, drawer = long_prompt("pace", tokens, 4), Drawer(material)
    give_noise(bench, runtime, seed="pace")
    side = Generator(runtime, vocabulary_of(bench))
    converse([side], [drawer.exchange(trial), drawer.exchange(trial)])
    first, *_, last = side.written[-1].seconds.tolist()
    return Pace(first / tokens, (last - first) / 3)


def _label(text: str) -> str:
    return re.sub(r"[^ -~]", "?", text)[:100]


def sampler_check(looks: dict[Side, Look]) -> Check:
    if (own := looks["baseline"].sampler) and own.outcome == "failed":
        raise RunError(Code.BASELINE_FAILED, own.reason)
    reason = "HEAD's engine has no sample()."
    return looks["candidate"].sampler or Check(name=SAMPLER, outcome="skipped", reason=reason)
