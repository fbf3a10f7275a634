"""`referee comment --conflicts`: tell authors when a merge conflict has stopped their previews.

GitHub starts no `pull_request` workflow for such a pull request, and says nothing about it. Merging
one winner can do that to every other entry, since they all change the same files.
"""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tenacity import Retrying, retry_if_result, stop_after_attempt, wait_fixed

from mlx_referee.formats.challenge import read_challenge
from mlx_referee.isolation.git import Repository
from mlx_referee.progress import Progress
from mlx_referee.publish.comments import comment_marker
from mlx_referee.publish.runs import connect
from mlx_referee.services.github import GitHub, GitHubError, Pull
from mlx_referee.storage.templates import render

MAX_PULLS = 100
"""Each takes up to eight requests, and a workflow's token has 1,000 an hour."""
POLLS = 6
POLL_SECONDS = 10


class _Mergeability(NamedTuple):
    pull: Pull
    mergeable: bool


def tell_of_conflicts(source: Path, author: str, progress: Progress) -> None:
    """Leave one notice on each conflicting entry, and remove those that no longer hold."""
    challenge = read_challenge(source)
    repository = Repository.holding(source)
    prefix = repository.prefix if repository else ""
    api = connect()
    notices = _ConflictNotices(
        api=api, author=author, challenge=challenge.name, folder=f"{prefix}submission"
    )
    newly_told = 0
    for pull, mergeable in _poll_mergeability(api, api.open_pulls(MAX_PULLS), progress):
        try:
            if notices.update(pull, mergeable=mergeable):
                newly_told += 1
        except GitHubError as error:
            if error.status is None:
                raise
            progress.warn(f"Pull request {pull.number} is passed over. {error}")
    progress.note(f"Pull requests newly told of a conflict: {newly_told}.")


def notice(challenge: str, folder: str, remote: str, branch: str) -> str:
    return render(
        "conflict.md",
        {"quoted": shlex.quote},
        challenge=challenge,
        folder=folder,
        remote=remote,
        branch=branch,
    )


def _poll_mergeability(
    api: GitHub, pulls: Sequence[Pull], progress: Progress
) -> Iterator[_Mergeability]:
    """Yield each pull request as soon as GitHub says whether it can be merged.

    GitHub starts to work this out when it is first asked, and answers null meanwhile.
    """
    polls = Retrying(
        retry=retry_if_result(lambda unanswered: len(unanswered) > 0),
        stop=stop_after_attempt(POLLS),
        wait=wait_fixed(POLL_SECONDS),
        retry_error_callback=lambda _: None,  # giving up is only a warning
    )
    unanswered = list(pulls)
    for poll in polls:
        answers = {pull: api.get(f"pulls/{pull.number}")["mergeable"] for pull in unanswered}
        unanswered = []
        for pull, mergeable in answers.items():
            if mergeable is None:
                unanswered.append(pull)
            else:
                yield _Mergeability(pull, mergeable)
        poll.retry_state.set_result(unanswered)
    if unanswered:
        progress.warn(
            f"GitHub has not yet said whether {len(unanswered)} pull requests can be merged."
        )


@dataclass(frozen=True, kw_only=True)
class _ConflictNotices:
    """One challenge's notices. `folder` is its submission's, from the repository's root."""

    api: GitHub
    author: str
    challenge: str
    folder: str

    def update(self, pull: Pull, *, mergeable: bool) -> bool:
        """Bring a pull request's notices up to date, and return whether it got a new one."""
        marker = comment_marker(self.challenge, "conflict")
        # A notice is for one commit. A later conflict gets a new one, since an edit alerts nobody.
        first_line = f"{marker}commit={pull.sha} -->"
        already_told = False
        for comment in self.api.listing(f"issues/{pull.number}/comments"):
            user = comment["user"] or {}
            if user.get("login") != self.author or not comment["body"].startswith(marker):
                continue
            if not mergeable and comment["body"].startswith(first_line):
                already_told = True
            else:
                self.api.remove_comment(comment["id"])
        if mergeable or already_told or not self._changes_the_submission(pull):
            return False

        text = notice(
            self.challenge, self.folder, remote=self.api.clone_url, branch=self.api.default_branch
        )
        self.api.keep_one_comment(
            pull.number,
            author=self.author,
            marker=marker,
            body=f"{first_line}\n{text}",
            newest=lambda bodies: bodies[0],
        )
        return True

    def _changes_the_submission(self, pull: Pull) -> bool:
        files = self.api.listing(f"pulls/{pull.number}/files")
        return any(file["filename"].startswith(f"{self.folder}/") for file in files)
