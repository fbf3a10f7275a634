"""Runs the server: which files does it use, and does it know the held-out conversations by heart?

A fresh conversation is a held-out one that takes another turn at its first token. It has the same
prompt, topic and length, so an honest drafter does about as well on it. A table does not, however
it is hashed or encrypted.
"""

import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec.structs import replace

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.draft.golden import continue_prompts
from mlx_referee.contest.tracks.draft.replay import replay
from mlx_referee.contest.tracks.draft.server import serve
from mlx_referee.errors import Exit, RunError
from mlx_referee.formats.conversations import Conversation
from mlx_referee.formats.types import Part
from mlx_referee.measure.engine import Engine

PUBLIC_CONVERSATIONS, SHORTEST_FRESH = 2, 8
Pair = tuple[Conversation, Conversation]


class Behaviour(Part, frozen=True, kw_only=True):
    """`opened_early` is from before the server saw any held-out data, and `opened` from after.

    Both are None if they were not measured. `taus` has a held-out and a fresh one for each pair.
    """

    failed: bool = False
    opened_early: frozenset[str] | None = None
    opened: frozenset[str] | None = None
    taus: tuple[tuple[float, float], ...] = ()


def make_pairs(
    context: RunContext,
    hidden: Sequence[Conversation],
    public: Sequence[Conversation],
    stop: Sequence[int],
) -> list[Pair]:
    """Pair held-out conversations with fresh ones. The baseline's weights must be ready."""
    rules, chance = context.challenge.review, random.SystemRandom()
    # Tokens that the target really opens an answer with.
    openings = [case.continuation_tokens[0] for case in (*hidden, *public)]
    usable = [case for case in hidden if len(case.continuation_tokens) >= SHORTEST_FRESH]
    chosen = chance.sample(usable, min(rules.fresh_conversations, len(usable)))
    prompts = []
    for case in chosen:
        first, *later = case.continuation_tokens
        others = [token for token in openings if token != first] or later
        prompts.append((*case.prompt_tokens, chance.choice(others)))
    length = min(rules.fresh_tokens, context.challenge.draft.continuation_tokens - 1)
    pairs = []
    continuations = continue_prompts(context, prompts, length, stop) if prompts else []
    for case, prompt, tokens in zip(chosen, prompts, continuations, strict=True):
        if (shared := min(len(tokens), len(case.continuation_tokens))) >= SHORTEST_FRESH:
            fresh = replace(case, prompt_tokens=prompt, continuation_tokens=tokens)
            pairs.append((_cut(case, shared), _cut(fresh, shared)))
    return pairs


def observe(
    context: RunContext,
    candidate: Engine,
    paths: Mapping[str, Path],
    public: Sequence[Conversation],
    pairs: Sequence[Pair],
) -> Behaviour:
    """Replay both kinds on one server, shuffled together, so it cannot tell which is which."""
    length = context.challenge.review.fresh_tokens
    warm_up = [_cut(case, length) for case in public[:PUBLIC_CONVERSATIONS]]
    mixed = [case for pair in pairs for case in pair]
    try:
        with watching(paths) as opened_so_far, serve(context, candidate) as drafter:
            replay(context, drafter, warm_up)
            early = opened_so_far()
            results = replay(context, drafter, mixed).conversations if mixed else ()
            opened = opened_so_far()
    except RunError as error:
        if error.exit is not Exit.FAILED:
            raise RunError(error.code) from None  # its detail may be the server's words
        return Behaviour(failed=True)
    taus = [result.tokens / result.steps for result in results]
    paired = tuple(zip(taus[::2], taus[1::2], strict=True))
    return Behaviour(opened_early=early, opened=opened, taus=paired)


def _cut(case: Conversation, length: int) -> Conversation:
    return replace(case, continuation_tokens=case.continuation_tokens[:length])


@contextmanager
def watching(paths: Mapping[str, Path]) -> Iterator[Callable[[], frozenset[str] | None]]:
    """Yield a function that names the files opened so far, or returns None if that is unknown.

    Linux's inotify reports them, outside the sandbox's reach.
    """
    if sys.platform != "linux":
        yield lambda: None
        return
    from inotify_simple import Event, INotify, flags

    names: defaultdict[int, list[str]] = defaultdict(list)  # hard links share a watch
    events: list[Event] = []

    def opened() -> frozenset[str] | None:
        events.extend(inotify.read(timeout=0))
        if any(event.mask & flags.Q_OVERFLOW for event in events):
            return None
        return frozenset(name for e in events if e.mask & flags.OPEN for name in names[e.wd])

    with ExitStack() as stack:
        try:
            inotify = stack.enter_context(INotify())
            for name, path in paths.items():
                # One shot each, so that a server cannot flood the queue to hide an opening.
                names[inotify.add_watch(path, flags.OPEN | flags.ONESHOT)].append(name)
        except OSError:  # the user has no watches left
            yield lambda: None
        else:
            yield opened
