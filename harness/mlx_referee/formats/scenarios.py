"""The shapes of work that free generation is timed on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Generic, Literal, NamedTuple, TypeVar, get_args

from msgspec import Meta

from mlx_referee.formats.types import Name, Part, Quantity

ScenarioKind = Literal["chat", "edit", "long", "batch", "turns"]
KINDS: tuple[ScenarioKind, ...] = get_args(ScenarioKind)
MAX_SCENARIOS = 16
MAX_PROMPT_TOKENS = 131_072
MAX_STREAMS = 64

_PromptLength = Annotated[int, Meta(ge=1, le=MAX_PROMPT_TOKENS)]
_OutputLength = Annotated[int, Meta(ge=2, le=8192)]
_SmallCount = Annotated[int, Meta(ge=1, le=MAX_STREAMS)]
_Temperature = Annotated[float, Meta(ge=0, le=10)]
_PAIR = Meta(min_length=2, max_length=2)
"""msgspec 0.23 crashes on a union of a bounded number and a tuple of fixed length."""
Floor = Annotated[float, Meta(ge=0, le=10)]
_N = TypeVar("_N", bound=float)


class Bounds(NamedTuple, Generic[_N]):
    """A range, with both ends included."""

    least: _N
    most: _N

    def describe(self) -> str:
        least = f"{self.least:,g}"
        most = f"{self.most:,g}"
        return least if least == most else f"{least} to {most}"


_ONE = Bounds(1, 1)
_USUAL_TEMPERATURE = Bounds(0.7, 0.9)


@dataclass(frozen=True, kw_only=True)
class Shape:
    """A scenario's ranges. A later turn adds a further prompt."""

    prompt_tokens: Bounds[int]
    output_tokens: Bounds[int]
    temperature: Bounds[float] = _USUAL_TEMPERATURE
    concurrency: Bounds[int] = _ONE
    turns: Bounds[int] = _ONE

    @property
    def max_tokens(self) -> int:
        return self.turns.most * (self.prompt_tokens.most + self.output_tokens.most)

    def __str__(self) -> str:
        parts = [
            f"prompts of {self.prompt_tokens.describe()} tokens",
            f"replies of {self.output_tokens.describe()}",
            f"temperature {self.temperature.describe()}",
        ]
        if self.concurrency.most > 1:
            parts.append(f"{self.concurrency.describe()} at once")
        if self.turns.most > 1:
            parts.append(f"{self.turns.describe()} turns")
        return ", ".join(parts)


USUAL_SHAPES: dict[ScenarioKind, Shape] = {
    "chat": Shape(prompt_tokens=Bounds(48, 96), output_tokens=Bounds(48, 80)),
    "edit": Shape(
        prompt_tokens=Bounds(128, 160), output_tokens=Bounds(48, 72), temperature=Bounds(0.2, 0.4)
    ),
    "long": Shape(prompt_tokens=Bounds(384, 512), output_tokens=Bounds(8, 16)),
    "batch": Shape(
        prompt_tokens=Bounds(48, 96), output_tokens=Bounds(16, 40), concurrency=Bounds(3, 5)
    ),
    "turns": Shape(prompt_tokens=Bounds(48, 80), output_tokens=Bounds(16, 24), turns=Bounds(2, 3)),
}
"""These suit a small model on two cores."""


class Scenario(Part, frozen=True, kw_only=True):
    """One shape of work. `kind` may be left out if `name` is a kind.

    A range is [least, most], or one number, and is the kind's usual one if it is left out. A
    session does the scenario `repeats` times. Each floor is a least speedup, and 0 is none.
    """

    name: Name
    kind: ScenarioKind | None = None
    weight: Quantity = 1.0
    floor: Floor = 0.95
    first_token_floor: Floor = 0.0
    between_tokens_floor: Floor = 0.0
    repeats: _SmallCount = 1
    prompt_tokens: _PromptLength | Annotated[tuple[_PromptLength, ...], _PAIR] | None = None
    output_tokens: _OutputLength | Annotated[tuple[_OutputLength, ...], _PAIR] | None = None
    temperature: _Temperature | Annotated[tuple[_Temperature, ...], _PAIR] | None = None
    concurrency: _SmallCount | Annotated[tuple[_SmallCount, ...], _PAIR] | None = None
    turns: _SmallCount | Annotated[tuple[_SmallCount, ...], _PAIR] | None = None

    @property
    def work(self) -> ScenarioKind:
        """Its kind, whether that is given by `kind` or by `name`."""
        return self.kind or KINDS[KINDS.index(self.name)]

    @property
    def shape(self) -> Shape:
        usual = USUAL_SHAPES[self.work]
        return Shape(
            prompt_tokens=_bounds(self.prompt_tokens, usual.prompt_tokens),
            output_tokens=_bounds(self.output_tokens, usual.output_tokens),
            temperature=_bounds(self.temperature, usual.temperature),
            concurrency=_bounds(self.concurrency, usual.concurrency),
            turns=_bounds(self.turns, usual.turns),
        )


def _bounds(given: _N | tuple[_N, ...] | None, usual: Bounds[_N]) -> Bounds[_N]:
    if given is None:
        return usual
    if isinstance(given, tuple):
        least, most = given
        return Bounds(least, most)
    return Bounds(given, given)


def scenario_contradictions(scenarios: Sequence[Scenario]) -> Iterator[str]:
    for number, scenario in enumerate(scenarios):
        key = f"scenario[{number}]"
        if scenario.name in (earlier.name for earlier in scenarios[:number]):
            yield f"{key}.name: is used twice. Give each scenario its own name, and a kind."
        if scenario.kind is None and scenario.name not in KINDS:
            yield f"{key}.kind: is missing. Add one of {', '.join(KINDS)}."
            continue
        shape = scenario.shape
        for name, bounds in vars(shape).items():
            if bounds.least > bounds.most:
                yield f"{key}.{name}: has its larger number first. Write [least, most]."
        if shape.turns.most > 1 and shape.max_tokens > MAX_PROMPT_TOKENS:
            yield f"{key}: its turns could hold over {MAX_PROMPT_TOKENS:,} tokens. Use fewer."
