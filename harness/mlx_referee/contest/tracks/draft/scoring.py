"""From a replay's totals to tau and a score. Pure."""

from msgspec.structs import replace

from mlx_referee.contest.tracks.track import Assessment, ScoringRules
from mlx_referee.errors import Code
from mlx_referee.formats.challenge import Challenge, Draft
from mlx_referee.formats.records import Records, ReplayTotals
from mlx_referee.formats.score import DraftMetrics, Gates, provenance
from mlx_referee.stats import significant, totals_estimate


def assess(challenge: Challenge, records: Records) -> Assessment:
    rules, totals = challenge.draft, records.benchmark.replay if records.benchmark else None
    metrics = DraftMetrics(tau_floor=rules.floor, tau_ceiling=rules.ceiling, **provenance(records))
    if totals is None or not _possible(rules, totals):
        return Assessment(metrics, Gates())
    sums = totals.tokens_over_steps
    tau = totals_estimate(sums)
    low, high = max(tau.ci95[0], 1.0), min(tau.ci95[1], rules.max_draft_tokens + 1.0)
    shortfall = None
    if totals.failed_requests > rules.max_failed_share * sums.y:
        shortfall = Code.FAILED_REQUESTS
    elif rules.cpu_seconds_per_token and totals.cpu_seconds_per_token > rules.cpu_seconds_per_token:
        shortfall = Code.CPU_LIMIT
    return Assessment(
        metrics=replace(
            metrics,
            tau=tau.ratio,
            tau_ci95=(low, high),
            acceptance=tuple(significant(count / sums.y, 3) for count in totals.accepted),
            conversation_count=sums.count,
            token_count=sums.x,
            step_count=sums.y,
            failed_request_count=totals.failed_requests,
            latency_p50_seconds=totals.latency_p50_seconds,
            latency_p95_seconds=totals.latency_p95_seconds,
            latency_max_seconds=totals.latency_max_seconds,
            cpu_seconds_per_token=totals.cpu_seconds_per_token,
            peak_ram_gb=totals.peak_ram_gb,
        ),
        gates=Gates(),
        value=scaled(rules, tau.ratio),
        ci95=(scaled(rules, low), scaled(rules, high)),
        shortfall=shortfall,
        implausible=tau.ratio > rules.plausible_up_to,
        over_rival=totals_estimate(totals.over_rival) if totals.over_rival else None,
    )


def scaled(rules: Draft, tau: float) -> float:
    return min(max((tau - rules.floor) / (rules.ceiling - rules.floor), 0.0), 1.0)


def _possible(rules: Draft, totals: ReplayTotals) -> bool:
    """Check that the totals add up: a step yields its accepted tokens and, until the end, one."""
    sums, accepted = totals.tokens_over_steps, totals.accepted
    return (
        2 <= sums.count <= sums.y <= sums.x
        and len(accepted) == rules.max_draft_tokens
        and [sums.y, *accepted] == sorted([sums.y, *accepted], reverse=True)
        and 0 <= sums.y + sum(accepted) - sums.x <= sums.count
    )


RULES: ScoringRules = {1: assess, 2: assess}
