"""Where a workflow's `uses:` and `runs-on:` lines point."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from mlx_referee.errors import UsageError
from mlx_referee.storage import bundled, trees

COPY = ".github/referee"
"""Where a repository gets its own copy of the referee, when no published one is known."""
_PINNED = r"([\w.-]+/[\w.-]+)@([0-9a-f]{40})"
_PLAIN_PATH = r"[\w.][\w.-]*(/[\w.][\w.-]*)*"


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
