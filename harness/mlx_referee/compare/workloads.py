"""The work of each scenario, in the largest size that the sides can do in its time. Pure.

Every go at a scenario has the same lengths. So what an engine prepares once for each new length is
paid in a worker's opening, and not on the clock.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mlx_referee.formats.comparison import Lengths
from mlx_referee.formats.scenarios import Bounds, ScenarioKind, Shape

DEEP = "deep"
DEPTHS = (4096, 8192, 16_384, 32_768)
TEMPERATURE = 0.8
"""It never varies, because mlx-lm compiles its sampler anew for each temperature."""
_DEEP_ROOM = 224
_DEEP_REPLY = Bounds(32, 192)
"""A deep prompt stops so far short of its depth that no reply makes a cache grow by a step."""
_SCALES = [0.9**step for step in range(60)]
_BATCH_STEP = 1.5
"""About how many times as long a batch's step takes as a single request's."""

Turns = tuple[tuple[Lengths, ...], ...]


@dataclass(frozen=True)
class SidePace:
    """How quick a side was in its trials."""

    prefill_seconds: Mapping[int, float]
    """By the prompt's length, the shortest first."""
    step_seconds: float

    def prefill(self, tokens: int) -> float:
        """Beyond the longest trial, go on at that trial's rate."""
        lengths = [0, *self.prefill_seconds]
        seconds = [0, *self.prefill_seconds.values()]
        if tokens > lengths[-1]:
            return seconds[-1] * tokens / lengths[-1]
        return float(np.interp(tokens, lengths, seconds))


def paces_to_size_by(paces: Sequence[SidePace]) -> list[SidePace]:
    """Give the quicker side's pace at each length, and that again as slow as the other's shortest.

    Or else a side that is slow only on long prompts would shrink the work, and not be timed there.
    """
    lengths = sorted({length for pace in paces for length in pace.prefill_seconds})
    quickest = {
        length: min(pace.prefill_seconds.get(length, math.inf) for pace in paces)
        for length in lengths
    }
    shortest = [pace.prefill(lengths[0]) for pace in paces]
    slowness = max(shortest) / min(shortest)
    slower = {length: slowness * seconds for length, seconds in quickest.items()}
    steps = [pace.step_seconds for pace in paces]
    return [SidePace(quickest, min(steps)), SidePace(slower, max(steps))]


@dataclass(frozen=True, kw_only=True)
class ScenarioWork:
    """One go at a scenario."""

    name: str
    kind: ScenarioKind
    """Which kind of prompt it has."""
    turns: Turns
    sweep_tokens: int | None = None
    rate: float | None = None
    """Under load, the requests a second."""

    @property
    def temperature(self) -> float:
        return 0.0 if self.kind == "edit" else TEMPERATURE

    @property
    def max_tokens(self) -> int:
        return sum(max(each.prompt + each.reply for each in turn) for turn in self.turns)

    @property
    def tokens(self) -> int:
        return sum(each.prompt + each.reply for turn in self.turns for each in turn)

    def seconds(self, paces: Sequence[SidePace]) -> float:
        """Estimate how long it takes all these sides together."""
        return sum(_turn_seconds(turn, pace) for turn in self.turns for pace in paces)

    def describe(self) -> str:
        requests = [each for turn in self.turns for each in turn]
        prompts = [each.prompt for each in requests]
        replies = [each.reply for each in requests]
        at_once = len(self.turns[0])
        shape = Shape(
            prompt_tokens=Bounds(min(prompts), max(prompts)),
            output_tokens=Bounds(min(replies), max(replies)),
            temperature=Bounds(self.temperature, self.temperature),
            concurrency=Bounds(at_once, at_once),
            turns=Bounds(len(self.turns), len(self.turns)),
        )
        return str(shape)


def _turn_seconds(turn: Sequence[Lengths], pace: SidePace) -> float:
    step = pace.step_seconds * (_BATCH_STEP if len(turn) > 1 else 1)
    prefill = pace.prefill(sum(each.prompt for each in turn))
    return prefill + step * max(each.reply for each in turn)


def _scaled(scale: float, least: int, full: int) -> int:
    return max(round(scale * full), least)


def _chat(scale: float) -> Turns:
    return ((Lengths(prompt=_scaled(math.sqrt(scale), 32, 96), reply=_scaled(scale, 4, 152)),),)


def _edit(scale: float) -> Turns:
    return ((Lengths(prompt=_scaled(scale, 64, 256), reply=_scaled(scale, 8, 128)),),)


def _long(scale: float) -> Turns:
    return ((Lengths(prompt=_scaled(scale, 64, 2048), reply=_scaled(scale, 2, 16)),),)


def _batch(scale: float) -> Turns:
    """Its prompts are uneven, and so are its replies."""
    streams = 8 if scale >= 0.1 else 3
    prompt = _scaled(math.sqrt(scale), 10, 64)
    reply = _scaled(scale, 2, 60)
    turn = [
        Lengths(
            prompt=prompt + prompt * stream // streams,
            reply=reply + max(reply * stream // streams, stream),
        )
        for stream in range(streams)
    ]
    return (tuple(turn),)


def _turns(scale: float) -> Turns:
    """Most of its tokens are in the first prompt, so that losing the cache shows."""
    reply = _scaled(scale, 2, 8)
    first = Lengths(prompt=_scaled(scale, 64, 2064), reply=reply)
    later = Lengths(prompt=_scaled(math.sqrt(scale), 8, 32), reply=reply)
    return ((first,), (later,), (later,))


_TURNS_AT: dict[ScenarioKind, Callable[[float], Turns]] = {
    "chat": _chat,
    "edit": _edit,
    "long": _long,
    "batch": _batch,
    "turns": _turns,
}


def at_scale(kind: ScenarioKind, scale: float) -> ScenarioWork:
    """A scale of 1 gives its full size, and 0 its least."""
    return ScenarioWork(name=kind, kind=kind, turns=_TURNS_AT[kind](scale))


def largest_within(
    kind: ScenarioKind, seconds: float, paces: Sequence[SidePace], context: int
) -> ScenarioWork:
    """Give the least size if no other fits."""
    for scale in _SCALES:
        workload = at_scale(kind, scale)
        if workload.seconds(paces) <= seconds and workload.max_tokens <= context:
            return workload
    return at_scale(kind, 0)


def one_request(
    name: str, prompt: int, reply: int, sweep_tokens: int | None = None
) -> ScenarioWork:
    turns = ((Lengths(prompt=prompt, reply=reply),),)
    return ScenarioWork(name=name, kind="long", turns=turns, sweep_tokens=sweep_tokens)


def deep_prompt_tokens(depth: int) -> int:
    return depth - _DEEP_ROOM


def at_depth(depth: int, paces: Sequence[SidePace]) -> ScenarioWork:
    """Its reply is to take as long as its prompt, so that a loss in either shows."""
    prompt = deep_prompt_tokens(depth)
    prefill = sum(pace.prefill(prompt) for pace in paces)
    reply = round(prefill / sum(pace.step_seconds for pace in paces))
    return one_request(DEEP, prompt, min(max(reply, _DEEP_REPLY.least), _DEEP_REPLY.most))
