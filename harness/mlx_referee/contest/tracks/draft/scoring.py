"""From a replay's totals to tau and a score. Pure."""

from msgspec.structs import replace

from mlx_referee.contest.tracks.draft.totals import figures_of
from mlx_referee.contest.tracks.track import Assessment, ScoringRules
from mlx_referee.errors import Code
from mlx_referee.formats.challenge import Challenge, Draft
from mlx_referee.formats.records import Records
from mlx_referee.formats.score import DraftMetrics, Gates, provenance
from mlx_referee.stats import PairedEstimate


def assess(challenge: Challenge, records: Records) -> Assessment:
    rules = challenge.draft
    metrics = DraftMetrics(tau_floor=rules.floor, tau_ceiling=rules.ceiling, **provenance(records))
    if (found := figures_of(rules, records)) is None:
        return Assessment(metrics, Gates())
    tau = PairedEstimate.with_margin(found.tau, found.margin or 0)
    low, high = max(tau.ci95[0], 1.0), min(tau.ci95[1], rules.max_draft_tokens + 1.0)
    steps = round(found.tokens / found.tau)
    shortfall = None
    if found.failed_requests > rules.max_failed_share * steps:
        shortfall = Code.FAILED_REQUESTS
    elif rules.cpu_seconds_per_token and found.cpu_seconds_per_token > rules.cpu_seconds_per_token:
        shortfall = Code.CPU_LIMIT
    over_rival = None
    if found.over_rival and found.over_rival_margin is not None:
        over_rival = PairedEstimate.with_margin(found.over_rival, found.over_rival_margin)
    return Assessment(
        metrics=replace(
            metrics,
            tau=tau.ratio,
            tau_ci95=(low, high),
            acceptance=found.acceptance,
            conversation_count=found.conversations,
            token_count=found.tokens,
            step_count=steps,
            failed_request_count=found.failed_requests,
            latency_p50_seconds=found.latency_p50_seconds,
            latency_p95_seconds=found.latency_p95_seconds,
            latency_max_seconds=found.latency_max_seconds,
            cpu_seconds_per_token=found.cpu_seconds_per_token,
            peak_ram_gb=found.peak_ram_gb,
        ),
        gates=Gates(),
        value=scaled(rules, tau.ratio),
        ci95=(scaled(rules, low), scaled(rules, high)),
        shortfall=shortfall,
        implausible=tau.ratio > rules.plausible_up_to,
        over_rival=over_rival,
    )


def scaled(rules: Draft, tau: float) -> float:
    return min(max((tau - rules.floor) / (rules.ceiling - rules.floor), 0.0), 1.0)


RULES: ScoringRules = {1: assess, 2: assess, 3: assess}
