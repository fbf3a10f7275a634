"""GitHub through PyGithub, with bounded waits and no blind retry of a POST."""

import logging
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import github
import httpx2
import requests
from github.IssueComment import IssueComment
from github.PullRequest import PullRequest

from mlx_referee.errors import RefereeError
from mlx_referee.storage.files import read_up_to

_log = logging.getLogger(__name__)
T = TypeVar("T")
ATTEMPTS = 4
RETRY_SECONDS = 1.0
MAX_WAIT_SECONDS = 180
RECENT_PULLS = 300
MAX_PAGES = 30
_PAGE_SIZE = 100
_PERMISSIONS = (
    "The token needs actions: read and contents: read; to comment, pull-requests: write and"
    " statuses: write; for the board, pull-requests: read and pages: write. The run and the pull"
    " request must exist, and a locked one takes no comment."
)


class GitHubError(RefereeError):
    """`status` is set when GitHub refused the token, or said that there is no such thing."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Run:
    """A workflow run as the API describes it. `head_*` is None for a deleted fork."""

    id: int
    attempt: int
    event: str
    workflow: str
    title: str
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


def api_url() -> str:
    return os.environ.get("GITHUB_API_URL") or "https://api.github.com"


class GitHub:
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
        self.id, self.default_branch = self._repo.id, self._repo.default_branch
        self.clone_url = self._repo.clone_url

    def get(self, path: str, **query: str | int) -> Any:
        """Read an address under the repository's own. An empty path is the repository itself."""
        address = f"{self._repo.url}/{path}".rstrip("/")
        request = self._repo.requester.requestJsonAndCheck
        return _with_retries(lambda: request("GET", address, parameters=query))[1]

    def listing(self, path: str, key: str | None = None) -> list[Any]:
        """Read the first MAX_PAGES pages of a list. Some replies keep theirs under a `key`."""
        items: list[Any] = []
        for number in range(1, MAX_PAGES + 1):
            page = self.get(path, per_page=_PAGE_SIZE, page=number)
            items += (found := page[key] if key else page)
            # Some of those hold fewer on a page than was asked for, but they give their total.
            if not found or (len(items) >= page["total_count"] if key else len(found) < _PAGE_SIZE):
                break
        return items

    def run(self, number: int) -> Run:
        """Describe a run's latest attempt."""
        return _run(_with_retries(lambda: self._repo.get_workflow_run(number)).raw_data)

    def attempt(self, number: int, attempt: int) -> Run:
        address = f"{self._repo.url}/actions/runs/{number}/attempts/{attempt}"
        return _run(
            _with_retries(lambda: self._repo.requester.requestJsonAndCheck("GET", address))[1]
        )

    def on_default_branch(self, sha: str) -> bool:
        """Check a commit's ancestry. A run's branch name could also be a tag's."""
        tip = _with_retries(lambda: self._repo.get_branch(self.default_branch).commit.sha)
        return _with_retries(lambda: self._repo.compare(tip, sha).status) in ("identical", "behind")

    def merge_base(self, one: str, other: str) -> str | None:
        """Return the commit where two parted, or None if they have none in common."""
        try:
            return str(self.get(f"compare/{one}...{other}", per_page=1)["merge_base_commit"]["sha"])
        except GitHubError as error:
            if error.status != 404:
                raise
            return None

    def pull(self, number: int) -> Pull:
        return _pull(_with_retries(lambda: self._repo.get_pull(number)))

    def has_commit(self, pull: Pull, sha: str) -> bool:
        """Look for a commit among a pull request's first 250, which are all GitHub lists."""
        return sha == pull.sha or _with_retries(
            lambda: any(
                commit.sha == sha for commit in self._repo.get_pull(pull.number).get_commits()
            )
        )

    def pulls_from(self, owner: str | None, branch: str | None) -> list[Pull]:
        """List a branch's pull requests or, if its fork is gone, the latest changed ones."""

        def listed() -> Iterable[PullRequest]:
            if owner and branch:
                return self._repo.get_pulls(state="all", head=f"{owner}:{branch}")
            return self._repo.get_pulls(state="all", sort="updated", direction="desc")

        return _with_retries(lambda: list(map(_pull, islice(listed(), RECENT_PULLS))))

    def open_pulls(self, most: int) -> list[Pull]:
        """List the newest open pull requests into the default branch."""
        listed = self._repo.get_pulls(state="open", base=self.default_branch)
        return _with_retries(lambda: list(map(_pull, islice(listed, most))))

    def artifacts(self, run: int) -> list[str]:
        """Name a run's artifacts, of all its attempts."""
        listed = _with_retries(lambda: list(self._repo.get_workflow_run(run).get_artifacts()))
        return [item.name for item in listed if not item.expired]

    def artifact(self, run: int, name: str, max_bytes: int) -> bytes | None:
        """Download up to `max_bytes` of an artifact's zip, or return None if there is none."""

        def download() -> bytes | None:
            listed = self._repo.get_workflow_run(run).get_artifacts()
            found = next((item for item in listed if item.name == name and not item.expired), None)
            if found is None:
                return None
            # httpx drops the token when the redirect leaves the API's host.
            headers = {"Authorization": f"Bearer {self._token}"}
            url = found.archive_download_url
            with httpx2.stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=60
            ) as reply:
                if reply.is_error:
                    raise github.GithubException(reply.status_code, headers=dict(reply.headers))
                return read_up_to(reply.iter_bytes(), max_bytes)

        return _with_retries(download)

    def keep_one_comment(
        self, number: int, author: str, marker: str, body: str, newest: Callable[[list[str]], str]
    ) -> str:
        """Leave exactly one comment by `author` that starts with `marker`, and return its text.

        Every attempt starts by looking, so a POST whose reply was lost is not repeated. If two runs
        both post, each then keeps the first comment and gives it the `newest` text.
        """

        def attempt() -> str:
            pull = self._repo.get_pull(number)

            def ours() -> list[IssueComment]:
                return [
                    comment
                    for comment in pull.get_issue_comments()
                    if comment.user
                    and comment.user.login == author
                    and comment.body.startswith(marker)
                ]

            comments = ours()
            _log.debug("Pull request %d has %d comments of ours.", number, len(comments))
            if not comments:
                posted = pull.create_issue_comment(body)
                comments = ours() or [posted]
            first, *extra = comments
            if (text := newest([body, *(comment.body for comment in comments)])) != first.body:
                first.edit(text)
            for comment in extra:
                with suppress(github.UnknownObjectException):  # the other run was quicker
                    comment.delete()
            return text

        return _with_retries(attempt)

    def remove_comment(self, identifier: int) -> None:
        address = f"{self._repo.url}/issues/comments/{identifier}"
        _with_retries(lambda: self._repo.requester.requestJsonAndCheck("DELETE", address))

    def set_status(self, sha: str, context: str, state: str, description: str, url: str) -> None:
        # By hand, since get_commit() would first fetch the whole commit, diff and all.
        status = {
            "state": state,
            "context": context,
            "description": description[:140],
            "target_url": url,
        }
        address = f"{self._repo.url}/statuses/{sha}"
        _with_retries(
            lambda: self._repo.requester.requestJsonAndCheck("POST", address, input=status)
        )

    def rebuild_pages(self) -> None:
        """Start a Pages build, if there is a site: a push with a workflow's token does not."""
        if self._repo.has_pages:
            address = f"{self._repo.url}/pages/builds"
            _with_retries(lambda: self._repo.requester.requestJsonAndCheck("POST", address))


