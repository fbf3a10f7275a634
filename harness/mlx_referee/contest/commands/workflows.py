"""A challenge's GitHub workflows, and where their `uses:` lines point."""

import json
import math
import re
from dataclasses import dataclass

from mlx_referee.errors import UsageError
from mlx_referee.formats.settings import Limits
from mlx_referee.publish.workflows import (
    COPY,
    copy_of_the_referee,
    installed_from,
    is_plain_path,
    runs_on,
    uses,
)
from mlx_referee.storage.templates import render

KINDS = ("preview", "comment", "official", "board", "prepare", "upkeep")
HOSTED_MINUTES = 360
"""The longest that GitHub lets a job run on one of its own runners."""
_SELF_HOSTED_MINUTES = 7200
_SET_UP_MINUTES = 60


@dataclass(frozen=True)
class HostedRunner:
    on_cpu: bool
    memory_gb: float
    disk_gb: float = 14


def hosted_runner(runner: str) -> HostedRunner | None:
    """Describe one of GitHub's standard runners, as public repositories get them."""
    if re.fullmatch(r"ubuntu-(latest|[\d.]+)(-arm)?", runner):
        return HostedRunner(on_cpu=True, memory_gb=16)
    if re.fullmatch(r"macos-(latest|\d+)", runner):
        return HostedRunner(on_cpu=False, memory_gb=7)
    return None


def job_minutes(limits: Limits, runner: str) -> int:
    """Return a job's timeout.

    It outlasts the limits of both sides and a rival, since GitHub's timeout leaves no result.
    """
    seconds = 3 * limits.transform_seconds + 2 * limits.run_seconds
    most = HOSTED_MINUTES if hosted_runner(runner) else _SELF_HOSTED_MINUTES
    return min(_SET_UP_MINUTES + math.ceil(seconds / 60), most)


@dataclass(frozen=True)
class Hosting:
    """`actions` is owner/repo@commit, or a folder in the repository; None asks for a copy."""

    actions: str | None
    preview_runner: str
    official_runner: str
    shards: int = 1


def workflow_files(
    name: str, folder: str, hosting: Hosting, reviewed: bool = False, limits: Limits | None = None
) -> dict[str, bytes]:
    """Render the workflows. Their paths, and `folder`, start at the repository's root."""
    if not is_plain_path(folder):
        raise UsageError(f"{folder!a}: use only letters, digits, dots, dashes and underscores.")
    source = hosting.actions or installed_from()
    prefix = "" if folder == "." else f"{folder}/"
    limits = limits or Limits()
    shard_numbers = list(range(1, hosting.shards + 1)) if hosting.shards > 1 else []
    values = {
        "name": name,
        "folder": json.dumps(folder),
        "prefix": prefix,
        "editable": f"{prefix}submission/**",
        "action": uses(source or f"./{COPY}").format,
        "preview_runner": runs_on(hosting.preview_runner, "--preview-runner"),
        "official_runner": runs_on(hosting.official_runner, "--official-runner"),
        "runner_label": json.dumps(hosting.official_runner),
        "shards": shard_numbers,
        "reviewed": reviewed,
        "preview_minutes": job_minutes(limits, hosting.preview_runner),
        "official_minutes": job_minutes(limits, hosting.official_runner),
    }
    files = {}
    for kind in KINDS:
        files[f".github/workflows/{name}-{kind}.yml"] = render(f"{kind}.yml", {}, **values).encode()
    if source is None:
        files |= copy_of_the_referee()
    return files
