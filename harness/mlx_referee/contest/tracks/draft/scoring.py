"""From a replay's totals to tau and a score. Pure."""

from msgspec.structs import replace

from mlx_referee.contest.tracks.draft.totals import figures_of
from mlx_referee.contest.tracks.track import Assessment, ScoringRules
from mlx_referee.errors import Code
from mlx_referee.formats.challenge import Challenge, Draft
from mlx_referee.formats.records import Records
from mlx_referee.formats.score import DraftMetrics, Gates, provenance
from mlx_referee.formats.totals import DraftFigures
from mlx_referee.stats import PairedEstimate


def assess(challenge: Challenge, records: Records) -> Assessment:
    rules = challenge.draft
    metrics = DraftMetrics(tau_floor=rules.floor, tau_ceiling=rules.ceiling, **provenance(records))
    figures = figures_of(rules, records)
    if figures is None:
        return Assessment(metrics=metrics, gates=Gates())
    tau = PairedEstimate.with_margin(figures.tau, figures.margin or 0)
    low, high = tau.ci95
    # A step gains at least the target's own token, and at most that and a whole draft.
    low = max(low, 1.0)
    high = min(high, rules.max_draft_tokens + 1.0)
    steps = round(figures.tokens / figures.tau)
    over_rival = None
    if figures.over_rival and figures.over_rival_margin is not None:
        over_rival = PairedEstimate.with_margin(figures.over_rival, figures.over_rival_margin)
    return Assessment(
        metrics=replace(
            metrics,
            tau=tau.ratio,
            tau_ci95=(low, high),
            acceptance=figures.acceptance,
            conversation_count=figures.conversations,
            token_count=figures.tokens,
            step_count=steps,
            failed_request_count=figures.failed_requests,
            latency_p50_seconds=figures.latency_p50_seconds,
            latency_p95_seconds=figures.latency_p95_seconds,
            latency_max_seconds=figures.latency_max_seconds,
            cpu_seconds_per_token=figures.cpu_seconds_per_token,
            peak_ram_gb=figures.peak_ram_gb,
        ),
        gates=Gates(),
        value=scaled(rules, tau.ratio),
        ci95=(scaled(rules, low), scaled(rules, high)),
        shortfall=_shortfall(rules, figures, steps),
        implausible=tau.ratio > rules.plausible_up_to,
        over_rival=over_rival,
    )


def _shortfall(rules: Draft, figures: DraftFigures, steps: int) -> Code | None:
    if figures.failed_requests > rules.max_failed_share * steps:
        return Code.FAILED_REQUESTS
    if rules.cpu_seconds_per_token and figures.cpu_seconds_per_token > rules.cpu_seconds_per_token:
        return Code.CPU_LIMIT
    return None


def scaled(rules: Draft, tau: float) -> float:
    """Turn tau into a score, which is 0 up to the floor and 1 from the ceiling on."""
    share = (tau - rules.floor) / (rules.ceiling - rules.floor)
    return min(max(share, 0.0), 1.0)


RULES: ScoringRules = {1: assess, 2: assess, 3: assess}
