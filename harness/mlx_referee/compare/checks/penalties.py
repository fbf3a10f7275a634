"""Holds an engine's penalties and biases to their definitions, in greedy text on a known table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from msgspec import structs

from mlx_referee.compare.checks import names
from mlx_referee.compare.checks.agreement import EXACT, first_difference
from mlx_referee.compare.checks.case import CheckCase, SideReading
from mlx_referee.compare.checks.checked_side import CheckedSide, CheckSubject
from mlx_referee.compare.checks.exchanges import shorter_counts
from mlx_referee.compare.checks.paths import length_fault
from mlx_referee.compare.checks.sampler_definitions import penalised, softmax
from mlx_referee.compare.checks.samplers import describe_settings
from mlx_referee.compare.checks.token_table import CHAINED, token_table
from mlx_referee.completions import CompletionRequest, EngineSetup, EngineTraits, SamplerSettings
from mlx_referee.measure.drivers.completions.client import Reply


@dataclass(frozen=True)
class PenalisedReplies:
    replies: dict[str, Reply]
    traits: EngineTraits


@dataclass(frozen=True, kw_only=True, eq=False)
class PenaltyCase(CheckCase[PenalisedReplies]):
    rounds: Sequence[Sequence[CompletionRequest]]
    setup: EngineSetup
    is_defined: bool = True
    """If not, it is the engine's choice whether a penalty sees this prompt. Seeing it is best."""

    def describe(self) -> str:
        lines = [self.setup.describe()]
        for name, request in self._named(request for each in self.rounds for request in each):
            lines.append(
                f"{name}: the tokens {list(request.tokens)}; {request.max_tokens} greedy out;"
                f" {describe_settings(request.sampling)}"
            )
        return "\n".join(lines).strip()

    def observe(self, side: CheckedSide) -> PenalisedReplies:
        replies = []
        for number, requests in enumerate(self.rounds):
            replies += side.complete(self.subject, None if number else self.setup, requests)
        return PenalisedReplies(dict(self._named(replies)), side.traits(self.subject))

    def read(
        self, seen: PenalisedReplies, base: PenalisedReplies | None, head: PenalisedReplies | None
    ) -> SideReading:
        faults = [_fault(name, reply, seen.traits) for name, reply in seen.replies.items()]
        fault = length_fault(seen.replies) or next(filter(None, faults), "")
        if not fault:
            return SideReading(right=True, account="follows the definition")
        return SideReading(right=False if self.is_defined else None, account=fault)

    def difference(self, base: PenalisedReplies, head: PenalisedReplies) -> str:
        return first_difference(base.replies, head.replies, EXACT)

    def smaller(self) -> Iterator[Self]:
        *earlier, last = self.rounds
        for index, request in enumerate(last):
            lesser = [
                structs.replace(request, max_tokens=n) for n in shorter_counts(request.max_tokens)
            ]
            lesser += [
                structs.replace(request, tokens=request.tokens[-length:])
                for length in shorter_counts(len(request.tokens))
            ]
            choices: list[list[CompletionRequest]] = [[]] if len(last) > 1 else []
            for choice in [*choices, *([each] for each in lesser)]:
                yield replace(self, rounds=[*earlier, [*last[:index], *choice, *last[index + 1 :]]])

    @staticmethod
    def _named(items: Any) -> Iterator[tuple[str, Any]]:
        return zip("ABCDEFGH", items, strict=False)


def _fault(name: str, reply: Reply, traits: EngineTraits) -> str:
    history = list(reply.request.tokens)
    for position, piece in enumerate(reply.pieces):
        logits = token_table()[history[-1]].astype(np.float64)
        scores = penalised(logits, history, reply.request.sampling, traits)
        right = np.log(np.maximum(softmax(scores), 1e-300))
        place = f"at token {position + 1} of {name}"
        if right[piece.token] < right.max() - EXACT:
            return f"writes {piece.token} {place}, where {right.argmax()} is right"
        for token, logprob in zip(piece.top_ids, piece.top_logprobs, strict=True):
            if np.isfinite(scores[token]) and abs(logprob - right[token]) > EXACT:
                return (
                    f"gives token {token} a log-probability of {logprob:.4g} {place}, where"
                    f" {right[token]:.4g} is right"
                )
        history.append(piece.token)
    return ""


