"""`referee comment`: publish a finished workflow run's result on its pull request.

Which pull request, which commit and whether it was official all come from GitHub's API. The
artifact supplies only the result, and only once it has been validated against those.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from mlx_referee.contest.comment.finished_run import (
    RunTarget,
    ValidResult,
    official_target,
    result_of,
)
from mlx_referee.contest.comment.text import NoScore, Subject, comment_text, run_report
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.validation.validate import validate
from mlx_referee.contest.wording import about, about_folder
from mlx_referee.formats.challenge import FILE_NAME, read_challenge
from mlx_referee.formats.score import Score
from mlx_referee.isolation.git import Repository
from mlx_referee.progress import Progress
from mlx_referee.publish.comments import Destination, comment_marker, post_report
from mlx_referee.publish.findings import validation_log
from mlx_referee.publish.runs import (
    connect,
    has_finished,
    is_pull_request_run,
    pulls_of_run,
    was_cancelled_by_a_push,
)
from mlx_referee.services.github import GitHub, Run
from mlx_referee.storage.runner_files import add_to_summary, set_output

_MISDIRECTED = (
    "The run was not given the full SHA of one of this pull request's commits. Dispatch a new one."
)
_INVALID = "The files did not pass validation, so nothing in them is believed."
_UNCHECKED = (
    "These files were checked only against each other. Name the challenge to hold them to it."
)
_CHANGED = (
    "These files agree with each other, but not with the challenge as it is now. This is the result"
    " under the rules that they record."
)


@dataclass(frozen=True)
class Bot:
    """The workflows are file names in .github/workflows. By default, those that init writes."""

    preview_workflow: str | None
    official_workflow: str | None
    author: str


def publish(source: Path, run_id: int, bot: Bot, progress: Progress) -> None:
    challenge = read_challenge(source)
    api = connect()
    run = api.run(run_id)
    if not has_finished(run):
        progress.note("That run is still going, or did nothing.")
        return
    preview_workflow = bot.preview_workflow or f"{challenge.name}-preview.yml"
    official_workflow = bot.official_workflow or f"{challenge.name}-official.yml"
    if is_pull_request_run(run, preview_workflow):
        official = False
        target = _preview_target(api, run)
    else:
        official = True
        target = official_target(api, run, official_workflow)
    if target is None:
        progress.note("That run is neither a preview nor an official run of a pull request here.")
        return
    pull = target.pull
    if not official and was_cancelled_by_a_push(run, [pull]):
        progress.note("A newer push cancelled that preview.")
        return

    subject = Subject(
        challenge=challenge.name,
        folder=_folder_in_repository(source),
        official=official,
        commit=target.commit,
        pull=pull.number,
        url=run.url,
        moved_on=target.commit not in (None, pull.sha),
        remote=api.clone_url,
    )
    result = _fetch_score(api, run, subject=subject, source=source, progress=progress)
    if isinstance(result, Score):
        rows = track_of(result).summarise(result)
        report = run_report(subject, result, rows, about(challenge, result.mode))
    elif official and _is_misdirected(api, target):
        subject = replace(subject, commit=None, moved_on=False)
        report = run_report(subject, NoScore(_MISDIRECTED))
    else:
        report = run_report(subject, result)
    add_to_summary(report.text)  # first, so that it is there even if the token cannot write
    set_output("pull-request", pull.number)

    destination = Destination(
        pull=pull,
        commit=subject.commit,
        author=bot.author,
        marker=comment_marker(challenge.name, subject.kind),
        status_context=f"referee/{challenge.name}/{subject.kind}",
        comments_after_a_push=official,
    )
    note = f"Pull request {pull.number}: {report.description}"
    if not post_report(api, run, report, destination):
        note += " Another run's result for this commit stands."
    progress.note(note)


def render_folder(source: Path, folder: Path) -> str:
    """Render a local public folder's comment. Whoever asks vouches for its mode.

    It needs no challenge. If one is named, or is here, the comment says when the two differ.
    """
    has_challenge = source != Path() or Path(FILE_NAME).exists()
    challenge = read_challenge(source) if has_challenge else None
    validation = validate(folder)
    score = validation.score
    if score is None:
        name = challenge.name if challenge else "mlx-referee"
        subject = Subject(challenge=name, folder=".", official=None, commit=None)
        log = validation_log(validation.faults, trusted=True)
        return comment_text(subject, NoScore(_INVALID, log), rows=[])

    caveats = []
    if challenge is None:
        caveats.append(_UNCHECKED)
    elif validate(folder, source).faults:
        caveats.append(_CHANGED)
    subject = Subject(
        challenge=score.challenge,
        folder=_folder_in_repository(source) if challenge else ".",
        official=score.mode == "official",
        commit=score.metrics.commit,
    )
    rows = track_of(score).summarise(score)
    return comment_text(subject, score, rows, about=about_folder(folder), caveats=caveats)


def _preview_target(api: GitHub, run: Run) -> RunTarget | None:
    """Find a preview's pull request. A contest takes only those into the default branch."""
    pulls = [pull for pull in pulls_of_run(api, run) if pull.base == api.default_branch]
    if not pulls:
        return None
    return RunTarget(pull=pulls[-1], commit=run.sha)


def _is_misdirected(api: GitHub, target: RunTarget) -> bool:
    """Say whether an official run was given anything but one of its pull request's commits."""
    return target.commit is None or not api.has_commit(target.pull, target.commit)


def _fetch_score(
    api: GitHub, run: Run, *, subject: Subject, source: Path, progress: Progress
) -> Score | NoScore:
    if subject.commit is None:
        return NoScore(_MISDIRECTED)
    with result_of(
        api, run, source, commit=subject.commit, official=bool(subject.official), progress=progress
    ) as result:
        return result.score if isinstance(result, ValidResult) else result


def _folder_in_repository(source: Path) -> str:
    repository = Repository.holding(source)
    if repository is None:
        return "."
    return repository.prefix.rstrip("/") or "."
