"""What a side is asked to generate, and what it wrote."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_referee.measure.accuracy import Decode
from mlx_referee.measure.bench import PREFILL_TOKEN_WORK
from mlx_referee.measure.scenarios.latency import Arrivals

SHOWN_TOKENS = 24


@dataclass(frozen=True)
class Prompt:
    """What a request adds to its stream, and the noise of each token that is to follow."""

    tokens: Sequence[int]
    temperature: float
    offsets: Sequence[int]
    stop_tokens: Sequence[int] = ()

    @property
    def output_length(self) -> int:
        return len(self.offsets)

    def as_message(self, history: Sequence[int]) -> dict[str, Any]:
        """Return the request as a worker gets it, after the earlier turns in `history`."""
        return {
            "tokens": [*history, *self.tokens],
            "temperature": self.temperature,
            "offsets": list(self.offsets),
            "stop_tokens": self.stop_tokens,
        }


@dataclass(frozen=True)
class Turn:
    """One round of a scenario's conversations: a prompt for each stream."""

    scenario: str
    prompts: Sequence[Prompt]
    number: int = 0
    """From 0. A later turn goes on from the one that the worker did just before it."""
    is_continued: bool = False
    """Whether a later turn will go on from this one."""
    due_seconds: Sequence[float] = ()
    """Under load, how long after the turn's start each is asked. Otherwise all are at once."""

    @property
    def label(self) -> str:
        return f"Scenario {self.scenario}, turn {self.number + 1}"

    @property
    def prompt_length(self) -> int:
        return max(len(prompt.tokens) for prompt in self.prompts)

    @property
    def work(self) -> float:
        prefill = sum(len(prompt.tokens) for prompt in self.prompts) * PREFILL_TOKEN_WORK
        return prefill + max(prompt.output_length for prompt in self.prompts)

    def shortened(self, output_tokens: int) -> "Turn":
        prompts = [replace(each, offsets=each.offsets[:output_tokens]) for each in self.prompts]
        return replace(self, prompts=prompts)


@dataclass(frozen=True, kw_only=True)
class Completion:
    """What a side wrote for one request, and how long after it was due each token came."""

    turn: Turn
    stream: int
    before: "Completion | None"
    """The same stream's turn before."""
    ids: Sequence[int]
    arrivals: Arrivals
    top_ids: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    top_logits: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    """Both are empty unless the side reports its best logits."""

    @property
    def prompt(self) -> Prompt:
        return self.turn.prompts[self.stream]

    @property
    def history(self) -> list[int]:
        return history_after(self.before)

    @property
    def prompt_length(self) -> int:
        """Without the earlier turns."""
        return len(self.prompt.tokens)

    def describe_place(self, position: int, decode: Decode) -> list[str]:
        written = position - self.prompt_length
        prompt_end = decode(self.prompt.tokens[-SHOWN_TOKENS:])
        reply_end = decode(self.ids[:written][-SHOWN_TOKENS:])
        return [
            f"{self.turn.label}, request {self.stream}, position {written} of {len(self.ids)},"
            f" at temperature {self.prompt.temperature:g}",
            f"  the prompt, of {len(self.history) + self.prompt_length:,} tokens,"
            f" ends {prompt_end!r}",
            f"  the reply so far ends {reply_end!r}",
        ]

    def describe_gap(self, gap: float) -> str:
        return f"gap: its noisy score is {gap:.4g} under the best"


def history_after(last: Completion | None) -> list[int]:
    """Return all of a stream's tokens, up to the end of this turn."""
    if last is None:
        return []
    return [*last.history, *last.prompt.tokens, *last.ids]


@dataclass(frozen=True, kw_only=True)
class TurnResult:
    task: Turn
    completions: Sequence[Completion]
    """One for each stream."""
    seconds: float
    """To the call's end, past the last token."""
    peak_bytes: int

    @property
    def output_tokens(self) -> Sequence[int]:
        return self.completions[0].ids

    @property
    def first_token_seconds(self) -> float:
        return float(self.completions[0].arrivals[0])


def completions_of(results: Sequence[TurnResult]) -> list[Completion]:
    return [completion for result in results for completion in result.completions]
