"""Whether a maintainer's label accepts the change that a workflow run has found.

Only GitHub's own clock is believed: a commit's dates are whatever its author likes.
"""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import PurePosixPath
from typing import Literal

from mlx_referee.services.github import GitHub, Pull, PullEvent, Run

LABEL = "referee:accept-change"
LabelState = Literal["absent", "stale", "accepts"]
_EVENT_LAG = timedelta(seconds=30)
"""GitHub may record a push a little later than it creates that push's run."""


def label_workflow(workflow: str) -> str:
    """Name the workflow that the label starts, after the one that compares."""
    return f"{PurePosixPath(workflow).stem}-label.yml"


def label_state(api: GitHub, number: int, run: Run) -> LabelState:
    """Ask GitHub, afresh, what the label on this pull request means for this run."""
    pull = api.pull(number)
    if not any(map(_is_the_label, pull.labels)):
        return "absent"
    events = api.pull_events(number)
    return "accepts" if events and _was_put_on_for(run, pull, events) else "stale"


def _is_the_label(name: str | None) -> bool:
    return name is not None and name.lower() == LABEL  # as GitHub compares them


def _was_put_on_for(run: Run, pull: Pull, events: Sequence[PullEvent]) -> bool:
    """Say whether the run's commit was the head when the label was put on, and has been since.

    The run's creation shows that the commit was the head then. It is the head now. To leave a
    commit and come back to it takes a force push, one way or the other, and GitHub records those.
    """
    times = [
        each.created for each in events if each.kind == "labeled" and _is_the_label(each.label)
    ]
    if not times or pull.sha != run.sha:
        return False
    labelled = max(times)
    if labelled <= run.created:
        return False
    force_pushes = [each for each in events if each.kind == "head_ref_force_pushed"]
    if not force_pushes:
        return True
    last = max(force_pushes, key=lambda each: each.created)
    # After a force push to an ancestor, a plain push comes back with no event of its own.
    led_to_this_commit = last.commit == run.sha or last.created <= run.created + _EVENT_LAG
    return last.created < labelled and led_to_this_commit
