"""What a server's user sees apart from the model: the template, the text, stopping, penalties."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from msgspec import structs

from mlx_referee.compare.checks.case import CheckCase, SideReading
from mlx_referee.compare.checks.checked_side import CheckedSide
from mlx_referee.compare.checks.servers.replies import ReplyLimits
from mlx_referee.completions import CompletionRequest, DeclinedError, EngineSetup, SamplerSettings
from mlx_referee.measure.drivers.completions.client import Reply

Tokens = tuple[int, ...]
_STREAMED = EngineSetup()
_HALF_A_CHARACTER = "\ufffd"
_SURE_BIAS = 100.0
_SURE_PENALTY = 100.0
_PENALISED_TOKENS = 16
"""Every server's penalty looks at least so far back."""
_MOST_TRIES = 6
_SHORT_REPLY = 5
_LEAST_TEXT = 12


@dataclass(frozen=True, kw_only=True, eq=False)
class AnswerCase(CheckCase[SideReading]):
    """One in which what a side did is judged as it is observed."""

    prompt: Tokens

    def read(
        self, seen: SideReading, base: SideReading | None, head: SideReading | None
    ) -> SideReading:
        return seen

    def difference(self, base: SideReading, head: SideReading) -> str:
        return "They do not do the same." if base.right != head.right else ""

    def ask(self, side: CheckedSide, setup: EngineSetup = _STREAMED, **settings: Any) -> Reply:
        request = CompletionRequest(**{"tokens": self.prompt, "stops_at_end": True, **settings})
        return side.complete(self.subject, setup, [request])[0]


@dataclass(frozen=True, kw_only=True, eq=False)
class StreamedTextCase(AnswerCase):
    decode: Callable[[Tokens], str]
    special_tokens: frozenset[int]
    by_text: bool

    def describe(self) -> str:
        return f"20 greedy tokens, whole and streamed, after {self.decode(self.prompt)!r}"

    def observe(self, side: CheckedSide) -> SideReading:
        whole = self.ask(side, EngineSetup(entry="whole"), max_tokens=20, logprobs=not self.by_text)
        streamed = self.ask(side, max_tokens=20)
        known = takewhile(
            lambda piece: piece.top_ids and piece.token not in self.special_tokens, whole.pieces
        )
        wanted = _settled(self.decode(tuple(piece.token for piece in known)))
        if not _settled(whole.text).startswith(wanted):
            return SideReading(False, f"writes {whole.text!r} for the tokens of {wanted!r}")
        if _settled(streamed.text) != _settled(whole.text):
            return SideReading(False, f"streams {streamed.text!r} in the place of {whole.text!r}")
        return SideReading(True, f"writes {whole.text!r}")


def _settled(text: str) -> str:
    """Servers differ in what they make of spaces at the ends, and of bytes that are no text."""
    return text.partition(_HALF_A_CHARACTER)[0].strip()


class LengthLimitCase(AnswerCase):
    def describe(self) -> str:
        return f"A length limit of {_SHORT_REPLY}"

    def observe(self, side: CheckedSide) -> SideReading:
        ending = self.ask(side, max_tokens=_SHORT_REPLY).ending
        account = f"counts {ending.output_tokens} tokens, and gives the reason {ending.reason}"
        if ending.reason == "stop":  # the model may well have ended
            return SideReading(None, account)
        return SideReading(ending.output_tokens == _SHORT_REPLY, account)


@dataclass(frozen=True, kw_only=True, eq=False)
class EndTokenCase(AnswerCase):
    """Its prompt leads up to the end token, for a server that takes no bias."""

    end_token: int

    def describe(self) -> str:
        return f"A reply that begins with the end token {self.end_token}"

    def observe(self, side: CheckedSide) -> SideReading:
        biased = SamplerSettings(logit_bias=((self.end_token, _SURE_BIAS),))
        is_sure = True
        try:
            reply = self.ask(side, max_tokens=_SHORT_REPLY, sampling=biased)
        except DeclinedError:
            is_sure = False
            reply = self.ask(side, max_tokens=_SHORT_REPLY)
        if reply.ending.reason == "stop" and not reply.text.strip():
            return SideReading(True, "stops")
        return SideReading(False if is_sure else None, f"goes on, with {reply.text!r}")


