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
    track, version = track_of(challenge), records.setup.scoring_version
    assessment, review = track.scoring[version](challenge, records), _review(records)
    failure = _first_failure(records)
    measured = failure is None or failure.code in _FROM_THE_FIGURES
    if measured and review == "failed" and records.review and records.review.is_final:
        failure = failure_of(Code.REVIEW_FAILED, "judge")
    if failure is None and (assessment.shortfall or assessment.value is None):
        code = assessment.shortfall or Code.INSUFFICIENT_EVIDENCE
        failure = failure_of(code, "judge" if _GATES.get(code) == "semantic" else "benchmark")
    noise = _noise(assessment, records) if failure and failure.code is Code.TOO_NOISY else None
    if failure and noise:
        failure = replace(failure, detail=describe_noise(noise, has_rival(records)))
    missed = records.benchmark.missed_floors if records.benchmark else ()
    if failure and failure.code is Code.BELOW_FLOOR and missed:
        failure = replace(failure, detail=f"It is under {', '.join(missed)}.")
    passed = failure is None
    status: Status = "passed"
    if failure is not None:
        status = "failed" if failure.code.exit is Exit.FAILED else "incomplete"
    hold: Hold | None = "implausible" if assessment.implausible else None
    if is_reviewed(challenge) and records.setup.mode == "official" and review != "passed":
        hold = "awaiting_review"  # first, since no approval of an implausible score may lift it
    return Score(
        scoring_version=version,
        passed=passed,
        score=assessment.value if passed else None,
        score_ci95=assessment.ci95 if passed else None,
        status=status,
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
    )


def failure_of(code: Code, job: Job, detail: str | None = None) -> Failure:
    return Failure(code=code, job=job, gate=_GATES.get(code), detail=detail)


def is_reviewed(challenge: Challenge) -> bool:
    """Say whether an official score is held until `referee review` has passed it."""
    return track_of(challenge).traits.reviewed or bool(challenge.review.rules)


def _noise(assessment: Assessment, records: Records) -> Noise | None:
    if records.benchmark and (source := records.benchmark.noise_source):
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
    withdrawn = records.setup.failure and records.setup.failure.job == "validate"
    merged = records.merge and records.merge.executed
    transformed = records.transform and records.transform.baseline
    return bool(transformed or records.benchmark or withdrawn or merged)


def _review(records: Records) -> Outcome:
    """Return the outcome of a review of these very files, under the rules that they ran under."""
    review, digests = records.review, records.setup.digests
    if review is None or digests is None or review.submission != digests.submission:
        return "skipped"
    rules = records.setup.challenge.review.rules
    if (review.rules_digest, len(review.rules)) != (digest_of_rules(rules), len(rules)):
        return "skipped"
    if review.status == "failed":
        return "failed"
    searched = bool(rules) or review.bundle == digests.bundle  # only a drafter's is searched for
    return "passed" if review.status == "passed" and searched else "skipped"


def _head_to_head(assessment: Assessment, records: Records) -> HeadToHead | None:
    rival, found = records.setup.digests and records.setup.digests.rival, assessment.over_rival
    return HeadToHead(rival=rival, ratio=found.ratio, ci95=found.ci95) if rival and found else None


def _first_failure(records: Records) -> Failure | None:
    for job, record in records.jobs.items():
        if record is None:
            return failure_of(Code.UNFINISHED, job)
        if record.failure is not None:
            return record.failure
    return None
