"""The prompts of a server's cases, in the model's own tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlx_referee.compare.checks.exchanges import NaturalText
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.excerpts import CHARACTERS_A_TOKEN, excerpt
from mlx_referee.measure.tokenizer import open_tokenizer

Tokens = tuple[int, ...]

LONG_PROMPT = 2200
"""It is past 2,048, where llama-server and mlx-lm begin a second step of prefill."""
_TEXTS = 16
_MIXED = "we wait at the mill, é 日本 🙂 and sing\n" * 3 + "we wait"
_COUNTING = "one two three four " * 3 + "one two"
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


class RenderedChat(NamedTuple):
    messages: Sequence[dict[str, Any]]
    text: str
    """What the model's own template makes of them. It is empty if there is none."""


@dataclass(frozen=True, kw_only=True)
class ServerPrompts:
    """`mixed` and `counting` repeat themselves, so that their replies are far from any tie."""

    text: NaturalText
    chats: Sequence[RenderedChat]
    mixed: Tokens
    counting: Tokens
    leading_to_ends: dict[int, Tokens]
    """For each end token, a prompt after which the model is likely to write it."""
    common_token: int
    common_word: str
    special_tokens: frozenset[int]
    decode: Callable[[Tokens], str]


def read_prompts(bench: Bench, prose: Sequence[str]) -> ServerPrompts:
    def decode(tokens: Tokens) -> str:
        with open_tokenizer(bench) as tokenizer:
            return tokenizer.decode([tokens])[0]

    openings = [excerpt(text, 0, CHARACTERS_A_TOKEN * LONG_PROMPT) for text in prose[:_TEXTS]]
    wanted = [_MIXED, _COUNTING, "Yes.", " the", "\n\n".join(openings)]
    with open_tokenizer(bench) as tokenizer:
        prefix, mixed, counting, answer, word, text = tokenizer.encode_quickly(wanted)
        rendered = tokenizer.decode([each[len(prefix) :] for each in tokenizer.converse(_CHATS)])
        (common_word,) = tokenizer.decode([word[-1:]])
        ends = tokenizer.stop_tokens()[:2]
        special_tokens = tokenizer.special_tokens()
    return ServerPrompts(
        text=NaturalText(prefix=tuple(prefix), tokens=tuple(text)),
        chats=[
            RenderedChat(messages, "" if chat.endswith(_PLAIN_CHAT_ENDING) else chat)
            for messages, chat in zip(_CHATS, rendered, strict=True)
            if chat  # or else the template refuses such a chat
        ],
        mixed=(*prefix, *mixed),
        counting=(*prefix, *counting),
        leading_to_ends={end: (*prefix, *(*answer, end) * 4, *answer) for end in ends},
        common_token=word[-1],
        common_word=common_word,
        special_tokens=special_tokens,
        decode=decode,
    )
