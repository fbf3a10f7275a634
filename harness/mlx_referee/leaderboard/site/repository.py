"""Finds the web address of a challenge's repository, for the site to link to."""

import os
import re
from pathlib import Path

from mlx_referee.isolation.git import Repository

_MAX_REMOTE_CHARACTERS = 500
_PATH = r"(?P<path>[\w.-]+(?:/[\w.-]+?)+?)(?:\.git)?/?"
_WEB = re.compile(rf"(?P<scheme>https?)://(?:[^/]*@)?(?P<host>[\w.-]+(?::\d+)?)/{_PATH}", re.ASCII)
_SSH = re.compile(rf"(?:ssh://)?\w+@(?P<host>[\w.-]+)(?::\d+/|[:/]){_PATH}", re.ASCII)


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
