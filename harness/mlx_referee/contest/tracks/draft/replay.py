"""Replays stored continuations against a drafter, as speculative decoding would consume them."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mlx_referee.contest.tracks.context import Entry, RunContext
from mlx_referee.contest.tracks.draft.golden import chosen
from mlx_referee.contest.tracks.draft.server import Drafter, Fault, serve
from mlx_referee.contest.tracks.track import Checkpointer
from mlx_referee.errors import Code
from mlx_referee.formats.conversations import Conversation, DraftGolden
from mlx_referee.formats.records import BenchmarkRecord, Failure, ReplayTotals
from mlx_referee.stats import PairSums, significant

_FAULTS: dict[Fault, str] = {
    "timeout": "ran out of time",
    "transport": "lost their connection",
    "status": "had a status other than 200",
    "malformed": "had a malformed reply",
}


@dataclass
class Cursor:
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
        """Move past the draft's matching prefix and one more token. Return the match's length."""
        coming = self.case.continuation_tokens[self.tokens : self.tokens + len(draft)]
        pairs = enumerate(zip(coming, draft, strict=False))
        matched = next((index for index, (a, b) in pairs if a != b), len(coming))
        self.tokens += min(matched + 1, self.left)
        self.steps += 1
        return matched


@dataclass
class Replay:
    conversations: list[Cursor]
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


def replay(context: RunContext, drafter: Drafter, conversations: Sequence[Conversation]) -> Replay:
    """Replay the conversations in a fresh random order, so that nothing can be keyed on it."""
    rules, done = context.challenge.draft, Replay([Cursor(case) for case in conversations])
    left = sum(conversation.left for conversation in done.conversations)
    context.progress.stage(f"Replaying {len(conversations)} conversations", left)
    waiting = random.SystemRandom().sample(done.conversations, len(conversations))
    drafter.worker.tree.enforce()
    cpu_before, asked = drafter.worker.tree.cpu_seconds(), dict[str, Cursor]()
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
        context.progress.advance(before - conversation.left)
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


def measure(context: RunContext, entry: Entry[DraftGolden], checkpoint: Checkpointer) -> None:
    cases = chosen(context.challenge, entry.pool or entry.public, entry.mode)
    unfinished = Failure(code=Code.UNFINISHED, job="benchmark")
    checkpoint(BenchmarkRecord(failure=unfinished))
    with serve(context, entry.candidate) as drafter:
        # From here on, nothing that a server writes is shown on a hidden run.
        checkpoint(BenchmarkRecord(served=True, failure=unfinished))
        done = replay(context, drafter, cases)
        peak_bytes = drafter.worker.tree.usage().peak_memory_bytes
    rival = None
    if entry.rival is not None:
        with serve(context, entry.rival) as drafter:
            rival = replay(context, drafter, cases)
    positions = context.challenge.draft.max_draft_tokens
    checkpoint(BenchmarkRecord(served=True, replay=_totals(done, rival, positions, peak_bytes)))


def _totals(done: Replay, rival: Replay | None, positions: int, peak_bytes: int) -> ReplayTotals:
    steps = [conversation.steps for conversation in done.conversations]
    p50, p95, slowest = np.quantile(done.latencies, [0.5, 0.95, 1])
    return ReplayTotals(
        tokens_over_steps=PairSums.of([c.tokens for c in done.conversations], steps),
        over_rival=PairSums.of([c.steps for c in rival.conversations], steps) if rival else None,
        accepted=tuple(
            sum(count for matched, count in done.matches.items() if matched > position)
            for position in range(positions)
        ),
        failed_requests=done.faults.total(),
        latency_p50_seconds=significant(p50, 2),
        latency_p95_seconds=significant(p95, 2),
        latency_max_seconds=significant(slowest, 2),
        cpu_seconds_per_token=significant(done.cpu_seconds / done.drafted_tokens, 2),
        peak_ram_gb=significant(peak_bytes / 1e9, 2),
    )
