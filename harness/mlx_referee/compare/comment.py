"""`referee compare-comment`: publish a finished comparison on its pull request.

As with a contest, GitHub's API says which pull request and commit it was. It also says whether a
change is accepted.
"""

import textwrap
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from mlx_referee.compare.acceptance import LABEL, LabelState, label_state, label_workflow
from mlx_referee.compare.artifacts import NoArtifactError, NoResultError, joint_comparison
from mlx_referee.compare.conclusion import (
    conclude,
    failing_findings,
    fails_its_grade,
    has_a_graded_difference,
)
from mlx_referee.compare.docs_only import are_all_documents
from mlx_referee.compare.pulls import compared_pulls, open_or_last, possible_pulls, status_context
from mlx_referee.compare.report import markdown
from mlx_referee.compare.wording import headline
from mlx_referee.formats.comparison import Comparison
from mlx_referee.progress import Progress
from mlx_referee.publish.comments import (
    COMMIT_STATES,
    Destination,
    RunReport,
    comment_marker,
    post_report,
)
from mlx_referee.publish.runs import (
    connect,
    has_finished,
    is_pull_request_run,
    was_cancelled_by_a_push,
)
from mlx_referee.services.github import GitHub, GitHubError, Pull, Run
from mlx_referee.storage.runner_files import add_to_summary, set_output

MARKER = comment_marker("compare", "comparison")
_MAX_RUNS_OF_A_COMMIT = 10
_MAX_POSTS = 3
_MAX_DESCRIPTION = 140
_NOT_A_COMPARISON = "That run is not a finished comparison of a pull request here."
_FOOTER = (
    "\n<sub>Commit {commit}, in [this run]({url}). A pull request can change how it is compared,"
    " so read its changes too.</sub>\n"
)
_SKIPPED = "Skipped: only documents have changed, so nothing was compared."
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
_EXPIRED = (
    "The label has changed, but the run's files have expired. To start a new run, push a commit, or"
    " close the pull request and reopen it."
)
_ACCEPTED = f"The label `{LABEL}` accepts the change in this commit. A later push voids it."
_ACCEPTABLE = f"If the change is meant, a maintainer can pass it by adding the label `{LABEL}`."
_NO_KL_LIMIT = (
    "A limit on the KL divergence counts here only as `max-kl` of the action that comments, since a"
    " pull request cannot change that."
)
_STALE = (
    f"The label `{LABEL}` does not count, since it is older than this run or than the last push."
    " To accept the change, take it off and put it on again."
)

_ReportByLabel = Callable[[LabelState], RunReport]


def publish(
    run_id: int, workflow: str, author: str, progress: Progress, max_kl: float | None = None
) -> None:
    """Publish a run of `workflow` or, after a run that the label started, its commit's runs."""
    api = connect()
    run = api.run(run_id)
    publisher = _Publisher(api, author, progress, max_kl)
    if has_finished(run) and is_pull_request_run(run, label_workflow(workflow)):
        publisher.publish_again(run, workflow)
    elif has_finished(run) and is_pull_request_run(run, workflow):
        publisher.publish(run)
    else:
        progress.note(_NOT_A_COMPARISON)


