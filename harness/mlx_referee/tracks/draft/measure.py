"""The draft track's benchmark: start the server, replay the conversations, and total them."""

import numpy as np

from mlx_referee.errors import Code
from mlx_referee.formats.conversations import DraftGolden
from mlx_referee.formats.records import BenchmarkRecord, Failure, ReplayTotals
from mlx_referee.stats import PairSums, significant
from mlx_referee.tracks.draft.cases import chosen
from mlx_referee.tracks.draft.replay import Replay, replay
from mlx_referee.tracks.draft.server import serve
from mlx_referee.tracks.track import Arena, Entry, Writer


def measure(arena: Arena, entry: Entry[DraftGolden], write: Writer) -> None:
    cases = chosen(arena.challenge, entry.pool or entry.public, entry.mode)
    unfinished = Failure(code=Code.UNFINISHED, job="benchmark")
    write(BenchmarkRecord(failure=unfinished))
    with serve(arena, entry.candidate) as drafter:
        # From here on, nothing that a server writes is shown on a hidden run.
        write(BenchmarkRecord(served=True, failure=unfinished))
        done = replay(arena, drafter, cases)
        peak_bytes = drafter.worker.tree.usage().peak_memory_bytes
    rival = None
    if entry.rival is not None:
        with serve(arena, entry.rival) as drafter:
            rival = replay(arena, drafter, cases)
    positions = arena.challenge.draft.max_draft_tokens
    write(BenchmarkRecord(served=True, replay=_totals(done, rival, positions, peak_bytes)))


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
