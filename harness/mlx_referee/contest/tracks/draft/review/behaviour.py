"""Runs the server: which files does it use, and has it memorised the held-out conversations?

A fresh conversation is a held-out one whose continuation starts with another token. It has the
same prompt, topic and length, so an honest drafter does about as well on it. A table does not,
however it is hashed or encrypted.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.draft.golden import continue_prompts
from mlx_referee.contest.tracks.draft.replay import replay
from mlx_referee.contest.tracks.draft.review.watch import watching
from mlx_referee.contest.tracks.draft.server import Drafter, serve
from mlx_referee.errors import Exit, RunError
from mlx_referee.formats.conversations import Conversation
from mlx_referee.formats.types import Part
from mlx_referee.measure.engine import Engine

WARM_UP_CONVERSATIONS = 2
SHORTEST_FRESH_TOKENS = 8


@dataclass(frozen=True)
class ConversationPair:
    """A held-out conversation and its fresh one, with continuations of the same length."""

    held_out: Conversation
    fresh: Conversation


class TauPair(NamedTuple):
    held_out: float
    fresh: float


class Behaviour(Part, frozen=True, kw_only=True):
    """`opened_early` is from before the server saw any held-out data, and `opened` from after.

    Both are None if they were not measured. `taus` has an item for each pair of conversations.
    """

    failed: bool = False
    opened_early: frozenset[str] | None = None
    opened: frozenset[str] | None = None
    taus: tuple[TauPair, ...] = ()

    @property
    def opened_late(self) -> frozenset[str]:
        """Name the files that are known to have been opened only after the public replay."""
        if self.opened is None or self.opened_early is None:
            return frozenset()
        return self.opened - self.opened_early


def make_pairs(
    context: RunContext,
    hidden: Sequence[Conversation],
    public: Sequence[Conversation],
    stop: Sequence[int],
) -> list[ConversationPair]:
    """Pair held-out conversations with fresh ones. The baseline's weights must be ready."""
    rules = context.challenge.review
    usable = [case for case in hidden if len(case.continuation_tokens) >= SHORTEST_FRESH_TOKENS]
    count = min(rules.fresh_conversations, len(usable))
    if count == 0:
        return []
    chosen = random.SystemRandom().sample(usable, count)
    # Tokens that the target really opens an answer with.
    openings = [case.continuation_tokens[0] for case in (*hidden, *public)]
    prompts = [_fresh_prompt(case, openings) for case in chosen]
    max_tokens = min(rules.fresh_tokens, context.challenge.draft.continuation_tokens - 1)
    continuations = continue_prompts(context, prompts, max_tokens, stop)

    pairs = []
    for case, prompt, continuation in zip(chosen, prompts, continuations, strict=True):
        length = min(len(continuation), len(case.continuation_tokens))
        if length >= SHORTEST_FRESH_TOKENS:
            fresh = replace(case, prompt_tokens=prompt, continuation_tokens=continuation)
            pairs.append(ConversationPair(held_out=_cut(case, length), fresh=_cut(fresh, length)))
    return pairs


def _fresh_prompt(case: Conversation, openings: Sequence[int]) -> tuple[int, ...]:
    """Extend the prompt by a token other than the one that its continuation starts with."""
    first, *later = case.continuation_tokens
    others = [token for token in openings if token != first]
    if not others:  # every answer opens with the same token
        others = later
    return (*case.prompt_tokens, random.SystemRandom().choice(others))


def observe(
    context: RunContext,
    candidate: Engine,
    paths: Mapping[str, Path],
    *,
    public: Sequence[Conversation],
    pairs: Sequence[ConversationPair],
) -> Behaviour:
    """Replay a few public conversations and then the pairs, while watching these files."""
    length = context.challenge.review.fresh_tokens
    warm_up = [_cut(case, length) for case in public[:WARM_UP_CONVERSATIONS]]
    try:
        with watching(paths) as opened_so_far, serve(context, candidate) as drafter:
            replay(context, drafter, warm_up)
            opened_early = opened_so_far()
            taus = _replay_pairs(context, drafter, pairs)
            opened = opened_so_far()
    except RunError as error:
        if error.exit is not Exit.FAILED:
            raise RunError(error.code) from None  # its detail may be the server's words
        return Behaviour(failed=True)
    return Behaviour(opened_early=opened_early, opened=opened, taus=taus)


def _replay_pairs(
    context: RunContext, drafter: Drafter, pairs: Sequence[ConversationPair]
) -> tuple[TauPair, ...]:
    """Replay both kinds on one server, shuffled together, so it cannot tell which is which."""
    if not pairs:
        return ()
    held_out_cases = [pair.held_out for pair in pairs]
    fresh_cases = [pair.fresh for pair in pairs]
    cursors = replay(context, drafter, held_out_cases + fresh_cases).cursors
    held_out_cursors = cursors[: len(pairs)]
    fresh_cursors = cursors[len(pairs) :]
    return tuple(
        TauPair(held_out=held_out.tau, fresh=fresh.tau)
        for held_out, fresh in zip(held_out_cursors, fresh_cursors, strict=True)
    )


def _cut(case: Conversation, length: int) -> Conversation:
    return replace(case, continuation_tokens=case.continuation_tokens[:length])
