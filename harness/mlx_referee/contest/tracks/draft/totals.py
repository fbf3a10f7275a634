"""A replay's figures, as a score needs them and as a hidden run publishes them. Pure."""

from msgspec.structs import replace

from mlx_referee.formats.challenge import Draft
from mlx_referee.formats.records import Records, ReplayTotals
from mlx_referee.formats.totals import PUBLISHED_POSITIONS, DraftFigures
from mlx_referee.stats import significant, totals_estimate


def figures_of(rules: Draft, records: Records) -> DraftFigures | None:
    """Return the figures of the replay or of the totals, unless no replay could have given them."""
    if replay := records.benchmark and records.benchmark.replay:
        return _from_replay(replay) if _possible(rules, replay) and not records.totals else None
    published = records.figures(DraftFigures)
    if len(records.totals) != 1 or not published:
        return None
    found = published[0]
    possible = 2 <= found.conversations <= found.tokens and 1 <= found.tau <= found.tokens
    return found if possible and found.margin is not None else None


def sum_up(records: Records) -> DraftFigures:
    assert records.benchmark is not None
    assert records.benchmark.replay is not None
    found = _from_replay(records.benchmark.replay)
    return replace(found, acceptance=found.acceptance[:PUBLISHED_POSITIONS])


def _from_replay(replay: ReplayTotals) -> DraftFigures:
    sums = replay.tokens_over_steps
    tau = totals_estimate(sums)
    over_rival = totals_estimate(replay.over_rival) if replay.over_rival else None
    return DraftFigures(
        conversations=sums.count,
        tokens=sums.x,
        tau=tau.ratio,
        margin=tau.margin,
        over_rival=over_rival.ratio if over_rival else None,
        over_rival_margin=over_rival.margin if over_rival else None,
        acceptance=tuple(significant(count / sums.y, 3) for count in replay.accepted),
        failed_requests=replay.failed_requests,
        latency_p50_seconds=replay.latency_p50_seconds,
        latency_p95_seconds=replay.latency_p95_seconds,
        latency_max_seconds=replay.latency_max_seconds,
        cpu_seconds_per_token=replay.cpu_seconds_per_token,
        peak_ram_gb=replay.peak_ram_gb,
    )


def _possible(rules: Draft, replay: ReplayTotals) -> bool:
    """Check that the sums add up: a step yields its accepted tokens and, until the end, one."""
    sums, accepted = replay.tokens_over_steps, replay.accepted
    return (
        2 <= sums.count <= sums.y <= sums.x
        and len(accepted) == rules.max_draft_tokens
        and [sums.y, *accepted] == sorted([sums.y, *accepted], reverse=True)
        and 0 <= sums.y + sum(accepted) - sums.x <= sums.count
    )
