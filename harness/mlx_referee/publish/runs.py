"""Finds the pull requests that a finished workflow run was for."""

import os

from mlx_referee.errors import UsageError
from mlx_referee.services.github import GitHub, Pull, Run, api_url


def missing_settings() -> list[str]:
    return [name for name in ("GITHUB_TOKEN", "GITHUB_REPOSITORY") if not os.environ.get(name)]


def connect() -> GitHub:
    if missing := missing_settings():
        raise UsageError(f"Set {' and '.join(missing)}, or name a public folder with --from.")
    return GitHub(api_url(), os.environ["GITHUB_TOKEN"], os.environ["GITHUB_REPOSITORY"])


def pulls_of_run(api: GitHub, run: Run) -> list[Pull]:
    """List the pull requests, into any branch, that a run may be of. The likeliest is last.

    They match by fork and branch: a fork's run lists no pull request, and commits can be copied.
    """
    pulls = [
        pull
        for pull in api.pulls_from(run.head_owner, run.branch)
        if (pull.head_repository, pull.branch) == (run.head_repository, run.branch)
        and (run.head_repository is not None or pull.sha == run.sha)
    ]
    return sorted(pulls, key=lambda pull: (pull.sha == run.sha, pull.open, pull.number))
