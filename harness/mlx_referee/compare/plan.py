"""What a comparison is to measure, and the scenarios that this comes to on one model. Pure."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Literal

from mlx_referee.compare import workloads
from mlx_referee.compare.load.sizing import SHARE_OF_TIME, LoadPacing, LoadWork
from mlx_referee.compare.stopping import StopRule
from mlx_referee.compare.workloads import DEEP, ScenarioWork, SidePace, Turns
from mlx_referee.formats.comparison import Planned
from mlx_referee.formats.load import PlannedLoad
from mlx_referee.formats.scenarios import KINDS
from mlx_referee.formats.types import COMPARED_SIDES, Side

USUAL = ("chat", "long", "batch", "turns", DEEP)
_GOES = 3
"""A scenario is sized so that a session has time for this many goes. Its opening costs one more."""
_DEEP_SHARES = 1.5
"""The one go at `deep` may take this many scenarios' shares of a session."""
_TOO_SLOW = "the time does not allow it; --scenario deep times it all the same"


@dataclass(frozen=True)
class Work:
    """What to measure. With no `kinds`, `sweep` or `load`, it is the usual scenarios."""

    kinds: Sequence[str]
    sweep: Sequence[int]
    stop: StopRule
    quick: bool
    """Whether to do each scenario once in a session, however little time that takes."""
    load: LoadWork | None = None
    only: Collection[str] | None = None
    """The names of the scenarios to do, if not all."""
    sizes: Mapping[str, Turns] = field(default_factory=dict)
    """For scenarios that are to be as large as in an earlier measurement."""
    timed: bool = True
    checks: Collection[str] | None = None
    """The names of the checks to run, if not all."""
    replays: bool = True
    """Whether a runtime.py that is not timed still generates, for the replay to check."""
    has_stand_ins: bool = True
    """Whether to run the checks that do not depend on the model. One model's run serves all."""
    shrinks: bool = True
    """Whether to look for the smallest request that fails."""
    checks_the_engine: bool = True
    """If not, the sides have the same code, and only the first of the essential checks run."""
    grading: Literal["never", "if cheap", "always"] = "if cheap"
    """When a change of the code's logits is graded."""
    seed: int = 0
    is_self_check: bool = False
    share_an_engine: bool = True
    shares_code: bool = False
    """Whether both sides are the installed engine, although they may be set up differently."""

    @property
    def names_its_scenarios(self) -> bool:
        return bool(self.kinds or self.sweep or self.load)

    @property
    def wanted_kinds(self) -> Sequence[str]:
        return self.kinds if self.names_its_scenarios else USUAL

    @property
    def has_long_prompts(self) -> bool:
        return bool(self.sweep or {"long", "turns", DEEP} & set(self.wanted_kinds))

    @property
    def scenario_count(self) -> int:
        """Count those that give a speedup, as the load does not."""
        return len(self.wanted_kinds) + len(self.sweep)

    @property
    def share_for_speedups(self) -> float:
        """Of a session's time."""
        return 1 - SHARE_OF_TIME if self.load else 1

    def times(self, is_miniature: bool) -> bool:
        """A miniature's speed means nothing, so it is timed only if the work for that is named."""
        return self.timed and (not is_miniature or self.names_its_scenarios)

    def seconds_for_depth(self, session_seconds: float) -> float:
        """Say how long the prompt of `deep` may take one side, in a session of this length."""
        if DEEP not in self.wanted_kinds or DEEP in self.sizes:
            return 0.0
        for_its_go = (
            session_seconds * self.share_for_speedups * min(_DEEP_SHARES / self.scenario_count, 1)
        )
        return for_its_go / 4  # there are two sides, and a reply as long again


@dataclass(frozen=True, kw_only=True)
class Sizing:
    """What sizes the scenarios."""

    paces: Sequence[SidePace]
    lacks: Mapping[Side, Collection[str]]
    session_seconds: float
    """How long both sides together are on the clock in a session."""
    context: int
    """The most tokens that a request may have."""


@dataclass(frozen=True)
class ComparisonPlan:
    asked: Sequence[Planned]
    workloads: Sequence[ScenarioWork]
    """Of those scenarios that are to run."""
    load: PlannedLoad | None = None
    load_pacing: LoadPacing | None = None
    """It is None unless the load is to run. `LoadPlanner` adds both."""


def make_plan(work: Work, sizing: Sizing) -> ComparisonPlan:
    """Size the scenarios, and say which are skipped."""
    depth = _deepest(work, sizing)
    is_too_slow = depth is None and not work.names_its_scenarios and DEEP not in work.sizes
    shares = max(work.scenario_count - is_too_slow, 1)
    go_seconds = sizing.session_seconds * work.share_for_speedups / shares / _GOES
    sized = [_sized(kind, go_seconds, depth, sizing) for kind in work.wanted_kinds]
    sized += [_swept(tokens, go_seconds, sizing) for tokens in sorted(work.sweep)]

    asked = []
    to_run = []
    for each in sized:
        workload = replace(each, turns=work.sizes.get(each.name, each.turns))
        obstacle = _obstacle(workload, sizing)
        if workload.name == DEEP and is_too_slow:
            obstacle = obstacle or _TOO_SLOW
        planned = Planned(
            name=workload.name,
            shape=workload.describe(),
            sweep_tokens=workload.sweep_tokens,
            skipped=obstacle,
            named=work.names_its_scenarios,
            turns=workload.turns,
        )
        asked.append(planned)
        if obstacle is None and (work.only is None or workload.name in work.only):
            to_run.append(workload)
    return ComparisonPlan(asked, to_run)


def _deepest(work: Work, sizing: Sizing) -> int | None:
    """Return the greatest depth whose prompt has been tried, and was quick enough."""
    allowed = work.seconds_for_depth(sizing.session_seconds)
    for depth in reversed(workloads.DEPTHS):
        tokens = workloads.deep_prompt_tokens(depth)
        tried = [pace.prefill_seconds.get(tokens, math.inf) for pace in sizing.paces]
        if depth <= sizing.context and fmean(tried) <= allowed:
            return depth
    return None


def _sized(name: str, go_seconds: float, depth: int | None, sizing: Sizing) -> ScenarioWork:
    if name == DEEP:
        return workloads.at_depth(depth or workloads.DEPTHS[0], sizing.paces)
    kind = KINDS[KINDS.index(name)]
    return workloads.largest_within(kind, go_seconds, sizing.paces, sizing.context)


def _swept(tokens: int, go_seconds: float, sizing: Sizing) -> ScenarioWork:
    """It has the reply of `long`."""
    long = workloads.largest_within("long", go_seconds, sizing.paces, sizing.context)
    reply = long.turns[0][0].reply
    return workloads.one_request(f"prompt-{tokens}", tokens, reply, sweep_tokens=tokens)


def _obstacle(workload: ScenarioWork, sizing: Sizing) -> str | None:
    lacking = [side for side, kinds in sizing.lacks.items() if workload.kind in kinds]
    if lacking:
        return f"{' and '.join(COMPARED_SIDES[side] for side in lacking)} cannot do it"
    needed = workload.max_tokens
    if needed > sizing.context:
        return f"it needs {needed:,} tokens, and the model holds {sizing.context:,} here"
    return None
