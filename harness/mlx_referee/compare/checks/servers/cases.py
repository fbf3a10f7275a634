"""Lists the cases for a server. Pure."""

from collections.abc import Iterator
from typing import Any

from mlx_referee.compare.checks import names
from mlx_referee.compare.checks.checked_side import THE_MODEL
from mlx_referee.compare.checks.exchanges import Ask, Exchange, Round
from mlx_referee.compare.checks.model_cases import AnyCase
from mlx_referee.compare.checks.model_shape import ModelShape
from mlx_referee.compare.checks.servers import behaviour, replies
from mlx_referee.compare.checks.servers.filters import FilterCase
from mlx_referee.compare.checks.servers.prompts import ServerPrompts
from mlx_referee.compare.checks.servers.replies import ReplyLimits
from mlx_referee.compare.checks.servers.yardstick import Rounding
from mlx_referee.completions import EngineSetup, SamplerSettings

_REPLY = 12
_ROOM = 64
_LARGE_BATCH = 40
"""llama.cpp prefills fewer than 32 tokens with the very sums by which it decodes."""
_TOOL = {
    "type": "function",
    "function": {
        "name": "opening_hours",
        "description": "Say when a place is open.",
        "parameters": {"type": "object", "properties": {"place": {"type": "string"}}},
    },
}
_FILTERS = (
    (SamplerSettings(temperature=4.0, top_k=3), 48),
    (SamplerSettings(temperature=1.0, top_p=0.6), 48),
    (SamplerSettings(temperature=1.0, top_p=0.05), 12),  # its edge shows even if no token is likely
    (SamplerSettings(temperature=1.0, min_p=0.2), 24),
)


