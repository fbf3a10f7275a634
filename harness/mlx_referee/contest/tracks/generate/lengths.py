"""How many tokens the scenarios take, and the settings that change that. Pure."""

from collections.abc import Sequence
from statistics import fmean

from mlx_referee.contest.tracks.track import TokenCounts
from mlx_referee.formats.scenarios import Bounds, Scenario

_FEWEST_TOKENS = 2
Ranges = dict[str, list[int]]
"""New values for some keys of a [[scenario]] table."""


def go_tokens(scenario: Scenario) -> TokenCounts:
    """Count the tokens of an average go at a scenario."""
    shape = scenario.shape
    requests = fmean(shape.concurrency) * fmean(shape.turns)
    return TokenCounts(
        prompt=requests * fmean(shape.prompt_tokens), output=requests * fmean(shape.output_tokens)
    )


def session_tokens(scenarios: Sequence[Scenario]) -> TokenCounts:
    return TokenCounts(
        prompt=sum(each.repeats * go_tokens(each).prompt for each in scenarios),
        output=sum(each.repeats * go_tokens(each).output for each in scenarios),
    )


def fitted_to_context(scenario: Scenario, context_tokens: int) -> Ranges:
    """Return the scenario's ranges of lengths, scaled down, or nothing if they already fit."""
    shape = scenario.shape
    share = context_tokens / shape.max_tokens
    if share >= 1:
        return {}
    return {
        "prompt_tokens": [max(int(each * share), _FEWEST_TOKENS) for each in shape.prompt_tokens],
        "output_tokens": [max(int(each * share), _FEWEST_TOKENS) for each in shape.output_tokens],
    }


def with_longest(
    scenarios: Sequence[Scenario], prompt_tokens: int | None, output_tokens: int | None
) -> list[Ranges]:
    """Make these the longest prompt and reply. Other ranges stay, unless they go beyond that."""
    changes: list[Ranges] = [{} for _ in scenarios]
    for key, given in (("prompt_tokens", prompt_tokens), ("output_tokens", output_tokens)):
        if given is None:
            continue
        ranges: list[Bounds[int]] = [getattr(scenario.shape, key) for scenario in scenarios]
        longest = max(bounds.most for bounds in ranges)
        for change, bounds in zip(changes, ranges, strict=True):
            if bounds.most == longest or bounds.most > given:
                least = max(bounds.least * given // bounds.most, _FEWEST_TOKENS)
                change[key] = [min(least, given), given]
    return changes
