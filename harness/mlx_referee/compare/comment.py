"""`referee compare-comment`: publish a finished comparison on its pull request.

As with a contest, GitHub's API says which pull request and commit it was. The artifacts are
treated as hostile: each is validated, and the joint table is worked out here.
"""

import re

from msgspec.structs import replace

from mlx_referee.compare.conclusion import conclude, record_faults
from mlx_referee.compare.pulls import compared_pulls, open_or_last, possible_pulls, status_context
from mlx_referee.compare.report import markdown
from mlx_referee.compare.validate import validate_comparison
from mlx_referee.compare.wording import headline
from mlx_referee.formats.comparison import FILE_NAME, MAX_MODELS, Comparison, Trouble
from mlx_referee.progress import Progress
from mlx_referee.publish.archives import ArchiveError, read_archive
from mlx_referee.publish.comments import (
    COMMIT_STATES,
    Destination,
    RunReport,
    comment_marker,
    post_report,
)
from mlx_referee.publish.runs import (
    connect,
    download_archive,
    has_finished,
    is_pull_request_run,
    was_cancelled_by_a_push,
)
from mlx_referee.services.github import GitHub, GitHubError, Pull, Run
from mlx_referee.storage.runner_files import add_to_summary, set_output

MARKER = comment_marker("compare", "comparison")
_ARTIFACT_NAME = re.compile(r"compare-(?P<job>[0-9]{1,3})-(?P<attempt>[0-9]{1,4})")
_INVALID = "The run's files did not pass validation, so none is believed."
_FOOTER = (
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


def publish(run_id: int, workflow: str, author: str, progress: Progress) -> None:
    api = connect()
    run = api.run(run_id)
    pulls: list[Pull] = []
    if has_finished(run) and is_pull_request_run(run, workflow):
        pulls = possible_pulls(api, run)
    if not pulls:
        progress.note("That run is not a finished comparison of a pull request here.")
        return
    if was_cancelled_by_a_push(run, pulls):
        progress.note("A newer push cancelled that comparison.")
        return

    try:
        comparison = _join(_fetch_parts(api, run), run.sha)
        compared = compared_pulls(api, run, pulls, comparison)
        if not compared:
            raise NoResultError(_ANOTHER_TARGET)
    except NoResultError as error:
        report = _no_result_report(str(error), run)
    else:
        pulls = compared
        report = _result_report(comparison, run)
    pass_may_be_another_targets = len(pulls) > 1 and report.state == "success"
    pulls = open_or_last(pulls)
    add_to_summary(report.text)  # first, so that it is there even if the token cannot write
    set_output("pull-request", pulls[-1].number)

    reports = {}
    for pull in pulls:
        if pass_may_be_another_targets and pull.base == api.default_branch:
            reports[pull] = _no_result_report(_SEVERAL_TARGETS, run)
        else:
            reports[pull] = report
    _post_each(api, run, reports, author=author, progress=progress)


def _post_each(
    api: GitHub, run: Run, reports: dict[Pull, RunReport], *, author: str, progress: Progress
) -> None:
    refusals = []
    for pull, report in reports.items():
        destination = Destination(
            pull=pull,
            commit=run.sha,
            author=author,
            marker=MARKER,
            status_context=status_context(pull, api.default_branch),
        )
        try:
            post_report(api, run, report, destination)
        except GitHubError as error:  # one that is locked must not keep the others waiting
            refusals.append(error)
        else:
            progress.note(f"Pull request {pull.number}: {report.description}")
    if refusals:
        raise refusals[0]


def _result_report(comparison: Comparison, run: Run) -> RunReport:
    a_job_failed = run.conclusion != "success"
    state = COMMIT_STATES[comparison.status]
    description = headline(comparison)
    text = markdown(comparison, [_MISSING] if a_job_failed else [])
    if a_job_failed and state == "success":
        state = "error"
        description = "Incomplete: a model is missing."
        text = text.replace(headline(comparison), description, 1)
    return RunReport(
        text=text + _footer(run), state=state, description=description, has_result=True
    )


def _no_result_report(reason: str, run: Run) -> RunReport:
    text = f"### referee compare\n\n**No result.** {reason}\n"
    return RunReport(
        text=text + _footer(run), state="error", description="No result.", has_result=False
    )


def _footer(run: Run) -> str:
    return _FOOTER.format(commit=run.sha, url=run.url)


def _fetch_parts(api: GitHub, run: Run) -> list[Comparison]:
    """Fetch and validate each job's comparison."""
    names = _latest_artifacts(api.artifacts(run.id))
    if not names:
        raise NoResultError("The run left no artifact. Its log has the cause.")
    if len(names) > MAX_MODELS:
        raise NoResultError(f"The run has more than {MAX_MODELS} results.")
    return [_fetch_part(api, run, name) for name in names]


def _latest_artifacts(names: list[str]) -> list[str]:
    """Name each job's latest artifact. A job that was not run again keeps its earlier one."""
    matches = []
    for name in names:
        if match := _ARTIFACT_NAME.fullmatch(name):
            matches.append(match)
    latest_by_job = {}
    for match in sorted(matches, key=lambda match: int(match["attempt"])):
        latest_by_job[int(match["job"])] = match.string
    return [latest_by_job[job] for job in sorted(latest_by_job)]


def _fetch_part(api: GitHub, run: Run, name: str) -> Comparison:
    archive = download_archive(api, run, name)
    if archive is None:
        raise NoResultError(_INVALID)
    try:
        # No allow-list: a workflow may upload more files beside the report, and none is used.
        files = read_archive(archive)
    except ArchiveError as error:
        raise NoResultError(f"{_INVALID} {error}") from None
    _, comparison = validate_comparison(files.get(FILE_NAME, b""))
    if comparison is None:
        raise NoResultError(_INVALID)
    return comparison


def _join(parts: list[Comparison], commit: str) -> Comparison:
    """Make one comparison of the jobs' models, and work out its verdict."""
    first = parts[0]
    terms = {(part.base, part.head, part.max_slowdown, part.rule_version) for part in parts}
    if len(terms) > 1 or first.head.commit != commit:
        raise NoResultError("The run's files are not all of one comparison of this commit.")
    models = tuple(model for part in parts for model in part.models)
    if len(models) > MAX_MODELS or any(record_faults(models)):
        raise NoResultError("The run has a model twice, or too many models.")
    quick = any(part.quick for part in parts)
    return conclude(replace(first, models=models, trouble=_main_trouble(parts), quick=quick))


def _main_trouble(parts: list[Comparison]) -> Trouble | None:
    """Return the first trouble that is the candidate's fault, or else the first of any."""
    troubles = [part.trouble for part in parts if part.trouble]
    for trouble in troubles:
        if trouble.side == "candidate":
            return trouble
    return troubles[0] if troubles else None
