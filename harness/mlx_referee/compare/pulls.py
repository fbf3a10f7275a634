"""Which pull requests a finished comparison is of, and which status each of them gets."""

import hashlib
import re

from mlx_referee.contest.comment.finished_run import pulls_of_run
from mlx_referee.formats.comparison import Comparison
from mlx_referee.services.github import GitHub, Pull, Run

CONTEXT = "referee/compare"
_MAX_CONTEXT_BYTES = 255


def status_context(pull: Pull, default_branch: str) -> str:
    """A status is its commit's, so a pass against another branch must not be the default's."""
    if pull.base == default_branch:
        return CONTEXT
    context = f"{CONTEXT}/{pull.base}"
    storable = re.sub(r"[^\x00-\uffff]", "?", context)  # GitHub refuses emoji in a status
    if storable == context and len(context.encode()) <= _MAX_CONTEXT_BYTES:
        return context
    start = storable.encode()[: _MAX_CONTEXT_BYTES - 13].decode(errors="ignore")
    return f"{start}~{hashlib.sha256(context.encode()).hexdigest()[:12]}"


def possible_pulls(api: GitHub, run: Run) -> list[Pull]:
    """List the pull requests that may have started a run: the likeliest into each branch."""
    pulls = pulls_of_run(api, run)
    at_its_commit = [pull for pull in pulls if pull.sha == run.sha]
    by_base = {pull.base: pull for pull in at_its_commit or pulls}
    return list(by_base.values())


def open_or_last(pulls: list[Pull]) -> list[Pull]:
    return [pull for pull in pulls if pull.open] or pulls[-1:]


def compared_pulls(api: GitHub, pulls: list[Pull], comparison: Comparison) -> list[Pull]:
    """Keep those whose target is what was compared with.

    One branch may have pull requests into several, a target may be changed while its run goes on,
    and GitHub does not say which of them a fork's run was for.
    """
    names_its_target = re.fullmatch(r"[0-9a-f]{40}\.\.\.[0-9a-f]{40}", comparison.base.given)
    if len(pulls) == 1 and not names_its_target:
        return pulls
    fitting = [pull for pull in pulls if _is_against_target(api, pull, comparison)]
    # Otherwise the workflow has a BASE of its own, such as a release, for every pull request.
    return fitting if fitting or names_its_target else pulls


def _is_against_target(api: GitHub, pull: Pull, comparison: Comparison) -> bool:
    base = comparison.base
    named = base.given.partition("...")[0].removeprefix("origin/")
    if named in (pull.base_sha, pull.base):
        return True
    head = comparison.head.commit
    return bool(base.commit and head and base.commit == api.merge_base(pull.base_sha, head))
