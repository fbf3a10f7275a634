"""`referee comment`: publish a finished workflow run's result on its pull request.

Which pull request, which commit and whether it was official all come from GitHub's API. The
artifact supplies only the result, and only once it has been validated against those.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from mlx_referee.contest.comment.finished_run import ValidResult, official_target, result_of
from mlx_referee.contest.comment.text import (
    NoScore,
    Subject,
    comment_text,
    commit_status,
    marker,
    newest,
    stamp_of,
    stamped,
)
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.validation.validate import validate
from mlx_referee.contest.wording import about, about_folder
from mlx_referee.formats.challenge import FILE_NAME, read_challenge
from mlx_referee.formats.score import Score
from mlx_referee.isolation.git import Repository
from mlx_referee.progress import Progress
from mlx_referee.publish.findings import validation_log
from mlx_referee.publish.runs import connect, pulls_of_run
from mlx_referee.services.github import GitHub, Pull, Run
from mlx_referee.storage.runner_files import add_to_summary, set_output

_MISDIRECTED = (
    "The run was not given the full SHA of one of this pull request's commits. Dispatch a new one."
)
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
    challenge, api = read_challenge(source), connect()
    name = challenge.name
    run = api.run(run_id)
    if run.conclusion in (None, "skipped"):
        progress.note("That run is still going, or did nothing.")
        return
    if (target := _target(api, run, name, bot)) is None:
        progress.note("That run is neither a preview nor an official run of a pull request here.")
        return
    official, pull, commit = target
    superseded = commit not in (None, pull.sha)
    if superseded and not official and run.conclusion == "cancelled":
        progress.note("A newer push cancelled that preview.")
        return
    subject = Subject(
        name, _folder(source), official, commit, pull.number, run.url, superseded, api.clone_url
    )
    result = _result(api, run, subject, source, progress)
    if official and isinstance(result, NoScore) and not (commit and api.has_commit(pull, commit)):
        subject, result = replace(subject, commit=None, moved_on=False), NoScore(_MISDIRECTED)
    if isinstance(result, Score):
        rows = track_of(result).summarise(result)
        text = comment_text(subject, result, rows, about(challenge, result.mode))
    else:
        text = comment_text(subject, result, [])
    add_to_summary(text)  # first, so that it is there even if the token cannot write
    set_output("pull-request", pull.number)

    outranked = False
    try:
        if official or not superseded:
            body = stamped(subject, run.id, run.attempt, result, text)
            standing = api.keep_one_comment(pull.number, bot.author, marker(subject), body, newest)
            outranked = standing != body and stamp_of(standing).commit == commit
    finally:  # a locked pull request takes no comment, but its commit still takes a status
        state, description = commit_status(subject, result)
        if subject.commit is not None and not outranked:
            context = f"referee/{name}/{subject.kind}"
            api.set_status(subject.commit, context, state, description, run.url)
    stands = " Another run's result for this commit stands." if outranked else ""
    progress.note(f"Pull request {pull.number}: {description}{stands}")


def render_folder(source: Path, folder: Path) -> str:
    """Render a local public folder's comment. Whoever asks vouches for its mode.

    It needs no challenge. If one is named, or is here, the comment says when the two differ.
    """
    challenge = read_challenge(source) if source != Path() or Path(FILE_NAME).exists() else None
    validation = validate(folder)
    if (score := validation.score) is None:
        reason = "The files did not pass validation, so nothing in them is believed."
        subject = Subject(challenge.name if challenge else "mlx-referee", ".", None, None)
        return comment_text(subject, NoScore(reason, validation_log(validation.faults, True)), [])
    if challenge is None:
        place, caveats = ".", [_UNCHECKED]
    else:
        place, caveats = _folder(source), [_CHANGED] if validate(folder, source).faults else []
    subject = Subject(score.challenge, place, score.mode == "official", score.metrics.commit)
    rows = track_of(score).summarise(score)
    return comment_text(subject, score, rows, about_folder(folder), caveats)


def _target(api: GitHub, run: Run, name: str, bot: Bot) -> tuple[bool, Pull, str | None] | None:
    """Return whether the run is official, its pull request, and the commit that it had to score."""
    preview = bot.preview_workflow or f"{name}-preview.yml"
    if (run.event, run.workflow) == ("pull_request", preview):
        pull = pull_of_run(api, run)
        return (False, pull, run.sha) if pull else None
    target = official_target(api, run, bot.official_workflow or f"{name}-official.yml")
    return (True, *target) if target else None


def pull_of_run(api: GitHub, run: Run) -> Pull | None:
    """A contest takes only pull requests into the default branch."""
    pulls = [pull for pull in pulls_of_run(api, run) if pull.base == api.default_branch]
    return pulls[-1] if pulls else None


def _result(
    api: GitHub, run: Run, subject: Subject, source: Path, progress: Progress
) -> Score | NoScore:
    if subject.commit is None:
        return NoScore(_MISDIRECTED)
    with result_of(api, run, source, subject.commit, bool(subject.official), progress) as result:
        return result.score if isinstance(result, ValidResult) else result


def _folder(source: Path) -> str:
    repository = Repository.holding(source)
    return (repository.prefix.rstrip("/") if repository else "") or "."