def _run(data: dict[str, Any]) -> Run:
    head = data.get("head_repository") or {}
    return Run(
        id=data["id"],
        attempt=data.get("run_attempt", 1),
        event=data["event"],
        workflow=data["path"].partition("@")[0].removeprefix(".github/workflows/"),
        title=data["display_title"],
        started=data.get("run_started_at") or data["created_at"],
        conclusion=data["conclusion"] if data["status"] == "completed" else None,
        url=data["html_url"],
        branch=data["head_branch"],
        sha=data["head_sha"],
        head_repository=head.get("id"),
        head_owner=(head.get("owner") or {}).get("login"),
    )


def _pull(pull: PullRequest) -> Pull:
    head, user = pull.head, pull.user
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
    )


def _with_retries(call: Callable[[], T]) -> T:
    """Retry through outages and short rate limits. No message quotes GitHub's reply."""
    for attempt in range(1, ATTEMPTS + 1):
        wait = RETRY_SECONDS * attempt
        try:
            return call()
        except github.GithubException as error:
            problem = f"GitHub answered {error.status}."
            if (limited := _rate_limit_wait(error)) is not None:
                problem, wait = f"GitHub's rate limit lifts in {limited:.0f} s.", limited
            elif error.status in (401, 403, 404):
                raise GitHubError(f"{problem} {_PERMISSIONS}", error.status) from None
            elif error.status < 500:
                raise GitHubError(problem) from None
        except (requests.RequestException, httpx2.HTTPError) as error:
            problem = f"The connection to GitHub failed ({type(error).__name__})."
        _log.debug("Attempt %d of %d: %s", attempt, ATTEMPTS, problem)
        if wait > MAX_WAIT_SECONDS or attempt == ATTEMPTS:
            break
        time.sleep(wait)
    raise GitHubError(f"{problem} Run this job again later.")


def _rate_limit_wait(error: github.GithubException) -> float | None:
    headers = {name.lower(): str(value) for name, value in (error.headers or {}).items()}
    if error.status not in (403, 429):
        return None
    if headers.get("retry-after", "").isdecimal():
        return float(headers["retry-after"])
    if (
        headers.get("x-ratelimit-remaining") == "0"
        and headers.get("x-ratelimit-reset", "").isdecimal()
    ):
        return max(float(headers["x-ratelimit-reset"]) - time.time(), 0) + 1
    secondary = error.status == 429 or isinstance(error, github.RateLimitExceededException)
    return 60 if secondary else None
