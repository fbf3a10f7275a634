"""Which pull requests a finished comparison is of, and which status each of them gets."""

import hashlib
import re

from mlx_referee.formats.comparison import Comparison
from mlx_referee.publish.runs import pulls_of_run
from mlx_referee.services.github import GitHub, Pull, Run

CONTEXT = "referee/compare"
_MAX_CONTEXT_BYTES = 255
_DIGEST_CHARACTERS = 12
_TITLE = re.compile(r"referee compare: #[0-9]+ into (?P<target>\S+)")
"""The workflow's `run-name`. A run with none has its pull request's title."""
_DEFAULT_BASE = re.compile(r"(?P<tip>[0-9a-f]{40})\.\.\.[0-9a-f]{40}")
"""The action's own BASE, which begins with the target's tip."""


def status_context(pull: Pull, default_branch: str) -> str:
    """Name a pull request's status.

    A status is its commit's, so a pass against another branch must not have the default's name.
    """
    if pull.base == default_branch:
        return CONTEXT
    context = f"{CONTEXT}/{pull.base}"
    storable = re.sub(r"[^\x00-\uffff]", "?", context)  # GitHub refuses emoji in a status
    if storable == context and len(context.encode()) <= _MAX_CONTEXT_BYTES:
        return context
    digest = hashlib.sha256(context.encode()).hexdigest()
    suffix = f"~{digest[:_DIGEST_CHARACTERS]}"
    room = _MAX_CONTEXT_BYTES - len(suffix)
    return storable.encode()[:room].decode(errors="ignore") + suffix


def possible_pulls(api: GitHub, run: Run) -> list[Pull]:
    """List the pull requests that may have started a run: the likeliest into each branch."""
    pulls = pulls_of_run(api, run)
    if current := [pull for pull in pulls if pull.open or pull.sha == run.sha]:
        pulls = current
    likeliest_by_target = {pull.base: pull for pull in pulls}
    target = _target_in_title(run)
    if target is not None and target in likeliest_by_target:
        return [likeliest_by_target[target]]
    return list(likeliest_by_target.values())


def open_or_last(pulls: list[Pull]) -> list[Pull]:
    """Keep the open pull requests or, if all are closed, the last."""
    if open_pulls := [pull for pull in pulls if pull.open]:
        return open_pulls
    return pulls[-1:]


def compared_pulls(api: GitHub, run: Run, pulls: list[Pull], comparison: Comparison) -> list[Pull]:
    """Keep those whose target the run may have been for. Several mean that it cannot be told.

    One branch may have pull requests into several, a target may be changed while its run goes on,
    and GitHub does not say which of them a fork's run was for.
    """
    if target := _target_in_title(run):
        return [pull for pull in pulls if pull.base == target]
    default_base = _DEFAULT_BASE.fullmatch(comparison.base.given)
    if default_base is None:  # any branch's workflow may have any BASE of its own
        return pulls
    tip = default_base["tip"]
    if at_that_tip := [pull for pull in pulls if pull.base_sha == tip]:
        return at_that_tip
    return [pull for pull in pulls if _has_moved_on(api, pull, tip, comparison)]


def _target_in_title(run: Run) -> str | None:
    title = _TITLE.fullmatch(run.title)
    return title["target"] if title else None


def _has_moved_on(api: GitHub, pull: Pull, tip: str, comparison: Comparison) -> bool:
    """Say whether a target has grown from `tip`, and still parts from HEAD where it did."""
    head = comparison.head.commit
    if head is None or api.merge_base(tip, pull.base_sha) != tip:
        return False
    return api.merge_base(pull.base_sha, head) == comparison.base.commit
