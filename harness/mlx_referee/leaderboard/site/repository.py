"""What a visitor needs from a contest's repository: its address, and the referee that it uses."""

import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mlx_referee.isolation.git import Repository
from mlx_referee.publish.workflows import installed_from

_MAX_REMOTE_CHARACTERS = 500
_PATH = r"(?P<path>[\w.-]+(?:/[\w.-]+?)+?)(?:\.git)?/?"
_WEB = re.compile(rf"(?P<scheme>https?)://(?:[^/]*@)?(?P<host>[\w.-]+(?::\d+)?)/{_PATH}", re.ASCII)
_SSH = re.compile(rf"(?:ssh://)?\w+@(?P<host>[\w.-]+)(?::\d+/|[:/]){_PATH}", re.ASCII)
_MAX_WORKFLOW_CHARACTERS = 1 << 16
_PINNED_ACTION = re.compile(r"uses: ([\w.-]+/[\w.-]+)/actions/board@([0-9a-f]{40})", re.ASCII)
_LOCAL_ACTION = re.compile(r"uses: (\.[\w./-]*)/actions/board\s", re.ASCII)


@dataclass(frozen=True)
class ContestRepository:
    url: str | None = None
    prefix: str = ""
    """The challenge's folder within the repository: empty, or ending in a slash."""
    requirement: str | None = None
    """What to give `pip install`, at the top of a clone, for the referee that judges there."""

    def command(self, name: str) -> str:
        """Write a command on the challenge, to be run at the top of a clone."""
        folder = [self.prefix.rstrip("/")] if self.prefix else []
        return shlex.join(["referee", name, *folder])


def contest_repository(source: Path, name: str) -> ContestRepository:
    repository = Repository.holding(source)
    requirement = _requirement(repository.root, name) if repository else None
    if requirement is None and (pinned := installed_from()):
        requirement = f"git+https://github.com/{pinned}"
    return ContestRepository(
        url=repository_url(source),
        prefix=repository.prefix if repository else "",
        requirement=requirement,
    )


def _requirement(root: Path, name: str) -> str | None:
    """Name the referee that the workflows use: a commit, a folder of source, or a wheel."""
    workflow = ""
    path = root / ".github" / "workflows" / f"{name}-board.yml"
    with suppress(OSError), path.open(errors="replace") as file:
        workflow = file.read(_MAX_WORKFLOW_CHARACTERS)
    if pinned := _PINNED_ACTION.search(workflow):
        return f"git+https://github.com/{pinned[1]}@{pinned[2]}"
    local = _LOCAL_ACTION.search(workflow)
    if local and (root / local[1] / "pyproject.toml").is_file():
        return local[1]
    wheel = max(root.glob(".github/**/mlx_referee-*.whl"), default=None)
    return shlex.quote(wheel.relative_to(root).as_posix()) if wheel else None


def repository_url(source: Path) -> str | None:
    """Take the address from GitHub Actions, or else from the checkout's origin."""
    server = os.environ.get("GITHUB_SERVER_URL")
    name = os.environ.get("GITHUB_REPOSITORY")
    if server and name:
        return web_address(f"{server}/{name}")
    repository = Repository.holding(source)
    if repository is None:
        return None
    origin = repository.ask("remote", "get-url", "origin")
    return web_address(origin) if origin else None


def web_address(remote: str) -> str | None:
    """Turn a git remote into a page's address, without any login or password that it holds."""
    if len(remote) > _MAX_REMOTE_CHARACTERS:
        return None
    if web := _WEB.fullmatch(remote):
        return f"{web['scheme']}://{web['host']}/{web['path']}"
    if ssh := _SSH.fullmatch(remote):
        return f"https://{ssh['host']}/{ssh['path']}"
    return None
