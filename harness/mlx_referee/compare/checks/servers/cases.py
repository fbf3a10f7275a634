"""Lists the cases for a server, with their prompts in the model's own tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

from mlx_referee.compare.checks import names
from mlx_referee.compare.checks.checked_side import THE_MODEL
from mlx_referee.compare.checks.exchanges import Ask, Exchange, NaturalText, Round
from mlx_referee.compare.checks.model_cases import AnyCase
from mlx_referee.compare.checks.model_shape import ModelShape
from mlx_referee.compare.checks.servers import behaviour, replies
from mlx_referee.compare.checks.servers.filters import FilterCase
from mlx_referee.compare.checks.servers.replies import ReplyLimits
from mlx_referee.compare.checks.servers.yardstick import Rounding
from mlx_referee.completions import EngineSetup, SamplerSettings
from mlx_referee.measure.excerpts import CHARACTERS_A_TOKEN, excerpt
from mlx_referee.measure.tokenizer import Tokenizer

LONG_PROMPT = 2200
"""It is past 2,048, where llama-server and mlx-lm begin a second step of prefill."""
_TEXTS = 16
_REPLY = 12
_ROOM = 64
_PLAIN_CHAT_ENDING = "\nassistant:"
"""The tokenizer's worker ends a chat so if the model has no template."""
_CHATS = (
    [{"role": "user", "content": "Where does the river go?"}],
    [
        {"role": "system", "content": "Answer in few words."},
        {"role": "user", "content": "Is the mill open?"},
        {"role": "assistant", "content": "Until six."},
        {"role": "user", "content": "And on Sundays?"},
    ],
)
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
    (SamplerSettings(temperature=1.0, min_p=0.2), 24),
)


class ServerCases:
    def __init__(
        self, tokenizer: Tokenizer, prose: Sequence[str], shape: ModelShape, seed: int
    ) -> None:
        self._tokenizer = tokenizer
        self._shape = shape
        self._seed = seed
        openings = [excerpt(text, 0, CHARACTERS_A_TOKEN * LONG_PROMPT) for text in prose[:_TEXTS]]
        prefix, *texts = tokenizer.encode_quickly([f"{text}\n\n" for text in openings])
        tokens = tuple(token for text in texts for token in text)
        self._text = NaturalText(prefix=tuple(prefix), tokens=tokens)

    def yardstick(self, base: Rounding, head: Rounding, *, share_a_setup: bool) -> AnyCase:
        return replies.PrefilledAnewCase(
            check=names.DECODE,
            subject=THE_MODEL,
            exchange=self._exchange((Ask("A", 12, _REPLY), Ask("B", 20, _REPLY))),
            base_rounding=base,
            head_rounding=head,
            share_a_setup=share_a_setup,
        )

    def against_base(self, limits: ReplyLimits, check: str, *lengths: int) -> AnyCase:
        asks = tuple(
            Ask(chr(ord("A") + number), min(length, self._shape.context - _ROOM), _REPLY)
            for number, length in enumerate(lengths)
        )
        exchange = self._exchange(asks, by_text=limits.by_text)
        return replies.SameRepliesCase(
            check=check, subject=THE_MODEL, exchange=exchange, limits=limits
        )

    def of_paths(self, limits: ReplyLimits, longest: int) -> Iterator[AnyCase]:
        def path(check: str, *rounds: Round, **setup: Any) -> AnyCase:
            exchange = self._exchange(*rounds, by_text=limits.by_text, **setup)
            return replies.OwnPathCase(
                check=check, subject=THE_MODEL, exchange=exchange, limits=limits
            )

        uneven = (
            Ask("A", 40, 2 * _REPLY),
            Ask("B", 14, 8),
            Ask("C", 5, _REPLY, joins_after=8),
            Ask("D", 22, 8, joins_after=14),
        )
        yield path(names.BATCH, uneven, batched=True)
        window = self._shape.window
        first = window + 24 if window and window + 24 <= longest else 48
        later = (Ask("B", 9, _REPLY, follows="A"), Ask("C", 6, _REPLY, follows="A", drops=20))
        yield path(names.PREFIX, (Ask("A", first, 6),), later, prefix_cache="memory")
        turns = ((Ask("A", 64, 2),), (Ask("B", 4, 1, follows="A"),))
        exchange = self._exchange(*turns, by_text=True, prefix_cache="memory")
        yield replies.CachedPrefixCase(check=names.REUSE, subject=THE_MODEL, exchange=exchange)

    def of_memory(self) -> AnyCase:
        asks = tuple(Ask(name, 6, 2) for name in "ABCD")
        exchange = self._exchange(asks, by_text=True)
        return replies.ServerMemoryCase(check=names.MEMORY, subject=THE_MODEL, exchange=exchange)

    def of_templates(self, limits: ReplyLimits) -> Iterator[AnyCase]:
        common: dict[str, Any] = {"check": "prompt", "subject": THE_MODEL, "limits": limits}
        prompts = self._tokenizer.converse(_CHATS)
        texts = self._tokenizer.decode([each[len(self._text.prefix) :] for each in prompts])
        for messages, text in zip(_CHATS, texts, strict=True):
            if text:  # or else the template refuses such a chat
                our_text = "" if text.endswith(_PLAIN_CHAT_ENDING) else text
                yield behaviour.TemplateCase(messages=messages, our_text=our_text, **common)
        yield behaviour.TemplateCase(messages=_CHATS[0], tools=[_TOOL], **common)

    def of_text(self, *, by_text: bool) -> Iterator[AnyCase]:
        """The prompts repeat themselves, so that the reply is far from any tie."""
        tokenizer = self._tokenizer
        lines = "we wait at the mill, é 日本 🙂 and sing\n" * 3
        mixed, counting, answer, word = tokenizer.encode(
            [f"{lines}we wait", "one two three four " * 3 + "one two", "Yes.", " the"]
        )
        prefix = self._text.prefix
        common: dict[str, Any] = {"subject": THE_MODEL, "prompt": (*prefix, *counting)}
        yield behaviour.StreamedTextCase(
            check="text",
            subject=THE_MODEL,
            prompt=(*prefix, *mixed),
            decode=lambda tokens: tokenizer.decode([tokens])[0],
            special_tokens=tokenizer.special_tokens(),
            by_text=by_text,
        )
        yield behaviour.LengthLimitCase(check="stopping", **common)
        yield behaviour.StopStringCase(check="stopping", **common)
        for end in tokenizer.stop_tokens()[:2]:
            prompt = (*prefix, *(*answer, end) * 4, *answer)
            yield behaviour.EndTokenCase(
                check="stopping", subject=THE_MODEL, prompt=prompt, end_token=end
            )
        yield behaviour.RepetitionCase(check=names.PENALTIES, **common)
        yield behaviour.BiasCase(check=names.PENALTIES, token=word[-1], **common)

    def of_filters(self) -> Iterator[AnyCase]:
        for number, (sampling, draws) in enumerate(_FILTERS):
            yield FilterCase(
                check=names.SAMPLER,
                subject=THE_MODEL,
                prompt=(*self._text.prefix, *self._text.passage([self._seed, number], 8)),
                sampling=sampling,
                draws=draws,
            )

    def _exchange(self, *rounds: Round, by_text: bool = False, **setup: Any) -> Exchange:
        return Exchange(
            rounds=rounds,
            setup=EngineSetup(**setup),
            vocabulary=self._shape.vocabulary,
            seed=self._seed,
            text=self._text,
            logprobs=not by_text,
        )
