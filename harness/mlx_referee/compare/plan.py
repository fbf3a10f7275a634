"""Chooses a comparison's scenarios and their sizes. Pure."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from mlx_referee.formats.comparison import ModelRecord, Planned
from mlx_referee.formats.scenarios import Scenario, ScenarioKind
from mlx_referee.formats.types import COMPARED_SIDES, Side
from mlx_referee.measure.driver import Pace

USUAL: tuple[ScenarioKind, ...] = ("chat", "long", "batch", "turns")
SESSIONS = 8
QUICK_SESSIONS = 4
MOST_ROUNDS = 3
"""How many times those sessions are timed, at most, for a HEAD that looks too slow."""
SCENARIO_SECONDS = 1.5
"""A scenario that a side does in less than this is repeated in each session, to fill that time."""
MOST_REPEATS = 32
TEMPERATURE = 0.8
"""It never varies, because mlx-lm compiles its sampler anew for each temperature."""

_ON_A_CPU: dict[ScenarioKind, dict[str, Any]] = {
    "chat": {"prompt_tokens": (44, 52), "output_tokens": 14},
    "edit": {"prompt_tokens": 128, "output_tokens": 32, "temperature": 0.0},
    "long": {"prompt_tokens": 160, "output_tokens": 2},
    "batch": {"prompt_tokens": (16, 28), "output_tokens": (5, 7), "concurrency": 3},
    "turns": {"prompt_tokens": (20, 28), "output_tokens": 4, "turns": 2},
}
"""With these, a small model takes under five minutes on two cores."""
_ON_A_GPU: dict[ScenarioKind, dict[str, Any]] = {
    "chat": {"prompt_tokens": (64, 128), "output_tokens": 256},
    "edit": {"prompt_tokens": 256, "output_tokens": 128, "temperature": 0.0},
    "long": {"prompt_tokens": 2048, "output_tokens": 16},
    "batch": {"prompt_tokens": (64, 128), "output_tokens": (64, 128), "concurrency": 8},
    "turns": {"prompt_tokens": (64, 128), "output_tokens": 48, "turns": 3},
}


def long_prompt(name: str, prompt_tokens: int, output_tokens: int) -> Scenario:
    lengths: dict[str, Any] = {"prompt_tokens": prompt_tokens, "output_tokens": output_tokens}
    return Scenario(name=name, kind="long", temperature=TEMPERATURE, **lengths)


@dataclass(frozen=True)
class Work:
    """What to measure. With no `kinds` and no `sweep`, it is the usual scenarios."""

    kinds: Sequence[ScenarioKind]
    sweep: Sequence[int]
    sessions: int
    quick: bool
    """Whether to do each scenario once in a session, however little time that takes."""
    only: Collection[str] | None = None
    """The names of the scenarios to do, if not all."""
    timed: bool = True
    checks: Collection[str] | None = None
    """The names of the checks to run, if not all."""
    replays: bool = True
    """Whether a runtime.py that is not timed still generates, for the replay to check."""
    has_stand_ins: bool = True
    """Whether to run the checks that do not depend on the model. One model's run serves all."""
    shrinks: bool = True
    """Whether to look for the smallest request that fails."""
    seed: int = 0
    is_self_check: bool = False
    share_an_engine: bool = True
    goes_on: Callable[[ModelRecord], bool] | None = None
    """Says whether to time as many sessions again, after those that the record has."""

    def times(self, is_miniature: bool) -> bool:
        """A miniature's speed means nothing, so it is timed only if the work for that is named."""
        return self.timed and (not is_miniature or bool(self.kinds or self.sweep))


@dataclass(frozen=True)
class ComparisonPlan:
    asked: Sequence[Planned]
    scenarios: Sequence[Scenario]
    """Those of them that both sides can do."""


def make_plan(
    work: Work, on_gpu: bool, context: int, lacks: Mapping[Side, Collection[str]]
) -> ComparisonPlan:
    """Size the scenarios, and say which are skipped.

    `context` is the most tokens that the model holds.
    """
    sizes = _ON_A_GPU if on_gpu else _ON_A_CPU
    kinds = work.kinds if work.kinds or work.sweep else USUAL
    sweep_tokens: dict[Scenario, int | None] = {}
    for kind in kinds:
        settings: dict[str, Any] = {"temperature": TEMPERATURE, **sizes[kind]}
        sweep_tokens[_within(Scenario(name=kind, **settings), context)] = None
    for tokens in sorted(work.sweep):
        scenario = long_prompt(f"prompt-{tokens}", tokens, sizes["long"]["output_tokens"])
        sweep_tokens[scenario] = tokens

    asked = []
    possible = []
    for scenario, length in sweep_tokens.items():
        obstacle = _obstacle(scenario, context, lacks)
        shape = str(scenario.shape)
        asked.append(
            Planned(
                name=scenario.name,
                shape=shape,
                sweep_tokens=length,
                skipped=obstacle,
                named=bool(work.kinds or work.sweep),
            )
        )
        if obstacle is None:
            possible.append(scenario)
    return ComparisonPlan(asked, possible)


def filling_its_time(scenario: Scenario, pace: Pace) -> Scenario:
    """Repeat a quick scenario, since a session's fixed cost would otherwise buy little."""
    shape = scenario.shape
    prefill = shape.concurrency.most * shape.prompt_tokens.most * pace.prefill
    decode = shape.output_tokens.most * pace.decode
    fitting = int(SCENARIO_SECONDS / (shape.turns.most * (prefill + decode)))
    return replace(scenario, repeats=min(max(fitting, 1), MOST_REPEATS))


def _within(scenario: Scenario, context: int) -> Scenario:
    """Shorten the long prompt for a model that cannot hold it."""
    room = context - scenario.shape.output_tokens.most
    too_long = scenario.work == "long" and 0 < room < scenario.shape.prompt_tokens.most
    return replace(scenario, prompt_tokens=room) if too_long else scenario


def _obstacle(
    scenario: Scenario, context: int, lacks: Mapping[Side, Collection[str]]
) -> str | None:
    if sides := [COMPARED_SIDES[side] for side, kinds in lacks.items() if scenario.work in kinds]:
        return f"{' and '.join(sides)} cannot do it"
    needed = scenario.shape.max_tokens
    if needed > context:
        return f"it needs {needed:,} tokens, and the model holds {context:,}"
    return None
