"""`referee check-github`: its flags, and its table."""

import os
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from mlx_referee.cli import flags
from mlx_referee.errors import Exit, UsageError

if TYPE_CHECKING:
    from mlx_referee.cli.terminal import Terminal
    from mlx_referee.services.github import GitHub


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_challenge(parser)
    parser.add_argument("--repository", metavar="OWNER/NAME", help="default: the origin of DIR")
    parser.add_argument(
        "--branch", metavar="NAME", default="leaderboard", help="the board's (default: %(default)s)"
    )


def run(arguments: Namespace, terminal: "Terminal") -> int:
    # Imported here and below, because every command loads this module to build its parser.
    from mlx_referee.contest.commands.check_github import SettingsCheck
    from mlx_referee.formats.challenge import read_challenge
    from mlx_referee.isolation.git import Repository

    source = Path(arguments.dir)
    challenge, checkout = read_challenge(source), Repository.holding(source)
    api, root = _connect(arguments.repository, source), checkout.root if checkout else source
    settings = list(SettingsCheck(api, challenge, root, arguments.branch).run())
    terminal.table(settings)
    states = {setting.state for setting in settings}
    if "failed" in states:
        return Exit.USAGE
    return Exit.INCOMPLETE if "skipped" in states else Exit.PASSED


def _connect(name: str | None, source: Path) -> "GitHub":
    from urllib.parse import urlsplit

    from mlx_referee.leaderboard.site.repository import repository_url
    from mlx_referee.services.github import GitHub, GitHubError, api_url

    name = (name or urlsplit(repository_url(source) or "").path).strip().strip("/")
    if not re.fullmatch(r"\w[\w.-]{0,99}/[\w.-]{1,100}", name, re.ASCII):
        raise UsageError("--repository: name the repository on GitHub, as OWNER/NAME.")
    token = (os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN") or "").strip()
    if not token:
        raise UsageError("Set GITHUB_TOKEN to an admin's token. `gh auth token` prints yours.")
    try:
        return GitHub(api_url(), token, name)
    except GitHubError as error:
        if error.status is None:
            raise
        raise UsageError(
            f"GitHub answered {error.status} for {name}. Check that name, and GITHUB_TOKEN."
        ) from None
