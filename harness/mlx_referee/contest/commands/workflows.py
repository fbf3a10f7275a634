"""A challenge's GitHub workflows, and where their `uses:` lines point."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from mlx_referee.errors import UsageError
from mlx_referee.formats.settings import Limits
from mlx_referee.storage import bundled, trees
from mlx_referee.storage.templates import render

KINDS = ("preview", "comment", "official", "board", "prepare", "upkeep")
COPY = ".github/referee"
"""Where a repository gets its own copy of the referee, when no published one is known."""
_PINNED = r"([\w.-]+/[\w.-]+)@([0-9a-f]{40})"
_PLAIN_PATH = r"[\w.][\w.-]*(/[\w.][\w.-]*)*"
HOSTED_MINUTES, _SELF_HOSTED_MINUTES = 360, 7200
"""The longest that GitHub lets a job run."""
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
    """Outlast the limits of both sides and a rival, since GitHub's timeout leaves no result."""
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
    if not re.fullmatch(_PLAIN_PATH, folder, re.ASCII):
        raise UsageError(f"{folder!a}: use only letters, digits, dots, dashes and underscores.")
    source = hosting.actions or installed_from()
    prefix = "" if folder == "." else f"{folder}/"
    values = {
        "name": name,
        "folder": json.dumps(folder),
        "prefix": prefix,
        "editable": f"{prefix}submission/**",
        "action": uses(source or f"./{COPY}").format,
        "preview_runner": runs_on(hosting.preview_runner, "--preview-runner"),
        "official_runner": runs_on(hosting.official_runner, "--official-runner"),
        "runner_label": json.dumps(hosting.official_runner),
        "shards": list(range(1, hosting.shards + 1)) if hosting.shards > 1 else [],
        "reviewed": reviewed,
        "preview_minutes": job_minutes(limits or Limits(), hosting.preview_runner),
        "official_minutes": job_minutes(limits or Limits(), hosting.official_runner),
    }
    files = {
        f".github/workflows/{name}-{kind}.yml": render(f"{kind}.yml", {}, **values).encode()
        for kind in KINDS
    }
    return files | ({} if source else copy_of_the_referee())


def installed_from() -> str | None:
    """Return owner/repo@commit if pip installed the package from GitHub. Never guess."""
    with suppress(metadata.PackageNotFoundError, KeyError, ValueError):
        origin = json.loads(metadata.distribution("mlx-referee").read_text("direct_url.json") or "")
        address = r"(?:https|ssh)://(?:[^/@]+@)?github\.com/([\w.-]+/[\w.-]+?)(?:\.git)?/?"
        if (found := re.fullmatch(address, origin["url"])) and "subdirectory" not in origin:
            return f"{found[1]}@{origin['vcs_info']['commit_id']}"
    return None


def uses(source: str) -> str:
    if pinned := re.fullmatch(_PINNED, source, re.ASCII):
        return f"{pinned[1]}/actions/{{}}@{pinned[2]}"
    if source.split("/")[0] == "." and re.fullmatch(_PLAIN_PATH, source.rstrip("/"), re.ASCII):
        # zizmor prefers $/, but that means the workflow's own commit, which for a preview is the
        # pull request's. ./ means the checkout of the default branch.
        return f"{source.rstrip('/')}/actions/{{}} # zizmor: ignore[self-repository]"
    raise UsageError("--actions must be OWNER/REPO@COMMIT, with a full commit hash, or ./FOLDER.")


def runs_on(runner: str, flag: str) -> str:
    group, labels = runner.startswith("group:"), runner.removeprefix("group:").split(",")
    labels = [label.strip() for label in labels]
    if not all(re.fullmatch(r"\w[\w .-]{0,99}", label, re.ASCII) for label in labels) or (
        group and len(labels) > 1
    ):
        raise UsageError(f"{flag} must be labels with commas between them, or group:NAME.")
    return json.dumps({"group": labels[0]} if group else labels if labels[1:] else labels[0])


def copy_of_the_referee(examples: Sequence[Path] = ()) -> dict[str, bytes]:
    """Return its files, with these files and folders of the bundled examples."""
    parts = {
        "actions": bundled.ACTIONS,
        "schemas": bundled.SCHEMAS,
        "harness/mlx_referee": bundled.PACKAGE,
    }
    files = {f"{COPY}/LICENSE": bundled.LICENSE.read_bytes()}
    for path in examples:
        place = f"fixtures/examples/{path.relative_to(bundled.EXAMPLES)}"
        if path.is_dir():
            parts[place] = path
        else:
            files[f"{COPY}/{place}"] = path.read_bytes()
    for place, root in parts.items():
        for name in trees.list_files(root, math.inf, skip={*trees.LITTER, "_bundled"}):
            files[f"{COPY}/{place}/{name}"] = Path(root, name).read_bytes()
    return files
