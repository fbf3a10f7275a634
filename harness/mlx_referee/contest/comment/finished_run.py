"""A finished workflow run: what GitHub's API says that it was, and what its artifact proves."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mlx_referee.contest.comment.text import NoScore
from mlx_referee.contest.validation.artifact import unpack
from mlx_referee.contest.validation.validate import Validation, validate
from mlx_referee.formats.score import Score
from mlx_referee.progress import Progress
from mlx_referee.publish.findings import validation_log
from mlx_referee.publish.runs import download_archive
from mlx_referee.services.github import GitHub, Pull, Run
from mlx_referee.storage.cache import temporary_folder

REFUSED = (
    "The run's files did not pass validation, so nothing in them is believed. If the challenge"
    " changed while it ran, start a new run."
)
NO_ATTEMPT_LEFT = (
    "The author has used all of their attempts for this season, so nothing was run. A maintainer"
    " can excuse an earlier run, or raise `board.attempts`. Previews are not limited."
)
_ENDINGS = {
    "cancelled": "was cancelled or ran out of time",  # GitHub reports a job's timeout so too
    "timed_out": "ran out of time",
    "startup_failure": "could not start",
    "action_required": "is waiting for a maintainer's approval",
}
_OFFICIAL_TITLE = re.compile(r"#[# ]*(?P<pull>[0-9]{1,9}) +at +(?:(?P<commit>[0-9a-f]{40}) *$)?")
"""The default branch's own workflow writes this title, from a maintainer's inputs."""


@dataclass(frozen=True)
class ValidResult:
    score: Score
    folder: Path


class RunTarget(NamedTuple):
    """A run's pull request, and the commit that it had to score, if it was given a full SHA."""

    pull: Pull
    commit: str | None


def official_target(api: GitHub, run: Run, workflow: str) -> RunTarget | None:
    """Return what a run was for, or None if it is not an official run of this workflow."""
    if run.event != "workflow_dispatch" or run.workflow != workflow:
        return None
    if run.head_repository != api.id or run.branch != api.default_branch:
        return None
    title = _OFFICIAL_TITLE.search(run.title.lower())
    if title is None or not api.on_default_branch(run.sha):
        return None
    return RunTarget(pull=api.pull(int(title["pull"])), commit=title["commit"])


@contextmanager
def result_of(
    api: GitHub, run: Run, source: Path, commit: str, official: bool, progress: Progress
) -> Iterator[ValidResult | NoScore]:
    """Fetch the artifact, and hold it to the trusted challenge, commit and kind of run."""
    archive = download_archive(api, run, f"referee-{run.attempt}")
    if archive is None:
        yield _why_no_artifact(api, run, official=official)
        return
    with temporary_folder() as folder:
        if fault := unpack(archive, folder):
            yield NoScore(REFUSED, fault)
            return
        validation = validate(folder, source, commit)
        for line in validation_log(validation.findings, trusted=True).splitlines():
            progress.note(line)
        yield _result_from(validation, folder, official=official)


def _why_no_artifact(api: GitHub, run: Run, *, official: bool) -> NoScore:
    # The setup action leaves this. A preview's author could too, so there it means nothing.
    if official and f"no-attempt-left-{run.attempt}" in api.artifacts(run.id):
        return NoScore(NO_ATTEMPT_LEFT)
    ending = _ENDINGS.get(run.conclusion or "", "ended")
    return NoScore(
        f"The run {ending} and left no artifact, so this says nothing about the submission."
        " Its log has the cause."
    )


def _result_from(validation: Validation, folder: Path, *, official: bool) -> ValidResult | NoScore:
    score = validation.score
    if score is None:
        return NoScore(REFUSED, validation_log(validation.faults, trusted=True))
    claims_to_be_official = score.mode == "official"
    if claims_to_be_official != official:
        kind = "official" if official else "preview"
        return NoScore(REFUSED, f"Its mode is {score.mode}, but the run's is {kind}.")
    return ValidResult(score, folder)
