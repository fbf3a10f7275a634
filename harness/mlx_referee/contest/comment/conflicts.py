"""`referee comment --conflicts`: tell authors when a merge conflict has stopped their previews.

GitHub starts no `pull_request` workflow for such a pull request, and says nothing about it. Merging
one winner can do that to every other entry, since they all change the same files.
"""

import shlex
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from mlx_referee.formats.challenge import read_challenge
from mlx_referee.isolation.git import Repository
from mlx_referee.progress import Progress
from mlx_referee.publish.runs import connect
from mlx_referee.services.github import GitHub, GitHubError, Pull
from mlx_referee.storage.templates import render

MAX_PULLS = 100
"""Each takes up to eight requests, and a workflow's token has 1,000 an hour."""
POLLS, POLL_SECONDS = 6, 10


def tell_of_conflicts(source: Path, author: str, progress: Progress) -> None:
    """Leave one notice on each conflicting entry, and remove those that no longer hold."""
    name, repository, api = read_challenge(source).name, Repository.holding(source), connect()
    folder = f"{repository.prefix if repository else ''}submission"
    marker, conflicting = f"<!-- mlx-referee {name} conflict ", 0
    for pull, mergeable in _mergeability(api, api.open_pulls(MAX_PULLS), progress):
        # A notice is for one commit. A later conflict gets a new one, since an edit alerts nobody.
        current = None if mergeable else f"{marker}commit={pull.sha} -->"
        try:
            told = _keep_only(api, pull, author, marker, current)
            if current and not told and _changes(api, pull, folder):
                body = f"{current}\n{notice(name, folder, api.clone_url, api.default_branch)}"
                api.keep_one_comment(pull.number, author, marker, body, lambda bodies: bodies[0])
                conflicting += 1
        except GitHubError as error:
            if error.status is None:
                raise
            progress.warn(f"Pull request {pull.number} is passed over. {error}")
    progress.note(f"Pull requests newly told of a conflict: {conflicting}.")


def notice(challenge: str, folder: str, remote: str, branch: str) -> str:
    return render(
        "conflict.md",
        {"quoted": shlex.quote},
        challenge=challenge,
        folder=folder,
        remote=remote,
        branch=branch,
    )


def _mergeability(
    api: GitHub, pulls: Sequence[Pull], progress: Progress
) -> Iterator[tuple[Pull, bool]]:
    """GitHub starts to work this out when it is first asked, and answers null meanwhile."""
    for poll in range(POLLS):
        time.sleep(POLL_SECONDS if poll else 0)
        answers = [(pull, api.get(f"pulls/{pull.number}")["mergeable"]) for pull in pulls]
        yield from ((pull, answer) for pull, answer in answers if answer is not None)
        if not (pulls := [pull for pull, answer in answers if answer is None]):
            return
    progress.warn(f"GitHub has not yet said whether {len(pulls)} pull requests can be merged.")


def _keep_only(api: GitHub, pull: Pull, author: str, marker: str, current: str | None) -> bool:
    """Remove every notice but the `current` one, and return whether that one is there."""
    found = False
    for comment in api.listing(f"issues/{pull.number}/comments"):
        if (comment["user"] or {}).get("login") == author and comment["body"].startswith(marker):
            if current and comment["body"].startswith(current):
                found = True
            else:
                api.remove_comment(comment["id"])
    return found


def _changes(api: GitHub, pull: Pull, folder: str) -> bool:
    files = api.listing(f"pulls/{pull.number}/files")
    return any(file["filename"].startswith(f"{folder}/") for file in files)
