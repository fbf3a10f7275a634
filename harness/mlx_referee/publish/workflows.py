"""Where a workflow's `uses:` and `runs-on:` lines point."""

import json
import math
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from mlx_referee.errors import UsageError
from mlx_referee.storage import bundled, trees

COPY = ".github/referee"
"""Where a repository gets its own copy of the referee, when no published one is known."""
_PINNED = r"(?P<repository>[\w.-]+/[\w.-]+)@(?P<commit>[0-9a-f]{40})"
_PLAIN_PATH = r"[\w.][\w.-]*(/[\w.][\w.-]*)*"
_GITHUB_URL = (
    r"(?:https|ssh)://(?:[^/@]+@)?github\.com/(?P<repository>[\w.-]+/[\w.-]+?)(?:\.git)?/?"
)
_RUNNER_LABEL = r"\w[\w .-]{0,99}"


def installed_from() -> str | None:
    """Return owner/repo@commit if pip installed the package from GitHub. Never guess."""
    try:
        recorded = metadata.distribution("mlx-referee").read_text("direct_url.json")
        origin = json.loads(recorded or "")
        address = re.fullmatch(_GITHUB_URL, origin["url"])
        if address is None or "subdirectory" in origin:
            return None
        return f"{address['repository']}@{origin['vcs_info']['commit_id']}"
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


def copy_of_the_referee(examples: Sequence[Path] = ()) -> dict[str, bytes]:
    """Return the copy's files by their paths, with these files and folders of the examples."""
    folders = {
        "actions": bundled.ACTIONS,
        "schemas": bundled.SCHEMAS,
        "harness/mlx_referee": bundled.PACKAGE,
    }
    files = {f"{COPY}/LICENSE": bundled.LICENSE.read_bytes()}
    for path in examples:
        place = f"fixtures/examples/{path.relative_to(bundled.EXAMPLES)}"
        if path.is_dir():
            folders[place] = path
        else:
            files[f"{COPY}/{place}"] = path.read_bytes()
    for place, folder in folders.items():
        for name in trees.list_files(folder, math.inf, skip={*trees.LITTER, "_bundled"}):
            files[f"{COPY}/{place}/{name}"] = Path(folder, name).read_bytes()
    return files
