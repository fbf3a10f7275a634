"""GitHub through PyGithub, with bounded waits and no blind retry of a POST."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any, TypeVar

import github
import httpx2
import requests
import tenacity
from github.Artifact import Artifact
from github.IssueComment import IssueComment
from github.PullRequest import PullRequest

from mlx_referee.errors import RefereeError
from mlx_referee.storage.files import read_up_to

_log = logging.getLogger(__name__)
T = TypeVar("T")
ATTEMPTS = 4
RETRY_SECONDS = 1.0
MAX_WAIT_SECONDS = 180
"""A rate limit that lifts later than this is not waited for."""
RECENT_PULLS = 300
MAX_PAGES = 30
_PAGE_SIZE = 100
_UNSTATED_WAIT_SECONDS = 60
_DOWNLOAD_TIMEOUT_SECONDS = 60
_MAX_DESCRIPTION_CHARACTERS = 140
_PERMISSIONS = (
    "The token needs actions: read and contents: read; to comment, pull-requests: write and"
    " statuses: write; for a label, issues: read; for the board, pull-requests: read and pages:"
    " write. The run and the pull request must exist, and a locked one takes no comment."
)


class GitHubError(RefereeError):
    """`status` is set when GitHub refused the token, or said that there is no such thing."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class _TransientGitHubError(GitHubError):
    """An outage, or a rate limit that lifts in `lifts_in` seconds."""

    def __init__(self, problem: str, lifts_in: float | None = None) -> None:
        super().__init__(f"{problem} Run this job again later.")
        self.lifts_in = lifts_in


@dataclass(frozen=True)
class Run:
    """A workflow run as the API describes it. `head_*` is None for a deleted fork."""

    id: int
    attempt: int
    event: str
    workflow: str
    title: str
    created: datetime
    """Unlike `started`, this stays as it is when the run is run again."""
    started: str
    conclusion: str | None
    url: str
    branch: str | None
    sha: str
    head_repository: int | None
    head_owner: str | None


@dataclass(frozen=True)
class Pull:
    number: int
    open: bool
    base: str
    base_sha: str
    branch: str
    sha: str
    head_repository: int | None
    title: str
    url: str
    author: str
    account: int | None
    labels: tuple[str, ...]


@dataclass(frozen=True)
class PullEvent:
    """Something that happened to a pull request, by GitHub's own clock."""

    kind: str
    created: datetime
    label: str | None
    commit: str | None


def api_url() -> str:
    return os.environ.get("GITHUB_API_URL") or "https://api.github.com"