class ServerCases:
    def __init__(self, prompts: ServerPrompts, shape: ModelShape, seed: int) -> None:
        self._prompts = prompts
        self._text = prompts.text
        self._shape = shape
        self._seed = seed

    def yardstick(self, base: Rounding, head: Rounding, *, share_a_setup: bool) -> AnyCase:
        return replies.PrefilledAnewCase(
            check=names.DECODE,
            subject=THE_MODEL,
            exchange=self._exchange((Ask("A", 6, _REPLY), Ask("B", _LARGE_BATCH, _REPLY))),
            base_rounding=base,
            head_rounding=head,
            share_a_setup=share_a_setup,
        )

    def against_base(
        self, limits: ReplyLimits, check: str, *lengths: int, seeded: bool = False
    ) -> AnyCase:
        asks = tuple(
            Ask(chr(ord("A") + number), min(length, self._shape.context - _ROOM), _REPLY)
            for number, length in enumerate(lengths)
        )
        exchange = self._exchange(asks, by_text=limits.by_text, seeded=seeded)
        if limits.by_text and len(asks) == 1:  # one reply can part only once, which a tie explains
            others = tuple(Ask(name, 4, _REPLY, follows="A", drops=_REPLY) for name in "BCD")
            exchange = self._exchange(
                asks, others, by_text=True, prefix_cache="memory", seeded=seeded
            )
        return replies.SameRepliesCase(
            check=check, subject=THE_MODEL, exchange=exchange, limits=limits
        )

    def of_paths(self, limits: ReplyLimits, longest: int, running: int) -> Iterator[AnyCase]:
        """`running` is the length of the reply that others join."""
        uneven = (
            Ask("A", 40, min(max(running, 2 * _REPLY), self._shape.context - _ROOM)),
            Ask("B", 14, 8),
            Ask("C", 5, _REPLY, joins_after=8),
            Ask("D", 22, 8, joins_after=14),
        )
        yield self._path(limits, names.BATCH, uneven, batched=True)
        yield self._after_a_prefix(limits, longest, seeded=False)
        turns = ((Ask("A", 64, 2),), (Ask("B", 4, 1, follows="A"),))
        exchange = self._exchange(*turns, by_text=True, prefix_cache="memory")
        yield replies.CachedPrefixCase(check=names.REUSE, subject=THE_MODEL, exchange=exchange)

    def of_memory(self) -> AnyCase:
        asks = tuple(Ask(name, 6, 2) for name in "ABCD")
        exchange = self._exchange(asks, by_text=True)
        return replies.ServerMemoryCase(check=names.MEMORY, subject=THE_MODEL, exchange=exchange)

    def of_templates(self, limits: ReplyLimits) -> Iterator[AnyCase]:
        common: dict[str, Any] = {"check": "prompt", "subject": THE_MODEL, "limits": limits}
        chats = self._prompts.chats
        for chat in chats:
            yield behaviour.TemplateCase(messages=chat.messages, our_text=chat.text, **common)
        for chat in chats[:1]:
            yield behaviour.TemplateCase(messages=chat.messages, tools=[_TOOL], **common)

    def of_text(self, *, by_text: bool) -> Iterator[AnyCase]:
        prompts = self._prompts
        common: dict[str, Any] = {"subject": THE_MODEL, "prompt": prompts.counting}
        yield behaviour.StreamedTextCase(
            check="text",
            subject=THE_MODEL,
            prompt=prompts.mixed,
            decode=prompts.decode,
            special_tokens=prompts.special_tokens,
            by_text=by_text,
        )
        yield behaviour.LengthLimitCase(check="stopping", **common)
        yield behaviour.StopStringCase(check="stopping", **common)
        for end, prompt in prompts.leading_to_ends.items():
            yield behaviour.EndTokenCase(
                check="stopping", subject=THE_MODEL, prompt=prompt, end_token=end
            )
        yield behaviour.RepetitionCase(check=names.PENALTIES, by_text=by_text, **common)
        yield behaviour.BiasCase(
            check=names.PENALTIES, token=prompts.common_token, word=prompts.common_word, **common
        )

    def of_seeded_requests(self, limits: ReplyLimits, check: str, longest: int) -> list[AnyCase]:
        """`check` is that of the long prompt."""
        penalty = behaviour.RepetitionCase(
            check=names.PENALTIES,
            subject=THE_MODEL,
            prompt=self._prompts.counting,
            by_text=limits.by_text,
            seeded=True,
        )
        long_prompt = self.against_base(limits, check, longest, seeded=True)
        return [long_prompt, self._after_a_prefix(limits, longest, seeded=True), penalty]

    def of_filters(self) -> Iterator[AnyCase]:
        for number, (sampling, draws) in enumerate(_FILTERS):
            yield FilterCase(
                check=names.SAMPLER,
                subject=THE_MODEL,
                prompt=(*self._text.prefix, *self._text.passage([self._seed, number], 8)),
                sampling=sampling,
                draws=draws,
            )

    def _after_a_prefix(self, limits: ReplyLimits, longest: int, *, seeded: bool) -> AnyCase:
        window = self._shape.window
        tokens = window + 24 if window and window + 24 <= longest else 48
        first = (Ask("A", tokens, 6),)
        later = (Ask("B", 9, _REPLY, follows="A"), Ask("C", 6, _REPLY, follows="A", drops=20))
        return self._path(limits, names.PREFIX, first, later, prefix_cache="memory", seeded=seeded)

    def _path(self, limits: ReplyLimits, check: str, *rounds: Round, **setup: Any) -> AnyCase:
        exchange = self._exchange(*rounds, by_text=limits.by_text, **setup)
        return replies.OwnPathCase(check=check, subject=THE_MODEL, exchange=exchange, limits=limits)

    def _exchange(self, *rounds: Round, by_text: bool = False, **setup: Any) -> Exchange:
        return Exchange(
            rounds=rounds,
            setup=EngineSetup(**setup),
            vocabulary=self._shape.vocabulary,
            seed=self._seed,
            text=self._text,
            logprobs=not by_text,
        )
