"""The shapes of work that free generation is timed on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, get_args

from msgspec import Meta

from mlx_referee.formats.types import Name, Part, Quantity

Kind = Literal["chat", "edit", "long", "batch", "turns"]
KINDS: tuple[Kind, ...] = get_args(Kind)
MAX_SCENARIOS, MAX_PROMPT_TOKENS, MAX_STREAMS = 16, 131_072, 64

_Prompt = Annotated[int, Meta(ge=1, le=MAX_PROMPT_TOKENS)]
_Output = Annotated[int, Meta(ge=2, le=8192)]
_Few = Annotated[int, Meta(ge=1, le=MAX_STREAMS)]
_Temperature = Annotated[float, Meta(ge=0, le=10)]
_PAIR = Meta(min_length=2, max_length=2)
"""msgspec 0.23 crashes on a union of a bounded number and a tuple of fixed length."""
Floor = Annotated[float, Meta(ge=0, le=10)]


@dataclass(frozen=True)
class Shape:
    """A scenario's ranges, with both ends included. A later turn adds a further prompt."""

    prompt_tokens: tuple[int, int]
    output_tokens: tuple[int, int]
    temperature: tuple[float, float] = (0.7, 0.9)
    concurrency: tuple[int, int] = (1, 1)
    turns: tuple[int, int] = (1, 1)

    @property
    def max_tokens(self) -> int:
        return self.turns[1] * (self.prompt_tokens[1] + self.output_tokens[1])

    def __str__(self) -> str:
        parts = [
            f"prompts of {_span(self.prompt_tokens)} tokens",
            f"replies of {_span(self.output_tokens)}",
            f"temperature {_span(self.temperature)}",
        ]
        if self.concurrency[1] > 1:
            parts.append(f"{_span(self.concurrency)} at once")
        if self.turns[1] > 1:
            parts.append(f"{_span(self.turns)} turns")
        return ", ".join(parts)


def _span(ends: tuple[float, float]) -> str:
    return " to ".join(dict.fromkeys(f"{end:,g}" for end in ends))


USUAL_SHAPES: dict[Kind, Shape] = {
    "chat": Shape((48, 96), (48, 80)),
    "edit": Shape((128, 160), (48, 72), temperature=(0.2, 0.4)),
    "long": Shape((384, 512), (8, 16)),
    "batch": Shape((48, 96), (16, 40), concurrency=(3, 5)),
    "turns": Shape((48, 80), (16, 24), turns=(2, 3)),
}
"""These suit a small model on two cores."""


class Scenario(Part, frozen=True, kw_only=True):
    """One shape of work. `kind` may be left out if `name` is a kind.

    A range is [least, most], or one number, and is the kind's usual one if it is left out. A
    session does the scenario `repeats` times. Each floor is a least speedup, and 0 is none.
    """

    name: Name
    kind: Kind | None = None
    weight: Quantity = 1.0
    floor: Floor = 0.95
    first_token_floor: Floor = 0.0
    between_tokens_floor: Floor = 0.0
    repeats: _Few = 1
    prompt_tokens: _Prompt | Annotated[tuple[_Prompt, ...], _PAIR] | None = None
    output_tokens: _Output | Annotated[tuple[_Output, ...], _PAIR] | None = None
    temperature: _Temperature | Annotated[tuple[_Temperature, ...], _PAIR] | None = None
    concurrency: _Few | Annotated[tuple[_Few, ...], _PAIR] | None = None
    turns: _Few | Annotated[tuple[_Few, ...], _PAIR] | None = None

    @property
    def work(self) -> Kind:
        return self.kind or KINDS[KINDS.index(self.name)]

    @property
    def shape(self) -> Shape:
        ranges = vars(USUAL_SHAPES[self.work]).copy()
        for key in ranges:
            if (given := getattr(self, key)) is not None:
                ranges[key] = given if isinstance(given, tuple) else (given, given)
        return Shape(**ranges)


def scenario_contradictions(scenarios: Sequence[Scenario]) -> Iterator[str]:
    for number, scenario in enumerate(scenarios):
        key = f"scenario[{number}]"
        if scenario.name in (earlier.name for earlier in scenarios[:number]):
            yield f"{key}.name: is used twice. Give each scenario its own name, and a kind."
        if scenario.kind is None and scenario.name not in KINDS:
            yield f"{key}.kind: is missing. Add one of {', '.join(KINDS)}."
            continue
        for name, (least, most) in vars(shape := scenario.shape).items():
            if least > most:
                yield f"{key}.{name}: has its larger number first. Write [least, most]."
        if shape.turns[1] > 1 and shape.max_tokens > MAX_PROMPT_TOKENS:
            yield f"{key}: its turns could hold over {MAX_PROMPT_TOKENS:,} tokens. Use fewer."