class GitHub:
    """One repository. Every method raises GitHubError when GitHub refuses or stays down."""

    def __init__(self, api_url: str, token: str, repository: str) -> None:
        self._token = token
        client = github.Github(
            auth=github.Auth.Token(token),
            base_url=api_url,
            per_page=_PAGE_SIZE,
            retry=0,  # its own retries repeat a POST, and wait out a rate limit without a cap
            seconds_between_requests=0,
        )
        self._repo = _with_retries(lambda: client.get_repo(repository))
        self.id = self._repo.id
        self.default_branch = self._repo.default_branch
        self.clone_url = self._repo.clone_url

    def get(self, path: str, **query: str | int) -> Any:
        """Read an address under the repository's own. An empty path is the repository itself."""
        return self._request("GET", path, query=query)

    def listing(self, path: str, key: str | None = None) -> list[Any]:
        """Read the first MAX_PAGES pages of a list. Some replies keep theirs under a `key`."""
        items: list[Any] = []
        for number in range(1, MAX_PAGES + 1):
            page = self.get(path, per_page=_PAGE_SIZE, page=number)
            if key:
                # Some of these hold fewer on a page than was asked for, but they give their total.
                items += page[key]
                is_last = not page[key] or len(items) >= page["total_count"]
            else:
                items += page
                is_last = len(page) < _PAGE_SIZE
            if is_last:
                break
        return items

    def run(self, number: int) -> Run:
        """Describe a run's latest attempt."""
        workflow_run = _with_retries(lambda: self._repo.get_workflow_run(number))
        return _to_run(workflow_run.raw_data)

    def attempt(self, number: int, attempt: int) -> Run:
        return _to_run(self.get(f"actions/runs/{number}/attempts/{attempt}"))

    def pull_request_runs(self, workflow: str, sha: str) -> list[Run]:
        """List a workflow's latest runs for pull requests at this commit, the newest first."""
        path = f"actions/workflows/{workflow}/runs"
        page = self.get(path, head_sha=sha, event="pull_request", per_page=_PAGE_SIZE)
        return sorted(map(_to_run, page["workflow_runs"]), key=lambda run: run.id, reverse=True)

    def on_default_branch(self, sha: str) -> bool:
        """Check a commit's ancestry. A run's branch name could also be a tag's."""
        tip = _with_retries(lambda: self._repo.get_branch(self.default_branch).commit.sha)
        relation = _with_retries(lambda: self._repo.compare(tip, sha).status)
        return relation in ("identical", "behind")

    def merge_base(self, one: str, other: str) -> str | None:
        """Return the commit where two parted, or None if they have none in common."""
        comparison = self._comparison(one, other)
        return None if comparison is None else str(comparison["merge_base_commit"]["sha"])

    def changed_paths(self, target: str, head: str) -> list[str]:
        """List what `head` changes since it left `target`, with both names of a renamed file.

        GitHub gives at most 300 files. The list is empty if the two have nothing in common.
        """
        comparison = self._comparison(target, head) or {}
        files = comparison.get("files", [])
        old_names = [file["previous_filename"] for file in files if file.get("previous_filename")]
        return [file["filename"] for file in files] + old_names

    def pull(self, number: int) -> Pull:
        return _to_pull(_with_retries(lambda: self._repo.get_pull(number)))

    def pull_events(self, number: int) -> list[PullEvent] | None:
        """List a pull request's events, or return None if there are too many to see the latest."""
        events = self.listing(f"issues/{number}/events")
        if len(events) >= MAX_PAGES * _PAGE_SIZE:
            return None
        return [_to_event(event) for event in events]

    def has_commit(self, pull: Pull, sha: str) -> bool:
        """Look for a commit among a pull request's first 250, which are all GitHub lists."""
        if sha == pull.sha:
            return True

        def search() -> bool:
            commits = self._repo.get_pull(pull.number).get_commits()
            return any(commit.sha == sha for commit in commits)

        return _with_retries(search)

    def pulls_from(self, owner: str | None, branch: str | None) -> list[Pull]:
        """List a branch's pull requests or, if its fork is gone, the latest changed ones."""

        def read() -> list[Pull]:
            if owner and branch:
                pulls = self._repo.get_pulls(state="all", head=f"{owner}:{branch}")
            else:
                pulls = self._repo.get_pulls(state="all", sort="updated", direction="desc")
            return _first_pulls(pulls, RECENT_PULLS)

        return _with_retries(read)

    def open_pulls(self, most: int) -> list[Pull]:
        """List the newest open pull requests into the default branch."""
        pulls = self._repo.get_pulls(state="open", base=self.default_branch)
        return _with_retries(lambda: _first_pulls(pulls, most))

    def artifacts(self, run: int) -> list[str]:
        """Name a run's artifacts, of all its attempts."""
        return _with_retries(lambda: [item.name for item in self._unexpired_artifacts(run)])

    def artifact(self, run: int, name: str, max_bytes: int) -> bytes | None:
        """Download up to `max_bytes` of an artifact's zip, or return None if there is none."""

        def find_and_download() -> bytes | None:
            for item in self._unexpired_artifacts(run):
                if item.name == name:
                    return self._download(item.archive_download_url, max_bytes)
            return None

        return _with_retries(find_and_download)

    def keep_one_comment(
        self, number: int, author: str, marker: str, body: str, newest: Callable[[list[str]], str]
    ) -> str:
        """Leave exactly one comment by `author` that starts with `marker`, and return its text.

        Every attempt starts by looking, so a POST whose reply was lost is not repeated. If two runs
        both post, each then keeps the first comment and gives it the `newest` text.
        """

        def attempt() -> str:
            pull = self._repo.get_pull(number)
            comments = _marked_comments(pull, author, marker)
            _log.debug("Pull request %d has %d comments of ours.", number, len(comments))
            if not comments:
                posted = pull.create_issue_comment(body)
                comments = _marked_comments(pull, author, marker)
                if not comments:  # the list may lag behind the POST
                    comments = [posted]
            existing_texts = [comment.body for comment in comments]
            text = newest([body, *existing_texts])
            first, *duplicates = comments
            if text != first.body:
                first.edit(text)
            for duplicate in duplicates:
                with suppress(github.UnknownObjectException):  # the other run was quicker
                    duplicate.delete()
            return text

        return _with_retries(attempt)

    def remove_comment(self, identifier: int) -> None:
        self._request("DELETE", f"issues/comments/{identifier}")

    def set_status(self, sha: str, context: str, state: str, description: str, url: str) -> None:
        # By hand, since get_commit() would first fetch the whole commit, diff and all.
        status = {
            "state": state,
            "context": context,
            "description": description[:_MAX_DESCRIPTION_CHARACTERS],
            "target_url": url,
        }
        self._request("POST", f"statuses/{sha}", body=status)

    def rebuild_pages(self) -> None:
        """Start a Pages build, if there is a site: a push with a workflow's token does not."""
        if self._repo.has_pages:
            self._request("POST", "pages/builds")

    def _comparison(self, one: str, other: str) -> Any:
        """Return the first page, which has the files, or None if the two share no commit."""
        try:
            return self.get(f"compare/{one}...{other}", per_page=1)
        except GitHubError as error:
            if error.status != 404:
                raise
            return None

    def _request(
        self,
        method: str,
        path: str,
        *,
        query: dict[str, Any] | None = None,
        body: dict[str, str] | None = None,
    ) -> Any:
        """Send a request that is harmless to repeat, and return the reply's JSON."""
        address = f"{self._repo.url}/{path}".rstrip("/")
        send = self._repo.requester.requestJsonAndCheck
        _headers, reply = _with_retries(lambda: send(method, address, parameters=query, input=body))
        return reply

    def _unexpired_artifacts(self, run: int) -> Iterator[Artifact]:
        for item in self._repo.get_workflow_run(run).get_artifacts():
            if not item.expired:
                yield item

    def _download(self, url: str, max_bytes: int) -> bytes:
        # httpx drops the token when the redirect leaves the API's host.
        headers = {"Authorization": f"Bearer {self._token}"}
        with httpx2.stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_DOWNLOAD_TIMEOUT_SECONDS
        ) as reply:
            if reply.is_error:
                raise github.GithubException(reply.status_code, headers=dict(reply.headers))
            return read_up_to(reply.iter_bytes(), max_bytes)


