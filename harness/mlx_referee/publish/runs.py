"""Asks GitHub about a finished workflow run: its pull requests, and its artifacts."""

import os
from collections.abc import Iterable

from mlx_referee.errors import UsageError
from mlx_referee.publish.archives import MAX_ARCHIVE_BYTES
from mlx_referee.services.github import GitHub, Pull, Run, api_url


def missing_settings() -> list[str]:
    return [name for name in ("GITHUB_TOKEN", "GITHUB_REPOSITORY") if not os.environ.get(name)]


def connect() -> GitHub:
    if missing := missing_settings():
        raise UsageError(f"Set {' and '.join(missing)}, or name a public folder with --from.")
    return GitHub(api_url(), os.environ["GITHUB_TOKEN"], os.environ["GITHUB_REPOSITORY"])


def has_finished(run: Run) -> bool:
    """Say whether a run has ended. One that was skipped never began."""
    return run.conclusion not in (None, "skipped")


def is_pull_request_run(run: Run, workflow: str) -> bool:
    """Say whether a pull request started this run, of the workflow with this file name."""
    return run.event == "pull_request" and run.workflow == workflow


def was_cancelled_by_a_push(run: Run, pulls: Iterable[Pull]) -> bool:
    return run.conclusion == "cancelled" and all(pull.sha != run.sha for pull in pulls)


def pulls_of_run(api: GitHub, run: Run) -> list[Pull]:
    """List the pull requests, into any branch, that a run may be of. The likeliest is last."""
    listed = api.pulls_from(run.head_owner, run.branch)
    pulls = [pull for pull in listed if _may_have_started(pull, run)]
    return sorted(pulls, key=lambda pull: (pull.sha == run.sha, pull.open, pull.number))


def _may_have_started(pull: Pull, run: Run) -> bool:
    """Match by fork and branch: a fork's run lists no pull request, and commits can be copied."""
    if pull.head_repository != run.head_repository or pull.branch != run.branch:
        return False
    fork_was_deleted = run.head_repository is None
    if fork_was_deleted:  # all deleted forks look alike
        return pull.sha == run.sha
    return True


def download_archive(api: GitHub, run: Run, name: str) -> bytes | None:
    """Download an artifact for `read_archive`, or return None if the run has none of that name."""
    # One byte more than is allowed, so that an archive that is too large is refused as such.
    return api.artifact(run.id, name, MAX_ARCHIVE_BYTES + 1)
