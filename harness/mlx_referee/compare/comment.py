"""`referee compare-comment`: publish a finished comparison on its pull request.

As with a contest, GitHub's API says which pull request and commit it was. The artifacts are
treated as hostile: each is validated, and the joint table is worked out here.
"""

import io
import re
import zipfile
import zlib
from dataclasses import dataclass

from msgspec.structs import replace

from mlx_referee.compare.conclusion import conclude, record_faults
from mlx_referee.compare.pulls import compared_pulls, open_or_last, possible_pulls, status_context
from mlx_referee.compare.report import markdown
from mlx_referee.compare.validate import validate_comparison
from mlx_referee.compare.wording import headline
from mlx_referee.contest.comment.text import STATES, newest, stamp_line, stamp_of
from mlx_referee.contest.validation.artifact import MAX_ARCHIVE_BYTES
from mlx_referee.formats.comparison import FILE_NAME, MAX_MODELS, Comparison
from mlx_referee.progress import Progress
from mlx_referee.publish.runs import connect
from mlx_referee.services.github import GitHub, GitHubError, Pull, Run
from mlx_referee.storage.runner_files import add_to_summary, set_output

MARKER = "<!-- mlx-referee compare comparison "
_FOOT = (
    "\n<sub>Commit {commit}, in [this run]({url}). A pull request can change how it is compared,"
    " so read its changes too.</sub>\n"
)
_MISSING = "A job of this run failed before it had a result, so a model is missing. See its log."
_ANOTHER_TARGET = (
    "The run compared with another branch than this pull request's target. To start a new run,"
    " push a commit, or close the pull request and reopen it."
)
_SEVERAL_TARGETS = (
    "This commit has pull requests into several branches, and the run that passed does not say"
    " which it was for. Run `referee compare-workflows` again, so that runs are named by their"
    " target, and push a commit."
)


class NoResultError(Exception):
    """Why nothing in a run's artifacts is believed."""


@dataclass(frozen=True)
class Report:
    """A comment's text, and the state and description of its status."""

    text: str
    state: str
    description: str
    has_result: bool


def publish(run_id: int, workflow: str, author: str, progress: Progress) -> None:
    api = connect()
    run = api.run(run_id)
    ours = (run.event, run.workflow) == ("pull_request", workflow)
    if run.conclusion in (None, "skipped") or not ours or not (pulls := possible_pulls(api, run)):
        progress.note("That run is not a finished comparison of a pull request here.")
        return
    if run.conclusion == "cancelled" and all(pull.sha != run.sha for pull in pulls):
        progress.note("A newer push cancelled that comparison.")
        return
    try:
        comparison = _joined(_parts(api, run), run.sha)
        compared = compared_pulls(api, run, pulls, comparison)
        if not compared:
            raise NoResultError(_ANOTHER_TARGET)
    except NoResultError as error:
        report = _no_result(str(error), run)
    else:
        pulls = compared
        report = _report(comparison, run)
    may_be_anothers_pass = len(pulls) > 1 and report.state == "success"
    pulls = open_or_last(pulls)
    add_to_summary(report.text)
    set_output("pull-request", pulls[-1].number)

    refusals = []
    for pull in pulls:
        told = report
        if may_be_anothers_pass and pull.base == api.default_branch:
            told = _no_result(_SEVERAL_TARGETS, run)
        try:
            _tell(api, run, pull, told, author)
            progress.note(f"Pull request {pull.number}: {told.description}")
        except GitHubError as error:  # one that is locked must not keep the others waiting
            refusals.append(error)
    if refusals:
        raise refusals[0]


def _report(comparison: Comparison, run: Run) -> Report:
    state = STATES[comparison.status]
    description = headline(comparison)
    text = markdown(comparison, [] if run.conclusion == "success" else [_MISSING])
    if run.conclusion != "success" and state == "success":
        state = "error"
        description = "Incomplete: a model is missing."
        text = text.replace(headline(comparison), description, 1)
    return Report(text + _foot(run), state, description, has_result=True)


def _no_result(reason: str, run: Run) -> Report:
    text = f"### referee compare\n\n**No result.** {reason}\n"
    return Report(text + _foot(run), "error", "No result.", has_result=False)


def _foot(run: Run) -> str:
    return _FOOT.format(commit=run.sha, url=run.url)


def _tell(api: GitHub, run: Run, pull: Pull, report: Report, author: str) -> None:
    outranked = False
    try:
        if pull.sha == run.sha:
            body = stamp_line(MARKER, run.id, run.attempt, run.sha, report.has_result) + report.text
            standing = api.keep_one_comment(pull.number, author, MARKER, body, newest)
            outranked = standing != body and stamp_of(standing).commit == run.sha
    finally:  # a locked pull request takes no comment, but its commit still takes a status
        if not outranked:
            context = status_context(pull, api.default_branch)
            api.set_status(run.sha, context, report.state, report.description, run.url)


def _parts(api: GitHub, run: Run) -> list[Comparison]:
    """Fetch each job's latest artifact. A job that was not run again keeps its earlier one."""
    named = (re.fullmatch(r"compare-([0-9]{1,3})-([0-9]{1,4})", n) for n in api.artifacts(run.id))
    latest = {int(m[1]): m[0] for m in sorted(filter(None, named), key=lambda m: int(m[2]))}
    if not latest:
        raise NoResultError("The run left no artifact. Its log has the cause.")
    if len(latest) > MAX_MODELS:
        raise NoResultError(f"The run has more than {MAX_MODELS} results.")
    archives = (api.artifact(run.id, latest[job], MAX_ARCHIVE_BYTES) for job in sorted(latest))
    return [_opened(archive or b"") for archive in archives]


def _opened(archive: bytes) -> Comparison:
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as zipped, zipped.open(FILE_NAME) as file:
            bounded = zipped.getinfo(FILE_NAME).compress_type <= zipfile.ZIP_DEFLATED
            content = file.read(MAX_ARCHIVE_BYTES) if bounded else b""
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError):
        content = b""
    if (comparison := validate_comparison(content)[1]) is None:
        raise NoResultError("The run's files did not pass validation, so none is believed.")
    return comparison


def _joined(parts: list[Comparison], commit: str) -> Comparison:
    first, models = parts[0], tuple(model for part in parts for model in part.models)
    terms = {(part.base, part.head, part.max_slowdown) for part in parts}
    if len(terms) > 1 or first.head.commit != commit:
        raise NoResultError("The run's files are not all of one comparison of this commit.")
    if len(models) > MAX_MODELS or any(record_faults(models)):
        raise NoResultError("The run has a model twice, or too many models.")
    troubles = sorted(filter(None, (p.trouble for p in parts)), key=lambda t: t.side != "candidate")
    trouble, quick = next(iter(troubles), None), any(part.quick for part in parts)
    return conclude(replace(first, models=models, trouble=trouble, quick=quick))
