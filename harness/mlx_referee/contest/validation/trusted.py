"""Holds an artifact's rules and digests to those of a challenge that the validator trusts."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from mlx_referee.contest.data import PublicData, read_public_data
from mlx_referee.contest.snapshot import check_baseline
from mlx_referee.contest.tracks import track_of
from mlx_referee.errors import RunError
from mlx_referee.formats.challenge import Challenge, read_challenge
from mlx_referee.formats.differences import differences
from mlx_referee.formats.documents import document_digest
from mlx_referee.formats.identity import Digests
from mlx_referee.formats.private import AnyBundle
from mlx_referee.formats.questions import questions_asked
from mlx_referee.formats.records import Records
from mlx_referee.isolation.checkout import committed_digest
from mlx_referee.isolation.git import Repository
from mlx_referee.isolation.overlay import lay_over
from mlx_referee.publish.findings import Finding, findings_of
from mlx_referee.storage.cache import temporary_folder
from mlx_referee.storage.trees import folder_digest


def trusted_findings(
    records: Records, source: Path, commit: str | None, bundles: Mapping[str, AnyBundle]
) -> list[Finding]:
    challenge = read_challenge(source)
    changed_keys = differences(records.setup.challenge, challenge)
    rule_faults = [f"{key} is not the challenge's." for key in changed_keys]
    findings = findings_of("run", "trusted rules", rule_faults)
    digests = records.setup.digests
    if digests is None or records.setup.challenge.track != challenge.track:
        findings.append(Finding("run", "trusted digests", "skipped", "It has none for this track."))
        return findings

    public = read_public_data(challenge, source)
    check_baseline(challenge, source)
    digest_faults = _digest_faults(digests, challenge, source, public)
    findings += findings_of("run", "trusted digests", digest_faults)
    findings += findings_of("run", "every gate ran in full", _short_gates(records, public, bundles))
    findings.append(_submission_finding(digests, challenge, source, commit))
    return findings


def _digest_faults(
    digests: Digests, challenge: Challenge, source: Path, public: PublicData
) -> Iterator[str]:
    trusted_model = public.golden.model_sha256 or challenge.model.sha256
    if trusted_model and digests.model != trusted_model:
        yield "The model digest differs."
    if digests.golden != document_digest(public.golden):
        yield "The golden digest differs."
    trusted_questions = document_digest(public.questions) if public.questions else None
    if digests.questions != trusted_questions:
        yield "The questions digest differs."
    baseline = source / "baseline"
    # The first release digested a checkout's own line ends.
    if digests.baseline not in (committed_digest(baseline), folder_digest(baseline)):
        yield "The baseline digest differs."


def _short_gates(
    records: Records, public: PublicData, bundles: Mapping[str, AnyBundle]
) -> Iterator[str]:
    """Name the gates that ran short. For hidden data, that takes its bundle."""
    setup = records.setup
    challenge = setup.challenge
    bundle = bundles.get(challenge.private.sha256 or "") if setup.hidden else None
    yield from track_of(challenge).coverage_faults(records, public.golden, bundle)
    data = bundle if setup.hidden else public
    if data is not None and setup.asks_questions:
        most = challenge.plan(setup.mode).max_questions
        if setup.question_count != questions_asked(data.questions, most):
            yield "The run did not ask every question."


def _submission_finding(
    digests: Digests, challenge: Challenge, source: Path, commit: str | None
) -> Finding:
    rule = "the commit's submission"
    repository = Repository.holding(source)
    if commit is None or repository is None or repository.resolve(commit) is None:
        note = "It needs --commit, and that commit in the challenge's repository."
        return Finding("run", rule, "skipped", note)
    if _submission_digest(repository, challenge, commit) != digests.submission:
        return Finding("run", rule, "failed", "Other files were run.")
    return Finding("run", rule, "passed")


def _submission_digest(repository: Repository, challenge: Challenge, commit: str) -> str | None:
    with temporary_folder() as folder:
        try:
            lay_over(repository, challenge, commit, folder)
        except RunError:
            return None
        return folder_digest(folder)
