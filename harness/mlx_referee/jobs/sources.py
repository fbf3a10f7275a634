"""Finds the code that a run was asked for, in a folder or a commit, and copies it into the run."""

import re
from pathlib import Path

from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.challenge import Challenge
from mlx_referee.isolation.git import Repository
from mlx_referee.isolation.overlay import lay_over, refuse_other_changes
from mlx_referee.jobs.options import Options
from mlx_referee.jobs.snapshot import check_code, snapshot_code

_FULL_SHA = re.compile(r"[0-9a-fA-F]{40}")


def candidate_commit(options: Options, repository: Repository | None) -> str | None:
    ref, number = options.ref, options.pull_request
    if options.submission is not None and not options.submission.is_dir():
        raise UsageError(f"--submission {options.submission}: is not a folder. Check the path.")
    if number is not None and not _FULL_SHA.fullmatch(ref or ""):
        raise UsageError("--pull-request needs --ref with the full SHA of the reviewed commit.")
    if ref is None:
        return repository.clean_head() if repository and options.submission is None else None
    if repository is None:
        raise UsageError(
            f"--ref: {options.challenge} is not in a git repository. Use --submission."
        )
    head = None if number is None else repository.fetch_pull_request(number)
    commit = repository.resolve(ref)
    if head is not None and (commit != ref.lower() or not repository.leads_to(ref, head)):
        raise UsageError(f"--ref {ref}: is not in pull request {number}. Review its present head.")
    if commit is None:
        raise UsageError(f"--ref {ref!a}: is no commit in this repository. Fetch it first.")
    return commit


def copy_candidate(
    challenge: Challenge,
    options: Options,
    repository: Repository | None,
    commit: str | None,
    target: Path,
) -> None:
    if options.ref is not None and repository is not None and commit is not None:
        refuse_other_changes(repository, challenge, commit)
        lay_over(repository, challenge, commit, target)
        check_code(challenge, target)
    else:
        snapshot_code(challenge, options.submission or options.challenge / "submission", target)


def copy_rival(
    challenge: Challenge, against: str, repository: Repository | None, target: Path
) -> None:
    """A record holder's commit may be in a pull request that was never merged."""
    try:
        if Path(against).is_dir():
            snapshot_code(challenge, Path(against), target)
            return
        commit = repository and repository.resolve(against)
        if repository and not commit and _FULL_SHA.fullmatch(against):
            commit = repository.fetch(against)
        if not (repository and commit):
            raise UsageError(f"--against {against!a}: is neither a folder nor a commit here.")
        lay_over(repository, challenge, commit, target)
        check_code(challenge, target)
    except RunError as error:
        raise error.blamed_on(Code.BASELINE_FAILED) from None
