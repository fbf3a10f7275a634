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
    challenge, digests = read_challenge(source), records.setup.digests
    changed = differences(records.setup.challenge, challenge)
    findings = findings_of(
        "run", "trusted rules", (f"{key} is not the challenge's." for key in changed)
    )
    if digests is None or records.setup.challenge.track != challenge.track:
        return [
            *findings,
            Finding("run", "trusted digests", "skipped", "It has none for this track."),
        ]

    public = read_public_data(challenge, source)
    check_baseline(challenge, source)
    expected = {
        "model": public.golden.model_sha256 or challenge.model.sha256 or digests.model,
        "golden": document_digest(public.golden),
        "questions": document_digest(public.questions) if public.questions else None,
    }
    faults = [
        f"The {name} digest differs."
        for name, sha in expected.items()
        if getattr(digests, name) != sha
    ]
    # The first release digested a checkout's own line ends.
    baseline = source / "baseline"
    if digests.baseline not in (committed_digest(baseline), folder_digest(baseline)):
        faults.append("The baseline digest differs.")
    findings += findings_of("run", "trusted digests", faults)
    findings += findings_of("run", "every gate ran in full", _short_gates(records, public, bundles))

    rule, repository = "the commit's submission", Repository.holding(source)
    if commit is None or repository is None or repository.resolve(commit) is None:
        note = "It needs --commit, and that commit in the challenge's repository."
        return [*findings, Finding("run", rule, "skipped", note)]
    same = _submission_digest(repository, challenge, commit) == digests.submission
    return findings + findings_of("run", rule, [] if same else ["Other files were run."])


def _short_gates(
    records: Records, public: PublicData, bundles: Mapping[str, AnyBundle]
) -> Iterator[str]:
    """Name the gates that ran short. For hidden data, that takes its bundle."""
    setup, challenge = records.setup, records.setup.challenge
    bundle = bundles.get(challenge.private.sha256 or "") if setup.hidden else None
    yield from track_of(challenge).coverage_faults(records, public.golden, bundle)
    if (holder := bundle if setup.hidden else public) and setup.asks_questions:
        most = challenge.plan(setup.mode).max_questions
        if setup.question_count != questions_asked(holder.questions, most):
            yield "The run did not ask every question."


def _submission_digest(repository: Repository, challenge: Challenge, commit: str) -> str | None:
    with temporary_folder() as folder:
        try:
            lay_over(repository, challenge, commit, folder)
        except RunError:
            return None
        return folder_digest(folder)