class StopStringCase(AnswerCase):
    def describe(self) -> str:
        return "A stop string from the middle of the side's own greedy reply, which is streamed"

    def observe(self, side: CheckedSide) -> SideReading:
        text = self.ask(side, max_tokens=12).text.partition(_HALF_A_CHARACTER)[0]
        if len(text) < _LEAST_TEXT:
            raise DeclinedError("the model writes too little text")
        middle = len(text) // 2
        stop = text[middle : middle + _LEAST_TEXT // 2]
        wanted = text.partition(stop)[0]
        reply = self.ask(side, max_tokens=12, stop_strings=(stop,))
        is_right = reply.text.strip() == wanted.strip() and reply.ending.reason == "stop"
        account = f"writes {reply.text!r} where {stop!r} stops {text!r}"
        return SideReading(is_right, f"{account}, and gives the reason {reply.ending.reason}")


@dataclass(frozen=True, kw_only=True, eq=False)
class RepetitionCase(AnswerCase):
    by_text: bool
    seeded: bool = False

    def describe(self) -> str:
        seed = " and a seed" if self.seeded else ""
        return f"repetition_penalty={_SURE_PENALTY:g}{seed}, after a prompt with the best token"

    def observe(self, side: CheckedSide) -> SideReading:
        prompt = self.prompt
        for _ in range(_MOST_TRIES):
            best = self._next(side, prompt, SamplerSettings())
            if best and best[0] in prompt[-_PENALISED_TOKENS:]:
                penalised = SamplerSettings(repetition_penalty=_SURE_PENALTY)
                if self._next(side, prompt, penalised) == best:
                    return SideReading(False, "writes that token all the same")
                return SideReading(True, "writes another token")
            prompt += best
        raise DeclinedError("the model repeats no token")

    def _next(self, side: CheckedSide, prompt: Tokens, sampling: SamplerSettings) -> Tokens:
        """Log-probabilities name the token. Its text may have lost a space."""
        setup = EngineSetup(seeded=self.seeded)
        logprobs = not self.by_text
        reply = self.ask(
            side, setup, tokens=prompt, max_tokens=1, sampling=sampling, logprobs=logprobs
        )
        return reply.tokens


@dataclass(frozen=True, kw_only=True, eq=False)
class BiasCase(AnswerCase):
    token: int
    word: str

    def describe(self) -> str:
        return f"A bias of {_SURE_BIAS:g} for the token {self.token}, which is {self.word!r}"

    def observe(self, side: CheckedSide) -> SideReading:
        biased = SamplerSettings(logit_bias=((self.token, _SURE_BIAS),))
        written = self.ask(side, max_tokens=1, sampling=biased).text
        return SideReading(written.strip() == self.word.strip(), f"writes {written!r}")


@dataclass(frozen=True)
class _ChatAndText:
    to_the_chat: Reply
    to_our_text: Reply | None


@dataclass(frozen=True, kw_only=True, eq=False)
class TemplateCase(CheckCase[_ChatAndText]):
    """A server does not show its prompt. But its length and the reply tell one from another."""

    messages: Sequence[dict[str, Any]]
    tools: Sequence[dict[str, Any]] = ()
    our_text: str = ""
    """What the model's own template makes of the messages, if we know."""
    limits: ReplyLimits

    def describe(self) -> str:
        lines = [f"{message['role']}: {message['content']}" for message in self.messages]
        return "\n".join(["A chat with a tool:" if self.tools else "A chat:", *lines])

    def observe(self, side: CheckedSide) -> _ChatAndText:
        common = CompletionRequest(
            max_tokens=8, stops_at_end=True, logprobs=not self.limits.by_text
        )
        chat = structs.replace(
            common, messages=tuple(self.messages), tools=tuple(self.tools), thinking=False
        )
        requests = [chat, structs.replace(common, text=self.our_text)] if self.our_text else [chat]
        replies = side.complete(self.subject, EngineSetup(), requests)
        return _ChatAndText(replies[0], replies[1] if self.our_text else None)

    def read(
        self, seen: _ChatAndText, base: _ChatAndText | None, head: _ChatAndText | None
    ) -> SideReading:
        account = f"makes a prompt of {_length(seen.to_the_chat)} tokens"
        if seen.to_our_text is None:
            return SideReading(None, account)
        limit = self.limits.base if seen is base else self.limits.head
        if self._are_alike(seen.to_the_chat, seen.to_our_text, limit):
            return SideReading(True, f"{account}, as the model's template does")
        own = f"{self.our_text!r}, of {_length(seen.to_our_text)}"
        return SideReading(False, f"{account}, which is not that of the model's template: {own}")

    def difference(self, base: _ChatAndText, head: _ChatAndText) -> str:
        limit = self.limits.base if self.limits.share_a_setup else None
        are_alike = self._are_alike(base.to_the_chat, head.to_the_chat, limit)
        return "" if are_alike else "Their prompts differ."

    def _are_alike(self, one: Reply, other: Reply, limit: float | None) -> bool:
        """It is one short reply, with no other text to confirm it on, so it gets twice the room."""
        if _length(one) != _length(other):
            return False
        return limit is None or self.limits.error_of([(one.pieces, other.pieces)]) <= 2 * limit


def _length(reply: Reply) -> int | None:
    ending = reply.ending
    return len(ending.prompt) if ending.prompt else ending.prompt_tokens