_BIAS = ((CHAINED[3], 2.5), (CHAINED[1], -1.75), (CHAINED[9], 0.5))
_REPETITION = SamplerSettings(repetition_penalty=1.6)
_BIASED_REPETITION = SamplerSettings(logit_bias=_BIAS, repetition_penalty=1.6)
_ALONE_AND_TOGETHER = (
    SamplerSettings(logit_bias=_BIAS),
    _REPETITION,
    SamplerSettings(repetition_penalty=0.7),
    SamplerSettings(repetition_penalty=1.6, repetition_context_size=5),
    SamplerSettings(presence_penalty=0.9),
    SamplerSettings(presence_penalty=-0.4, presence_context_size=7),
    SamplerSettings(frequency_penalty=0.6),
    SamplerSettings(frequency_penalty=0.6, frequency_context_size=30),
    SamplerSettings(no_repeat_ngram_size=3),
    SamplerSettings(suppress_tokens=CHAINED[:3]),
    _BIASED_REPETITION,
    SamplerSettings(
        logit_bias=_BIAS,
        repetition_penalty=1.3,
        repetition_context_size=11,
        presence_penalty=0.5,
        presence_context_size=6,
        frequency_penalty=0.35,
        frequency_context_size=16,
    ),
)


def penalty_cases(stand_in: CheckSubject, seed: int) -> list[PenaltyCase]:
    random = np.random.default_rng(seed)

    def ask(length: int, writes: int, settings: SamplerSettings, **more: Any) -> CompletionRequest:
        tokens = tuple(random.choice(CHAINED, length).tolist())
        fields = {"tokens": tokens, "max_tokens": writes, "sampling": settings, **more}
        return CompletionRequest(logprobs=True, **fields)

    def case(
        *rounds: list[CompletionRequest], is_defined: bool = True, **setup: Any
    ) -> PenaltyCase:
        return PenaltyCase(
            check=names.PENALTIES,
            subject=stand_in,
            rounds=rounds,
            setup=EngineSetup(**setup),
            is_defined=is_defined,
        )

    everything = _ALONE_AND_TOGETHER[-1]
    long_memory = SamplerSettings(frequency_penalty=0.05, frequency_context_size=400)
    mixed = [
        ask(5, 4, _BIASED_REPETITION),
        ask(9, 12, SamplerSettings()),
        ask(14, 16, everything),
        ask(3, 10, _REPETITION, joins_after=4),
    ]
    opening = ask(12, 4, _REPETITION)
    going_on = structs.replace(opening, tokens=opening.tokens[:-2] + CHAINED[:3], max_tokens=8)
    drafts: dict[str, Any] = {"draft_tokens": 3, "drafter_noise": 1.0}
    return [
        *(case([ask(9, 28, settings)]) for settings in _ALONE_AND_TOGETHER),
        case([ask(26, 6, _REPETITION)], prefill_step=4),
        case([ask(6, 8, _REPETITION), ask(6, 8, _REPETITION)], batched=True),
        case([ask(4, 5, everything), ask(13, 24, everything)], batched=True, prefill_step=5),
        case([ask(250, 12, long_memory)], batched=True),
        case(mixed, batched=True),
        case([ask(1, 32, _BIASED_REPETITION)], **drafts),
        case([ask(1, 32, everything)], **drafts),
        case([opening], [going_on], batched=True, prefix_cache="memory"),
        case([opening], [going_on], prefix_cache="memory", is_defined=False),
        case([ask(9, 12, _REPETITION)], **drafts, is_defined=False),
    ]
