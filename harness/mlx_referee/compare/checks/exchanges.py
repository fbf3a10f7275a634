"""An exchange: a few rounds of requests of seeded random tokens, and how to make it smaller."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Literal, Self

import numpy as np

from mlx_referee.compare.checks.checked_side import CheckedSide, CheckSubject
from mlx_referee.completions import CompletionRequest, EngineSetup
from mlx_referee.measure.drivers.completions.client import Reply

_SHOWN_TOKENS = 12


@dataclass(frozen=True)
class Ask:
    """A request. Its prompt has `tokens` new ones, after those of any request that it `follows`."""

    name: str
    tokens: int
    writes: int
    follows: str | None = None
    drops: int = 0
    """How many tokens are cut from the end of that request's prompt and reply."""
    joins_after: int = 0
    leaves_after: int | None = None
    withdrawn_at: int | None = None
    checkpoint_at: int | None = None
    reuses: Literal["all", "nothing"] | None = None
    """What it must find in the cache of the request that it follows, if that is certain."""


Round = tuple[Ask, ...]


@dataclass(frozen=True, kw_only=True)
class NaturalText:
    """For a side that takes only text, in which it would not find random tokens again."""

    prefix: tuple[int, ...]
    """What the tokenizer puts before any text."""
    tokens: tuple[int, ...]

    def passage(self, seed: list[int], count: int) -> tuple[int, ...]:
        start = int(np.random.default_rng(seed).integers(len(self.tokens)))
        return tuple(islice(cycle(self.tokens), start, start + count))


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """A round starts when the one before has ended."""

    rounds: tuple[Round, ...]
    setup: EngineSetup
    vocabulary: int
    seed: int
    variant: int = 0
    scripted: bool = False
    """Whether the replies are seeded too, so that both sides write the same. Else it is greedy."""
    text: NaturalText | None = None
    """Where its tokens come from, if they are not random."""
    logprobs: bool = True

    @property
    def asks(self) -> list[Ask]:
        return [ask for each in self.rounds for ask in each]

    def run(self, side: CheckedSide, subject: CheckSubject) -> dict[str, Reply]:
        """Return each request's reply by its name."""
        replies: dict[str, Reply] = {}
        for number, asks in enumerate(self.rounds):
            requests = [self._request(ask, replies) for ask in asks]
            found = side.complete(subject, None if number else self.setup, requests)
            replies.update(zip((ask.name for ask in asks), found, strict=True))
        return replies

    def lengths(self) -> dict[str, int]:
        """Return the number of tokens in each request's prompt and reply."""
        lengths: dict[str, int] = {}
        for ask in self.asks:
            earlier = lengths[ask.follows] - ask.drops if ask.follows else 0
            lengths[ask.name] = earlier + ask.tokens + (ask.leaves_after or ask.writes)
        return lengths

    def describe(self) -> str:
        lines = []
        if settings := self.setup.describe():
            lines.append(settings)
        for number, asks in enumerate(self.rounds):
            lines += [("Then " if number else "") + self._describe(ask) for ask in asks]
        return "\n".join(lines)

    def with_other_tokens(self) -> Iterator[Self]:
        return (replace(self, variant=self.variant + step) for step in (1, 2))

    def smaller(self) -> Iterator[Self]:
        """Leave out a request, or else shorten one."""
        asks = self.asks
        followed = {ask.follows for ask in asks}
        for ask in reversed(asks):
            if len(asks) > 1 and ask.name not in followed:
                yield self._with(ask, None)
        for ask in asks:
            for shorter in _shortened(ask):
                exchange = self._with(ask, shorter)
                if exchange._keeps_a_token_of_each():
                    yield exchange

    def _keeps_a_token_of_each(self) -> bool:
        lengths = self.lengths()
        return all(lengths[ask.follows] > ask.drops for ask in self.asks if ask.follows)

    def _with(self, old: Ask, new: Ask | None) -> Self:
        rounds = []
        for asks in self.rounds:
            changed = (new if ask is old else ask for ask in asks)
            if kept := tuple(ask for ask in changed if ask):
                rounds.append(kept)
        return replace(self, rounds=tuple(rounds))

    def _request(self, ask: Ask, replies: Mapping[str, Reply]) -> CompletionRequest:
        earlier = self.text.prefix if self.text else ()
        if ask.follows:
            whole = replies[ask.follows].request.tokens + replies[ask.follows].tokens
            earlier = whole[: len(whole) - ask.drops]
        return CompletionRequest(
            tokens=earlier + self._drawn(ask.name, ask.tokens),
            max_tokens=ask.writes,
            script=self._drawn(f"after {ask.name}", ask.writes) if self.scripted else (),
            logprobs=self.logprobs,
            joins_after=ask.joins_after,
            leaves_after=ask.leaves_after,
            withdrawn_at=ask.withdrawn_at,
            checkpoint_at=ask.checkpoint_at,
        )

    def _drawn(self, name: str, count: int) -> tuple[int, ...]:
        seed = [self.seed, self.variant, *name.encode()]
        if self.text:
            return self.text.passage(seed, count)
        return random_tokens(seed, count, self.vocabulary)

    def _describe(self, ask: Ask) -> str:
        prompt = describe_tokens(self._drawn(ask.name, ask.tokens))
        if self.text:
            prompt = f"{ask.tokens:,} tokens of text"
        if ask.follows:
            cut = f" less the last {ask.drops}" if ask.drops else ""
            more = f", and {prompt}" if ask.tokens else ""
            prompt = f"the prompt and reply of {ask.follows}{cut}{more}"
        how = "given" if self.scripted else "greedy"
        parts = [f"{ask.name}: {prompt}", f"{ask.writes} {how} out"]
        if ask.joins_after:
            parts.append(f"joins after step {ask.joins_after}")
        if ask.leaves_after:
            parts.append(f"cancelled after {ask.leaves_after}")
        if ask.withdrawn_at:
            parts.append(f"cancelled before step {ask.withdrawn_at + 1}")
        if ask.checkpoint_at:
            parts.append(f"its first {ask.checkpoint_at} are cached on their own")
        return "; ".join(parts)


def random_tokens(seed: list[int], count: int, vocabulary: int) -> tuple[int, ...]:
    """The third is always 0, since that is what batches are padded with."""
    tokens = np.random.default_rng(seed).integers(vocabulary, size=count)
    tokens[2:3] = 0
    return tuple(tokens.tolist())


def describe_tokens(tokens: tuple[int, ...]) -> str:
    if len(tokens) <= _SHOWN_TOKENS:
        return f"the tokens {list(tokens)}"
    return f"{len(tokens):,} random tokens"


def shorter_counts(count: int, least: int = 1) -> list[int]:
    """Return some counts under `count`, from far under it to just under it."""
    counts = {least, count // 4, count // 2, count * 3 // 4, count * 7 // 8, count - 1}
    return sorted(each for each in counts if least <= each < count)


def _shortened(ask: Ask) -> Iterator[Ask]:
    for writes in shorter_counts(ask.writes, least=(ask.leaves_after or 0) + 1):
        yield replace(ask, writes=writes)
    for tokens in shorter_counts(ask.tokens, least=(ask.checkpoint_at or 0) + 1):
        yield replace(ask, tokens=tokens)
