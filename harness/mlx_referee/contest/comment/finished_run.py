"""A finished workflow run: what GitHub's API says that it was, and what its artifact proves."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mlx_referee.contest.comment.text import NoScore
from mlx_referee.contest.validation.artifact import MAX_ARCHIVE_BYTES, unpack
from mlx_referee.contest.validation.validate import validate
from mlx_referee.formats.score import Score
from mlx_referee.progress import Progress
from mlx_referee.publish.findings import validation_log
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


@dataclass(frozen=True)
class ValidResult:
    score: Score
    folder: Path


def official_target(api: GitHub, run: Run, workflow: str) -> tuple[Pull, str | None] | None:
    """Return an official run's pull request and the commit that it had to score."""
    # The title is written by the default branch's own workflow, from a maintainer's inputs.
    asked = re.search(r"#[# ]*([0-9]{1,9}) +at +(?:([0-9a-f]{40}) *$)?", run.title.lower())
    if (
        (run.event, run.workflow) == ("workflow_dispatch", workflow)
        and (run.head_repository, run.branch) == (api.id, api.default_branch)
        and asked
        and api.on_default_branch(run.sha)
    ):
        return api.pull(int(asked[1])), asked[2]
    return None


@contextmanager
def result_of(
    api: GitHub, run: Run, source: Path, commit: str, official: bool, progress: Progress
) -> Iterator[ValidResult | NoScore]:
    """Fetch the artifact, and hold it to the trusted challenge, commit and kind of run."""
    archive = api.artifact(run.id, f"referee-{run.attempt}", MAX_ARCHIVE_BYTES + 1)
    if archive is None:
        # The setup action leaves this. A preview's author could too, so there it means nothing.
        if official and api.artifact(run.id, f"no-attempt-left-{run.attempt}", 1) is not None:
            yield NoScore(NO_ATTEMPT_LEFT)
            return
        yield NoScore(
            f"The run {_ENDINGS.get(run.conclusion or '', 'ended')} and left no artifact, so this"
            " says nothing about the submission. Its log has the cause."
        )
        return
    with temporary_folder() as folder:
        fault = unpack(archive, folder)
        yield (
            NoScore(REFUSED, fault)
            if fault
            else _validated(folder, source, commit, official, progress)
        )


def _validated(
    folder: Path, source: Path, commit: str, official: bool, progress: Progress
) -> ValidResult | NoScore:
    validation = validate(folder, source, commit)
    for line in validation_log(validation.findings, trusted=True).splitlines():
        progress.note(line)
    if validation.score is None:
        return NoScore(REFUSED, validation_log(validation.faults, trusted=True))
    if (validation.score.mode == "official") != official:
        kind = "official" if official else "preview"
        return NoScore(REFUSED, f"Its mode is {validation.score.mode}, but the run's is {kind}.")
    return ValidResult(validation.score, folder)