def _marked_comments(pull: PullRequest, author: str, marker: str) -> list[IssueComment]:
    return [
        comment
        for comment in pull.get_issue_comments()
        if comment.user and comment.user.login == author and comment.body.startswith(marker)
    ]


def _first_pulls(pulls: Iterable[PullRequest], count: int) -> list[Pull]:
    return [_to_pull(pull) for pull in islice(pulls, count)]


def _to_run(data: dict[str, Any]) -> Run:
    head_repository = data.get("head_repository") or {}
    head_owner = head_repository.get("owner") or {}
    workflow_path, _, _ = data["path"].partition("@")
    return Run(
        id=data["id"],
        attempt=data.get("run_attempt", 1),
        event=data["event"],
        workflow=workflow_path.removeprefix(".github/workflows/"),
        title=data["display_title"],
        created=datetime.fromisoformat(data["created_at"]),
        started=data.get("run_started_at") or data["created_at"],
        conclusion=data["conclusion"] if data["status"] == "completed" else None,
        url=data["html_url"],
        branch=data["head_branch"],
        sha=data["head_sha"],
        head_repository=head_repository.get("id"),
        head_owner=head_owner.get("login"),
    )


def _to_pull(pull: PullRequest) -> Pull:
    head = pull.head
    user = pull.user
    return Pull(
        number=pull.number,
        open=pull.state == "open",
        base=pull.base.ref,
        base_sha=pull.base.sha,
        branch=head.ref,
        sha=head.sha,
        head_repository=head.repo.id if head.repo else None,
        title=pull.title,
        url=pull.html_url,
        author=user.login if user else "ghost",  # GitHub's own name for a deleted account
        account=user.id if user else None,
        labels=tuple(label.name for label in pull.labels),
    )


def _to_event(data: dict[str, Any]) -> PullEvent:
    label = data.get("label") or {}
    return PullEvent(
        kind=data["event"],
        created=datetime.fromisoformat(data["created_at"]),
        label=label.get("name"),
        commit=data.get("commit_id"),
    )


def _seconds_to_wait(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    if isinstance(error, _TransientGitHubError) and error.lifts_in is not None:
        return error.lifts_in
    return RETRY_SECONDS * state.attempt_number


def _should_give_up(state: tenacity.RetryCallState) -> bool:
    return state.attempt_number >= ATTEMPTS or state.upcoming_sleep > MAX_WAIT_SECONDS


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(_TransientGitHubError),
    wait=_seconds_to_wait,
    stop=_should_give_up,
    reraise=True,
)
def _with_retries(call: Callable[[], T]) -> T:
    """Retry through outages and short rate limits. No message quotes GitHub's reply."""
    try:
        return call()
    except github.GithubException as error:
        failure = _explain_status(error)
    except (requests.RequestException, httpx2.HTTPError) as error:
        problem = f"The connection to GitHub failed ({type(error).__name__})."
        failure = _TransientGitHubError(problem)
    _log.debug("An attempt failed: %s", failure)
    raise failure


def _explain_status(error: github.GithubException) -> GitHubError:
    lifts_in = _rate_limit_seconds(error)
    if lifts_in is not None:
        return _TransientGitHubError(f"GitHub's rate limit lifts in {lifts_in:.0f} s.", lifts_in)
    problem = f"GitHub answered {error.status}."
    if error.status in (401, 403, 404):
        return GitHubError(f"{problem} {_PERMISSIONS}", error.status)
    if error.status < 500:
        return GitHubError(problem)
    return _TransientGitHubError(problem)


def _rate_limit_seconds(error: github.GithubException) -> float | None:
    """Return how long a rate limit lasts, or None if the error is not one."""
    if error.status not in (403, 429):
        return None
    stated_headers = error.headers or {}
    headers = {name.lower(): str(value) for name, value in stated_headers.items()}
    retry_after = headers.get("retry-after", "")
    if retry_after.isdecimal():
        return float(retry_after)
    reset_time = headers.get("x-ratelimit-reset", "")
    if headers.get("x-ratelimit-remaining") == "0" and reset_time.isdecimal():
        return max(float(reset_time) - time.time(), 0) + 1
    is_secondary_limit = error.status == 429 or isinstance(error, github.RateLimitExceededException)
    return _UNSTATED_WAIT_SECONDS if is_secondary_limit else None
