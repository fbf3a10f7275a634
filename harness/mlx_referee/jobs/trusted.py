"""Holds an artifact's rules and digests to those of a challenge that the validator trusts."""

from pathlib import Path

from mlx_referee.errors import RunError
from mlx_referee.formats.challenge import Challenge, read_challenge
from mlx_referee.formats.documents import document_digest
from mlx_referee.formats.records import Records
from mlx_referee.isolation.git import Repository
from mlx_referee.isolation.overlay import lay_over
from mlx_referee.jobs.public_data import read_public_data
from mlx_referee.publish.consistency import differences
from mlx_referee.publish.findings import Finding, findings_of
from mlx_referee.storage.cache import temporary_folder
from mlx_referee.storage.trees import folder_digest


def trusted_findings(records: Records, source: Path, commit: str | None) -> list[Finding]:
    challenge, digests = read_challenge(source), records.setup.digests
    changed = differences(records.setup.challenge, challenge)
    findings = findings_of(
        "run", "trusted rules", (f"{key} is not the challenge's." for key in changed)
    )
    if digests is None:
        return [*findings, Finding("run", "trusted digests", "skipped", "Setup did not finish.")]

    public = read_public_data(challenge, source)
    expected = {
        "model": public.golden.model_sha256,
        "golden": document_digest(public.golden),
        "questions": document_digest(public.questions) if public.questions else None,
        "baseline": folder_digest(source / "baseline"),
    }
    faults = [
        f"The {name} digest differs."
        for name, sha in expected.items()
        if getattr(digests, name) != sha
    ]
    findings += findings_of("run", "trusted digests", faults)

    rule, repository = "the commit's submission", Repository.holding(source)
    if commit is None or repository is None or repository.resolve(commit) is None:
        note = "It needs --commit, and that commit in the challenge's repository."
        return [*findings, Finding("run", rule, "skipped", note)]
    same = _submission_digest(repository, challenge, commit) == digests.submission
    return findings + findings_of("run", rule, ["Other files were run."] * (not same))


def _submission_digest(repository: Repository, challenge: Challenge, commit: str) -> str | None:
    with temporary_folder() as folder:
        try:
            lay_over(repository, challenge, commit, folder)
        except RunError:
            return None
        return folder_digest(folder)
