"""Posts a finished run's result on a pull request, as one comment and one commit status.

A comment's hidden first line is its stamp, which says what it is about and which run wrote it.
Comments outlive the release that posted them, so the form of that line must never change.
"""

import re
from dataclasses import dataclass
from typing import Literal

from mlx_referee.formats.types import Status
from mlx_referee.services.github import GitHub, Pull, Run

CommitState = Literal["success", "failure", "error", "pending"]
COMMIT_STATES: dict[Status, CommitState] = {
    "passed": "success",
    "failed": "failure",
    "incomplete": "error",
}
_NO_COMMIT = "none"
_STAMP = re.compile(
    r"<!-- mlx-referee \S+ \S+ run=(?P<run>\d+) attempt=(?P<attempt>\d+)"
    r" commit=(?P<commit>\w+) result=(?P<result>\d) -->"
)


@dataclass(frozen=True, kw_only=True)
class RunReport:
    """What to say of a run: its comment's text, and its status's state and description."""

    text: str
    state: CommitState
    description: str
    has_result: bool


@dataclass(frozen=True, kw_only=True)
class Destination:
    """Where a report goes. All of it comes from GitHub's API or from trusted settings."""

    pull: Pull
    commit: str | None
    """None if the run named no commit of this pull request. It then sets no status."""
    author: str
    """The account whose comments are the referee's. Anyone else can paste a marker."""
    marker: str
    status_context: str
    comments_after_a_push: bool = False
    """Whether to comment even if the pull request has moved on from `commit`."""


@dataclass(frozen=True, kw_only=True)
class _Stamp:
    """The defaults are for a comment whose stamp cannot be read, which any run replaces."""

    run: int = 0
    attempt: int = 0
    commit: str = _NO_COMMIT
    has_result: bool = False


def comment_marker(name: str, kind: str) -> str:
    """Return how a comment of this kind starts. A pull request keeps one for each marker."""
    return f"<!-- mlx-referee {name} {kind} "


def post_report(api: GitHub, run: Run, report: RunReport, destination: Destination) -> bool:
    """Update the comment and set the status.

    Return False, with both left as they were, if another run's report on this commit stands.
    """
    commit = destination.commit
    is_current = commit in (None, destination.pull.sha)
    outranked = False
    try:
        if is_current or destination.comments_after_a_push:
            body = _stamp_line(run, report, destination) + report.text
            standing = api.keep_one_comment(
                destination.pull.number,
                author=destination.author,
                marker=destination.marker,
                body=body,
                newest=_newest,
            )
            outranked = standing != body and _stamp_of(standing).commit == commit
    finally:  # a locked pull request takes no comment, but its commit still takes a status
        if commit is not None and not outranked:
            api.set_status(
                commit,
                context=destination.status_context,
                state=report.state,
                description=report.description,
                url=run.url,
            )
    return not outranked


def _stamp_line(run: Run, report: RunReport, destination: Destination) -> str:
    commit = destination.commit or _NO_COMMIT
    return (
        f"{destination.marker}run={run.id} attempt={run.attempt}"
        f" commit={commit} result={report.has_result:d} -->\n"
    )


def _stamp_of(body: str) -> _Stamp:
    found = _STAMP.match(body)
    if found is None:
        return _Stamp()
    return _Stamp(
        run=int(found["run"]),
        attempt=int(found["attempt"]),
        commit=found["commit"],
        has_result=found["result"] == "1",
    )


def _newest(bodies: list[str]) -> str:
    """Pick the latest run's comment, but let no dead or misdirected run hide a result."""
    stamps = {body: _stamp_of(body) for body in bodies}
    commits_with_a_result = {stamp.commit for stamp in stamps.values() if stamp.has_result}

    def would_hide_a_result(stamp: _Stamp) -> bool:
        if stamp.has_result:
            return False
        if stamp.commit == _NO_COMMIT:
            return bool(commits_with_a_result)
        return stamp.commit in commits_with_a_result

    eligible = [body for body, stamp in stamps.items() if not would_hide_a_result(stamp)]
    return max(eligible, key=lambda body: (stamps[body].run, stamps[body].attempt))
