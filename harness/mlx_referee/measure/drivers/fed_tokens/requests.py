"""A request whose tokens the referee feeds, and the steps in which it does so."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from mlx_referee.formats.golden import Case, GoldenStep
from mlx_referee.measure.accuracy import Decode
from mlx_referee.measure.bench import PREFILL_TOKEN_WORK

WARM_UP_STEPS = 4
SHOWN_TOKENS = 12


@dataclass(frozen=True)
class Step:
    """One message of a request: a prefill chunk, or one fed token."""

    tokens: Sequence[int]
    prefill: bool
    begins: bool = False

    @property
    def work(self) -> float:
        return len(self.tokens) * PREFILL_TOKEN_WORK if self.prefill else 1


@dataclass(frozen=True)
class Greedy:
    """Feeds a runtime its own best token, until it has given `max_tokens` or a stop token."""

    max_tokens: int
    stop_tokens: Collection[int]

    def goes_on_after(self, output: Sequence[int]) -> bool:
        return len(output) < self.max_tokens and output[-1] not in self.stop_tokens


@dataclass(frozen=True)
class FedRequest:
    name: str
    prompt_tokens: Sequence[int]
    fed_tokens: Sequence[int] = ()
    golden_steps: Sequence[GoldenStep] = ()
    """The reference's replies, from the one to the whole prompt on, if they were recorded."""
    greedy: Greedy | None = None
    """How to go on once `fed_tokens` have run out."""

    @classmethod
    def of(cls, case: Case) -> "FedRequest":
        return cls(case.name, case.prompt_tokens, case.fed_tokens, golden_steps=case.steps)

    @classmethod
    def warm_up(cls, public: Case) -> "FedRequest":
        """Take a public prompt backwards: of full length, yet never one that is timed."""
        prompt = public.prompt_tokens[::-1]
        decode_steps = min(WARM_UP_STEPS, max(len(public.steps) - 1, 1))
        return cls("warm-up", prompt, fed_tokens=prompt[:decode_steps])

    @property
    def prompt_length(self) -> int:
        return len(self.prompt_tokens)

    @property
    def label(self) -> str:
        return f"Case {self.name}, with a prompt of {self.prompt_length:,} tokens"

    @property
    def work(self) -> float:
        decode_steps = self.greedy.max_tokens if self.greedy else len(self.fed_tokens)
        return self.prompt_length * PREFILL_TOKEN_WORK + decode_steps

    def steps(self, chunk_tokens: int) -> list[Step]:
        chunks = [
            Step(self.prompt_tokens[start : start + chunk_tokens], prefill=True, begins=start == 0)
            for start in range(0, self.prompt_length, chunk_tokens)
        ]
        return chunks + [Step([token], prefill=False) for token in self.fed_tokens]

    def describe_place(self, position: int, decode: Decode) -> list[str]:
        held = [*self.prompt_tokens, *self.fed_tokens][:position]
        step = position - self.prompt_length
        where = f"step {step} of {len(self.fed_tokens) + 1}" if step >= 0 else "a prefill chunk"
        before = decode(held[-SHOWN_TOKENS:])
        return [f"Case {self.name}, {where}, after {before!r} (position {position:,})"]

    def describe_gap(self, gap: float) -> str:
        return f"logit gap: the reference prefers its token by at least {gap:.4f}"
