"""Replays stored continuations against a drafter, as speculative decoding would consume them."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from mlx_referee.errors import Code
from mlx_referee.formats.conversations import Conversation
from mlx_referee.tracks.draft.server import Drafter, Fault
from mlx_referee.tracks.track import Arena

_FAULTS: dict[Fault, str] = {
    "timeout": "ran out of time",
    "transport": "lost their connection",
    "status": "had a status other than 200",
    "malformed": "had a malformed reply",
}


@dataclass
class Progressed:
    """How far one conversation has come."""

    case: Conversation
    tokens: int = 0
    steps: int = 0

    @property
    def context(self) -> tuple[int, ...]:
        return self.case.prompt_tokens + self.case.continuation_tokens[: self.tokens]

    @property
    def left(self) -> int:
        return len(self.case.continuation_tokens) - self.tokens

    def advance(self, draft: Sequence[int]) -> int:
        """By the draft's matching prefix and the target's own token. Returns the match's length."""
        coming = self.case.continuation_tokens[self.tokens : self.tokens + len(draft)]
        pairs = enumerate(zip(coming, draft, strict=False))
        matched = next((index for index, (a, b) in pairs if a != b), len(coming))
        self.tokens += min(matched + 1, self.left)
        self.steps += 1
        return matched


@dataclass
class Replay:
    conversations: list[Progressed]
    matches: Counter[int] = field(default_factory=Counter)
    """How many steps matched exactly so many tokens."""
    faults: Counter[Fault] = field(default_factory=Counter)
    latencies: list[float] = field(default_factory=list)
    drafted_tokens: int = 0
    """Up to each draft's first wrong token, or padding would be free. An empty one counts once."""
    cpu_seconds: float = 0.0

    @property
    def tau(self) -> float:
        return sum(c.tokens for c in self.conversations) / len(self.latencies)


def replay(arena: Arena, drafter: Drafter, conversations: Sequence[Conversation]) -> Replay:
    """In an order that is new each time, so that nothing can be keyed on it."""
    rules, done = arena.challenge.draft, Replay([Progressed(case) for case in conversations])
    left = sum(conversation.left for conversation in done.conversations)
    arena.progress.stage(f"Replaying {len(conversations)} conversations", left)
    waiting = random.SystemRandom().sample(done.conversations, len(conversations))
    drafter.worker.tree.enforce()
    cpu_before, asked = drafter.worker.tree.cpu_seconds(), dict[str, Progressed]()
    while waiting or asked:
        while waiting and len(asked) < rules.concurrency:
            conversation = waiting.pop()
            asked[drafter.ask(conversation.context)] = conversation
        reply = drafter.next_reply()
        conversation = asked.pop(reply.ticket)
        before = conversation.left
        done.matches[matched := conversation.advance(reply.draft)] += 1
        done.latencies.append(reply.seconds)
        done.drafted_tokens += max(min(len(reply.draft), matched + 1), 1)
        done.faults.update(filter(None, [reply.fault]))
        left -= before - conversation.left
        arena.progress.advance(before - conversation.left)
        if conversation.left:
            waiting.append(conversation)
        # It ends as soon as the share could not be met even with a request for every token left.
        if done.faults.total() > rules.max_failed_share * (len(done.latencies) + left):
            counts = ", ".join(f"{n} {_FAULTS[fault]}" for fault, n in done.faults.most_common())
            detail = f"Of {len(done.latencies)} requests, {counts}."
            raise drafter.worker.failure(Code.FAILED_REQUESTS, detail)
    drafter.worker.tree.enforce()  # it also finds any new process, whose time counts too
    done.cpu_seconds = drafter.worker.tree.cpu_seconds() - cpu_before
    return done
