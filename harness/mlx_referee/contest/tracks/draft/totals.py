"""A replay's figures, as a score needs them and as a hidden run publishes them. Pure."""

from itertools import pairwise

from msgspec.structs import replace

from mlx_referee.formats.challenge import Draft
from mlx_referee.formats.records import Records, ReplayTotals
from mlx_referee.formats.totals import PUBLISHED_POSITIONS, DraftFigures
from mlx_referee.stats import significant, totals_estimate


def figures_of(rules: Draft, records: Records) -> DraftFigures | None:
    """Return the figures of the replay or of the totals, unless no replay could have given them."""
    if records.benchmark is not None and records.benchmark.replay is not None:
        replay = records.benchmark.replay
        if records.totals or not _replay_is_possible(rules, replay):
            return None
        return _from_replay(replay)
    published = records.figures(DraftFigures)
    if len(records.totals) != 1 or not published:
        return None
    figures = published[0]
    return figures if _figures_are_possible(figures) else None


def sum_up(records: Records) -> DraftFigures:
    assert records.benchmark is not None
    assert records.benchmark.replay is not None
    figures = _from_replay(records.benchmark.replay)
    return replace(figures, acceptance=figures.acceptance[:PUBLISHED_POSITIONS])


def _from_replay(replay: ReplayTotals) -> DraftFigures:
    sums = replay.tokens_over_steps
    steps = sums.y
    tau = totals_estimate(sums)
    over_rival = totals_estimate(replay.over_rival) if replay.over_rival else None
    return DraftFigures(
        conversations=sums.count,
        tokens=sums.x,
        tau=tau.ratio,
        margin=tau.margin,
        over_rival=over_rival.ratio if over_rival else None,
        over_rival_margin=over_rival.margin if over_rival else None,
        acceptance=tuple(significant(count / steps, 3) for count in replay.accepted),
        failed_requests=replay.failed_requests,
        latency_p50_seconds=replay.latency_p50_seconds,
        latency_p95_seconds=replay.latency_p95_seconds,
        latency_max_seconds=replay.latency_max_seconds,
        cpu_seconds_per_token=replay.cpu_seconds_per_token,
        peak_ram_gb=replay.peak_ram_gb,
    )


def _replay_is_possible(rules: Draft, replay: ReplayTotals) -> bool:
    """Check that the sums add up: a step yields its accepted tokens and, until the end, one."""
    conversations = replay.tokens_over_steps.count
    tokens = replay.tokens_over_steps.x
    steps = replay.tokens_over_steps.y
    # A position is accepted only if the one before it was.
    never_rises = all(earlier >= later for earlier, later in pairwise([steps, *replay.accepted]))
    # Only a conversation's last step can lack the target's own token.
    steps_cut_short = steps + sum(replay.accepted) - tokens
    return (
        2 <= conversations <= steps <= tokens
        and len(replay.accepted) == rules.max_draft_tokens
        and never_rises
        and 0 <= steps_cut_short <= conversations
    )


def _figures_are_possible(figures: DraftFigures) -> bool:
    return (
        2 <= figures.conversations <= figures.tokens
        and 1 <= figures.tau <= figures.tokens
        and figures.margin is not None
    )
