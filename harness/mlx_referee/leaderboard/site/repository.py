"""Finds the web address of a challenge's repository, for the site to link to."""

import os
import re
from pathlib import Path

from mlx_referee.isolation.git import Repository

_PATH = r"(?P<path>[\w.-]+(?:/[\w.-]+?)+?)(?:\.git)?/?"
_WEB = re.compile(rf"(?P<scheme>https?)://(?:[^/]*@)?(?P<host>[\w.-]+(?::\d+)?)/{_PATH}", re.ASCII)
_SSH = re.compile(rf"(?:ssh://)?\w+@(?P<host>[\w.-]+)(?::\d+/|[:/]){_PATH}", re.ASCII)


def repository_url(source: Path) -> str | None:
    """Take the address from GitHub Actions, or else from the checkout's origin."""
    server, name = os.environ.get("GITHUB_SERVER_URL"), os.environ.get("GITHUB_REPOSITORY")
    if server and name:
        return web_address(f"{server}/{name}")
    repository = Repository.holding(source)
    return web_address((repository and repository.ask("remote", "get-url", "origin")) or "")


def web_address(remote: str) -> str | None:
    """Turn a git remote into a page's address, without any login or password that it holds."""
    found = (_WEB.fullmatch(remote) or _SSH.fullmatch(remote)) if len(remote) <= 500 else None
    if found is None:
        return None
    return f"{found.groupdict().get('scheme', 'https')}://{found['host']}/{found['path']}"
