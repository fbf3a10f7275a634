"""Where a workflow's `uses:` and `runs-on:` lines point."""

import json
import re
from importlib import metadata

from mlx_referee.errors import UsageError

_PINNED = r"(?P<repository>[\w.-]+/[\w.-]+)@(?P<commit>[0-9a-f]{40})"
_PLAIN_PATH = r"[\w.][\w.-]*(/[\w.][\w.-]*)*"
_GITHUB_URL = (
    r"(?:https|ssh)://(?:[^/@]+@)?github\.com/(?P<repository>[\w.-]+/[\w.-]+?)(?:\.git)?/?"
)
_GITHUB_ARCHIVE = (
    r"https://github\.com/(?P<repository>[\w.-]+/[\w.-]+)/archive/(?P<commit>[0-9a-f]{40})"
    r"\.(?:zip|tar\.gz)"
)
_RUNNER_LABEL = r"\w[\w .-]{0,99}"


def installed_from() -> str | None:
    """Return owner/repo@commit if pip installed the package from GitHub. Never guess."""
    try:
        recorded = metadata.distribution("mlx-referee").read_text("direct_url.json")
        origin = json.loads(recorded or "")
        if "subdirectory" in origin:
            return None
        if archive := re.fullmatch(_GITHUB_ARCHIVE, origin["url"]):
            return f"{archive['repository']}@{archive['commit']}"
        if address := re.fullmatch(_GITHUB_URL, origin["url"]):
            return f"{address['repository']}@{origin['vcs_info']['commit_id']}"
        return None
    except (metadata.PackageNotFoundError, KeyError, ValueError):
        return None


def is_plain_path(path: str) -> bool:
    """Say whether a path can go into a workflow with no quoting."""
    return re.fullmatch(_PLAIN_PATH, path, re.ASCII) is not None


def uses(source: str) -> str:
    """Return the value of a `uses:` line, with {} in the place of the action's name."""
    if pinned := re.fullmatch(_PINNED, source, re.ASCII):
        return f"{pinned['repository']}/actions/{{}}@{pinned['commit']}"
    folder = source.rstrip("/")
    if folder.split("/")[0] == "." and is_plain_path(folder):
        # zizmor prefers $/, but that means the workflow's own commit, which for a preview is the
        # pull request's. ./ means the checkout of the default branch.
        return f"{folder}/actions/{{}} # zizmor: ignore[self-repository]"
    raise UsageError("--actions must be OWNER/REPO@COMMIT, with a full commit hash, or ./FOLDER.")


def runs_on(runner: str, flag: str) -> str:
    """Return the value of a `runs-on:` line. `flag` is the one that gave `runner`."""
    is_group = runner.startswith("group:")
    labels = [label.strip() for label in runner.removeprefix("group:").split(",")]
    all_plain = all(re.fullmatch(_RUNNER_LABEL, label, re.ASCII) for label in labels)
    if not all_plain or (is_group and len(labels) > 1):
        raise UsageError(f"{flag} must be labels with commas between them, or group:NAME.")
    if is_group:
        return json.dumps({"group": labels[0]})
    if len(labels) == 1:
        return json.dumps(labels[0])
    return json.dumps(labels)