class _Publisher:
    def __init__(self, api: GitHub, author: str, progress: Progress, max_kl: float | None) -> None:
        self._api = api
        self._max_kl = max_kl
        self._author = author
        self._progress = progress

    def publish_again(self, label_run: Run, workflow: str) -> None:
        """Nothing is believed of the label's run but its branch and commit, which are GitHub's."""
        if all(pull.sha != label_run.sha for pull in possible_pulls(self._api, label_run)):
            self._progress.note("There has been a push since the label changed.")
            return
        runs = [
            run
            for run in self._api.pull_request_runs(workflow, label_run.sha)
            if has_finished(run)
            and run.head_repository == label_run.head_repository
            and run.branch == label_run.branch
        ]
        if not runs:
            self._progress.note("No comparison has finished yet. The label is read when one does.")
        # The newest may be for another target, or have no result. It outranks those that follow.
        for run in runs[:_MAX_RUNS_OF_A_COMMIT]:
            self.publish(run, is_repeat=True)

    def publish(self, run: Run, *, is_repeat: bool = False) -> None:
        pulls = possible_pulls(self._api, run)
        if not pulls:
            self._progress.note(_NOT_A_COMPARISON)
            return
        if was_cancelled_by_a_push(run, pulls):
            self._progress.note("A newer push cancelled that comparison.")
            return
        try:
            comparison = joint_comparison(self._api, run, self._max_kl)
            compared = compared_pulls(self._api, run, pulls, comparison)
            if not compared:
                raise NoResultError(_ANOTHER_TARGET)
        except NoResultError as error:
            without_a_result = {
                pull: _whatever_the_label(self._explain(error, run, pull, is_repeat=is_repeat))
                for pull in open_or_last(pulls)
            }
            self._post_each(run, without_a_result)
            return
        reports: dict[Pull, _ReportByLabel] = {}
        for pull in open_or_last(compared):
            can_pass = len(compared) == 1 or pull.base != self._api.default_branch
            reports[pull] = partial(_report, comparison, run, can_pass=can_pass)
        self._post_each(run, reports)

    def _explain(self, error: NoResultError, run: Run, pull: Pull, *, is_repeat: bool) -> RunReport:
        """Any pull request can leave no artifact, so only GitHub's own diff shows a fair skip."""
        if isinstance(error, NoArtifactError) and run.conclusion == "success":
            if are_all_documents(self._api.changed_paths(pull.base_sha, run.sha)):
                return _skipped_report(run)
            if is_repeat:  # it must displace the run's own result, which the label may have passed
                return _no_result_report(_EXPIRED, run, displaces_a_result=True)
        return _no_result_report(str(error), run)

    def _post_each(self, run: Run, reports: dict[Pull, _ReportByLabel]) -> None:
        set_output("pull-request", list(reports)[-1].number)
        refusals = []
        for pull, report_by_label in reports.items():
            try:
                self._post(run, pull, report_by_label)
            except GitHubError as error:  # one that is locked must not keep the others waiting
                refusals.append(error)
        if refusals:
            raise refusals[0]

    def _post(self, run: Run, pull: Pull, report_by_label: _ReportByLabel) -> None:
        """Look at the label again afterwards: a job that saw a later state may have been faster."""
        destination = Destination(
            pull=pull,
            commit=run.sha,
            author=self._author,
            marker=MARKER,
            status_context=status_context(pull, self._api.default_branch),
        )
        posted = None
        for _ in range(_MAX_POSTS):
            report = report_by_label(label_state(self._api, pull.number, run))
            if report == posted:
                break
            add_to_summary(report.text)  # first, so that it is there even if the token cannot write
            if post_report(self._api, run, report, destination):
                self._progress.note(f"Pull request {pull.number}: {report.description}")
            posted = report


def _report(comparison: Comparison, run: Run, label: LabelState, *, can_pass: bool) -> RunReport:
    """`can_pass` is false if a pass may have been against another target."""
    accepted = conclude(replace(comparison, accept_change=True))
    a_job_failed = run.conclusion != "success"
    notices = [_MISSING] if a_job_failed else []
    if _has_a_change(comparison):
        if label == "accepts":
            notices.append(_ACCEPTED)
        elif label == "stale":
            notices.append(_STALE)
        elif accepted.status == "passed" and can_pass and not a_job_failed:
            notices.append(_ACCEPTABLE)
    if label == "accepts":
        comparison = accepted
    elif comparison.max_kl is None and any(map(has_a_graded_difference, comparison.models)):
        notices.append(_NO_KL_LIMIT)
    state = COMMIT_STATES[comparison.status]
    description = headline(comparison)
    text = markdown(comparison, notices)
    if state == "success" and a_job_failed:
        state = "error"
        description = "Incomplete: a model is missing."
        text = text.replace(headline(comparison), description, 1)
    if state == "success" and not can_pass:
        return _no_result_report(_SEVERAL_TARGETS, run)
    return RunReport(
        text=text + _footer(run), state=state, description=_shortened(description), has_result=True
    )


def _shortened(description: str) -> str:
    """GitHub would cut it anywhere, and make `--time 1` of `--time 12`."""
    return textwrap.shorten(
        description, _MAX_DESCRIPTION, placeholder=" ...", break_on_hyphens=False
    )


def _has_a_change(comparison: Comparison) -> bool:
    """One that is under the limit on the KL divergence needs no label."""
    max_kl = comparison.max_kl
    return any(
        fails_its_grade(model, False, max_kl)
        or any(each.verdict == "changed" for each in failing_findings(model, False, max_kl))
        for model in comparison.models
    )


def _whatever_the_label(report: RunReport) -> _ReportByLabel:
    return lambda _: report


def _skipped_report(run: Run) -> RunReport:
    """It counts as no result, so that it hides none whose artifacts have expired."""
    text = f"### referee compare\n\n**{_SKIPPED}**\n"
    return RunReport(
        text=text + _footer(run), state="success", description=_SKIPPED, has_result=False
    )


def _no_result_report(reason: str, run: Run, *, displaces_a_result: bool = False) -> RunReport:
    text = f"### referee compare\n\n**No result.** {reason}\n"
    return RunReport(
        text=text + _footer(run),
        state="error",
        description="No result.",
        has_result=displaces_a_result,
    )


def _footer(run: Run) -> str:
    return _FOOTER.format(commit=run.sha, url=run.url)
