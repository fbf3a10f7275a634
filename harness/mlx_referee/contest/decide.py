"""The one place where records become a verdict."""

from msgspec.structs import replace

from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.tracks.runtimes.noise import describe_noise
from mlx_referee.contest.tracks.runtimes.scoring import has_rival
from mlx_referee.contest.tracks.track import Assessment
from mlx_referee.errors import Code, Exit
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.records import Failure, Gate, Job, Records
from mlx_referee.formats.review import digest_of_rules
from mlx_referee.formats.score import HeadToHead, Hold, Noise, Score
from mlx_referee.formats.types import Outcome, Status

_GATES: dict[Code, Gate] = {
    Code.WRONG_TOKEN: "correctness",
    Code.INVALID_LOGITS: "correctness",
    Code.LOGIT_DRIFT: "fidelity",
    Code.FIRST_TOKEN: "first_token",
    Code.SEMANTIC: "semantic",
    Code.NO_VERDICT: "semantic",
    Code.BELOW_FLOOR: "floor",
    Code.REVIEW_FAILED: "review",
}
_FROM_THE_FIGURES = (
    Code.BELOW_FLOOR,
    Code.TOO_NOISY,
    Code.SEMANTIC,
    Code.NO_VERDICT,
    Code.CPU_LIMIT,
    Code.MISSING_SHARD,
    Code.INSUFFICIENT_EVIDENCE,
)
"""A failed review outweighs these, also where a hidden run states one in the figures' place."""


def decide(challenge: Challenge, records: Records) -> Score:
    """Derive score.json from the records, by the rule that they name. Doubt is never a pass."""
    version = records.setup.scoring_version
    assessment = track_of(challenge).scoring[version](challenge, records)
    review = _review(records)

    failure = _failure(records, assessment, review)
    noise = None
    if failure and failure.code is Code.TOO_NOISY:
        noise = _noise(assessment, records)
    if failure:
        failure = _with_detail(failure, records, noise)
    passed = failure is None

    hold: Hold | None = None
    if is_reviewed(challenge) and records.setup.mode == "official" and review != "passed":
        hold = "awaiting_review"  # first, since no approval of an implausible score may lift it
    elif assessment.implausible:
        hold = "implausible"
    return Score(
        scoring_version=version,
        passed=passed,
        score=assessment.value if passed else None,
        score_ci95=assessment.ci95 if passed else None,
        status=_status(failure),
        change=assessment.change if passed else None,
        track=challenge.track,
        mode=records.setup.mode,
        challenge=challenge.name,
        failure=failure,
        hold=hold if passed else None,
        counts_as_attempt=_counts_as_attempt(records, failure, noise),
        noise=noise,
        runner=records.setup.runner,
        head_to_head=_head_to_head(assessment, records) if passed else None,
        gates=replace(assessment.gates, review=review),
        metrics=assessment.metrics,
        estimates=assessment.estimates,
        digests=records.setup.digests,
        machine=records.setup.machine,
        toolchains=records.setup.toolchains,
    )


def failure_of(code: Code, job: Job, detail: str | None = None) -> Failure:
    return Failure(code=code, job=job, gate=_GATES.get(code), detail=detail)


def is_reviewed(challenge: Challenge) -> bool:
    """Say whether an official score is held until `referee review` has passed it."""
    return track_of(challenge).is_reviewed(challenge)


def _failure(records: Records, assessment: Assessment, review: Outcome) -> Failure | None:
    """Return why the run has no score, if it has none."""
    failure = _first_failure(records)
    measured = failure is None or failure.code in _FROM_THE_FIGURES
    if measured and review == "failed" and records.review and records.review.is_final:
        return failure_of(Code.REVIEW_FAILED, "judge")
    if failure is None and (assessment.shortfall or assessment.value is None):
        code = assessment.shortfall or Code.INSUFFICIENT_EVIDENCE
        job: Job = "judge" if _GATES.get(code) == "semantic" else "benchmark"
        return failure_of(code, job)
    return failure


def _with_detail(failure: Failure, records: Records, noise: Noise | None) -> Failure:
    """Add whose noise it was, or which floors were missed."""
    if noise:
        return replace(failure, detail=describe_noise(noise, has_rival(records)))
    missed = records.benchmark.missed_floors if records.benchmark else ()
    if failure.code is Code.BELOW_FLOOR and missed:
        return replace(failure, detail=f"It is under {', '.join(missed)}.")
    return failure


def _status(failure: Failure | None) -> Status:
    if failure is None:
        return "passed"
    return "failed" if failure.code.exit is Exit.FAILED else "incomplete"


def _noise(assessment: Assessment, records: Records) -> Noise | None:
    source = records.benchmark.noise_source if records.benchmark else None
    if source:
        limit = records.setup.challenge.score.max_half_width
        return Noise(half_width=None, max_half_width=limit, source=source)
    return assessment.noise


def _counts_as_attempt(records: Records, failure: Failure | None, noise: Noise | None) -> bool:
    """Count every official run of the candidate, but for trouble that is shown to be another's."""
    if failure is not None and failure.code is Code.RIVAL_FAILED:
        return False
    if noise is not None and noise.source in ("baseline", "machine"):
        return False
    return records.setup.mode == "official" and executed(records)


def executed(records: Records) -> bool:
    """Say whether the candidate's code ran. Records that were withdrawn may have said so."""
    transformed = records.transform is not None and records.transform.baseline is not None
    benchmarked = records.benchmark is not None
    withdrawn = records.setup.failure is not None and records.setup.failure.job == "validate"
    in_a_shard = records.merge is not None and records.merge.executed
    return transformed or benchmarked or withdrawn or in_a_shard


def _review(records: Records) -> Outcome:
    """Return the outcome of a review of these very files, under the rules that they ran under."""
    review = records.review
    digests = records.setup.digests
    if review is None or digests is None or review.submission != digests.submission:
        return "skipped"
    rules = records.setup.challenge.review.rules
    if review.rules_digest != digest_of_rules(rules) or len(review.rules) != len(rules):
        return "skipped"
    if review.status == "failed":
        return "failed"
    searched = bool(rules) or review.bundle == digests.bundle  # only a drafter's is searched for
    return "passed" if review.status == "passed" and searched else "skipped"


def _head_to_head(assessment: Assessment, records: Records) -> HeadToHead | None:
    digests = records.setup.digests
    estimate = assessment.over_rival
    if digests is None or digests.rival is None or estimate is None:
        return None
    return HeadToHead(rival=digests.rival, ratio=estimate.ratio, ci95=estimate.ci95)


def _first_failure(records: Records) -> Failure | None:
    for job, record in records.jobs.items():
        if record is None:
            return failure_of(Code.UNFINISHED, job)
        if record.failure is not None:
            return record.failure
    return None
