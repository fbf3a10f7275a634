"""Replays stored continuations against a drafter, as speculative decoding would consume them."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mlx_referee.contest.tracks.context import Entry, RunContext
from mlx_referee.contest.tracks.draft.golden import chosen
from mlx_referee.contest.tracks.draft.server import Drafter, DraftReply, RequestFault, serve
from mlx_referee.contest.tracks.track import Checkpointer
from mlx_referee.errors import Code
from mlx_referee.formats.conversations import Conversation, DraftGolden
from mlx_referee.formats.records import BenchmarkRecord, Failure, ReplayTotals
from mlx_referee.stats import PairSums, significant

_FAULT_WORDS: dict[RequestFault, str] = {
    "timeout": "ran out of time",
    "transport": "lost their connection",
    "status": "had a status other than 200",
    "malformed": "had a malformed reply",
}


@dataclass
class Cursor:
    """How far one conversation has come: so many tokens of its continuation, in so many steps."""

    case: Conversation
    tokens: int = 0
    steps: int = 0

    @property
    def tokens_so_far(self) -> tuple[int, ...]:
        return self.case.prompt_tokens + self.case.continuation_tokens[: self.tokens]

    @property
    def tokens_left(self) -> int:
        return len(self.case.continuation_tokens) - self.tokens

    @property
    def tau(self) -> float:
        return self.tokens / self.steps

    def count_matching(self, draft: Sequence[int]) -> int:
        """Count the draft's tokens before its first wrong one."""
        coming = self.case.continuation_tokens[self.tokens : self.tokens + len(draft)]
        for position, token in enumerate(coming):
            if draft[position] != token:
                return position
        return len(coming)

    def advance(self, matched: int) -> int:
        """Move past the matched tokens and the target's own next one. Return how far it moved."""
        gained = min(matched + 1, self.tokens_left)
        self.tokens += gained
        self.steps += 1
        return gained


@dataclass
class Replay:
    """The counts of one replay. `cursors` are in the order in which the cases were given."""

    cursors: list[Cursor]
    matches: Counter[int] = field(default_factory=Counter)
    """How many steps matched exactly so many tokens."""
    faults: Counter[RequestFault] = field(default_factory=Counter)
    latencies: list[float] = field(default_factory=list)
    drafted_tokens: int = 0
    """Up to each draft's first wrong token, or padding would be free. An empty one counts once."""
    cpu_seconds: float = 0.0

    def count_reply(self, reply: DraftReply, matched: int) -> None:
        self.matches[matched] += 1
        self.latencies.append(reply.seconds)
        up_to_first_wrong = min(len(reply.draft), matched + 1)
        self.drafted_tokens += max(up_to_first_wrong, 1)
        if reply.fault is not None:
            self.faults[reply.fault] += 1

    def accepted_at(self, position: int) -> int:
        """Count the steps whose draft was right up to and including this position."""
        return sum(steps for matched, steps in self.matches.items() if matched > position)

    def describe_faults(self) -> str:
        counts = [f"{count} {_FAULT_WORDS[fault]}" for fault, count in self.faults.most_common()]
        return f"Of {len(self.latencies)} requests, {', '.join(counts)}."


def replay(context: RunContext, drafter: Drafter, conversations: Sequence[Conversation]) -> Replay:
    """Replay the conversations in a fresh random order, so that nothing can be keyed on it."""
    rules = context.challenge.draft
    result = Replay(cursors=[Cursor(case) for case in conversations])
    tokens_left = sum(cursor.tokens_left for cursor in result.cursors)
    context.progress.stage(f"Replaying {len(conversations)} conversations", tokens_left)
    waiting = list(result.cursors)
    random.SystemRandom().shuffle(waiting)
    asked: dict[str, Cursor] = {}
    cpu_seconds_before = drafter.cpu_seconds()
    while waiting or asked:
        while waiting and len(asked) < rules.concurrency:
            cursor = waiting.pop()
            ticket = drafter.ask(cursor.tokens_so_far)
            asked[ticket] = cursor

        reply = drafter.next_reply()
        cursor = asked.pop(reply.ticket)
        matched = cursor.count_matching(reply.draft)
        result.count_reply(reply, matched)
        gained = cursor.advance(matched)
        tokens_left -= gained
        context.progress.advance(gained)
        if cursor.tokens_left > 0:
            waiting.append(cursor)

        # It ends as soon as the share could not be met even with a request for every token left.
        most_requests = len(result.latencies) + tokens_left
        if result.faults.total() > rules.max_failed_share * most_requests:
            raise drafter.failure(Code.FAILED_REQUESTS, result.describe_faults())
    result.cpu_seconds = drafter.cpu_seconds() - cpu_seconds_before
    return result


def measure(context: RunContext, entry: Entry[DraftGolden], checkpoint: Checkpointer) -> None:
    golden = entry.public if entry.pool is None else entry.pool
    cases = chosen(context.challenge, golden, entry.mode)
    unfinished = Failure(code=Code.UNFINISHED, job="benchmark")
    checkpoint(BenchmarkRecord(failure=unfinished))
    with serve(context, entry.candidate) as drafter:
        # From here on, nothing that a server writes is shown on a hidden run.
        checkpoint(BenchmarkRecord(served=True, failure=unfinished))
        candidate = replay(context, drafter, cases)
        peak_bytes = drafter.peak_memory_bytes()
    rival = None
    if entry.rival is not None:
        with serve(context, entry.rival) as drafter:
            rival = replay(context, drafter, cases)
    positions = context.challenge.draft.max_draft_tokens
    totals = _totals(candidate, rival, positions=positions, peak_bytes=peak_bytes)
    checkpoint(BenchmarkRecord(served=True, replay=totals))


def _totals(
    candidate: Replay, rival: Replay | None, *, positions: int, peak_bytes: int
) -> ReplayTotals:
    tokens = [cursor.tokens for cursor in candidate.cursors]
    steps = [cursor.steps for cursor in candidate.cursors]
    over_rival = None
    if rival is not None:
        rival_steps = [cursor.steps for cursor in rival.cursors]
        over_rival = PairSums.of(rival_steps, steps)
    p50, p95, slowest = np.quantile(candidate.latencies, [0.5, 0.95, 1])
    return ReplayTotals(
        tokens_over_steps=PairSums.of(tokens, steps),
        over_rival=over_rival,
        accepted=tuple(candidate.accepted_at(position) for position in range(positions)),
        failed_requests=candidate.faults.total(),
        latency_p50_seconds=significant(p50, 2),
        latency_p95_seconds=significant(p95, 2),
        latency_max_seconds=significant(slowest, 2),
        cpu_seconds_per_token=significant(candidate.cpu_seconds / candidate.drafted_tokens, 2),
        peak_ram_gb=significant(peak_bytes / 1e9, 2),
    )
