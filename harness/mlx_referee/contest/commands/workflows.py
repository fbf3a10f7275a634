"""A challenge's GitHub workflows, and where their `uses:` lines point."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

from mlx_referee.contest.tracks import track_of
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import read_challenge
from mlx_referee.formats.settings import Limits
from mlx_referee.isolation.git import Repository
from mlx_referee.publish.installation import install_workflows, read_workflow
from mlx_referee.publish.referee_copy import COPY, copy_of_the_referee
from mlx_referee.publish.workflow_edits import pointed_at
from mlx_referee.publish.workflows import installed_from, is_plain_path, runs_on, uses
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
    runs_mlx: bool = True
    is_larger: bool = False
    """GitHub offers those only to organisations on a paid plan."""


_HOSTED_RUNNERS = {
    r"ubuntu-(latest|[\d.]+)(-arm)?": HostedRunner(on_cpu=True, memory_gb=16),
    r"macos-(latest|\d+)|xcode-\d+": HostedRunner(on_cpu=False, memory_gb=7),
    r"(macos-(latest|\d+)|xcode-\d+)-xlarge": HostedRunner(
        on_cpu=False, memory_gb=14, is_larger=True
    ),
    r"macos-\d+-intel": HostedRunner(on_cpu=True, memory_gb=14, runs_mlx=False),
    r"macos-(latest|\d+)-large": HostedRunner(
        on_cpu=True, memory_gb=30, runs_mlx=False, is_larger=True
    ),
}


def hosted_runner(runner: str) -> HostedRunner | None:
    """Describe a runner that GitHub itself names, as public repositories get it."""
    for label, description in _HOSTED_RUNNERS.items():
        if re.fullmatch(label, runner, re.IGNORECASE):
            return description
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
        "has_copy": source is None,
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


def update_workflows(folder: Path, hosting: Hosting) -> list[str]:
    """Have a challenge's workflows run this referee, and say what was done.

    One that is missing is written. The others keep their runners, and whatever was added to them.
    """
    challenge = read_challenge(folder)
    repository = Repository.holding(folder)
    if repository is None:
        raise UsageError(f"{folder}: is not in a git repository. Run `git init` at its top first.")
    track = track_of(challenge)
    if fault := track.shard_fault(challenge, "official", hosting.shards):
        raise UsageError(f"--shards: {fault}")
    rendered = workflow_files(
        challenge.name,
        repository.prefix.rstrip("/") or ".",
        hosting,
        reviewed=track.is_reviewed(challenge),
        limits=challenge.limits,
    )
    source = hosting.actions or installed_from()
    files = {name: content for name, content in rendered.items() if not name.startswith(COPY)}
    for name in files:
        path = repository.root / name
        if path.exists():
            files[name] = _moved_to(source, path).encode()
    return install_workflows(repository.root, files, source)


def _moved_to(source: str | None, path: Path) -> str:
    """Return a workflow's text with its actions at `source`, or with None at the copy."""
    text = read_workflow(path)
    if source:
        text = pointed_at(text, uses(source))
    actions_folder = uses(source or f"./{COPY}").partition("{}")[0]
    if actions_folder not in text:
        raise UsageError(
            f"{path}: takes its actions from another place. Name that place's new commit with"
            " --actions, or delete the workflows to have them written anew."
        )
    return text
