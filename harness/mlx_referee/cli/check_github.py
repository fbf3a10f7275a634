"""`referee check-github`."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from mlx_referee.cli.parameters import HERE, ChallengeOperand, GivenTerminal
from mlx_referee.errors import Exit, UsageError
from mlx_referee.flags import flag

if TYPE_CHECKING:
    from mlx_referee.services.github import GitHub


def check_github(
    source: ChallengeOperand = HERE,
    /,
    *,
    repository: Annotated[str | None, flag("OWNER/NAME", "default: the origin of DIR")] = None,
    branch: Annotated[str, flag("NAME", "the board's")] = "leaderboard",
    terminal: GivenTerminal,
) -> int:
    """Check the repository's settings on GitHub."""
    from mlx_referee.contest.commands.check_github import SettingsCheck
    from mlx_referee.formats.challenge import read_challenge
    from mlx_referee.isolation.git import Repository

    challenge = read_challenge(source)
    checkout = Repository.holding(source)
    root = checkout.root if checkout else source
    api = _connect(repository, source)
    settings = list(SettingsCheck(api, challenge, root, branch).run())
    terminal.table(settings)
    states = {setting.state for setting in settings}
    if "failed" in states:
        return Exit.USAGE
    return Exit.INCOMPLETE if "skipped" in states else Exit.PASSED


def _connect(name: str | None, source: Path) -> "GitHub":
    from urllib.parse import urlsplit

    from mlx_referee.leaderboard.site.repository import repository_url
    from mlx_referee.services.github import GitHub, GitHubError, api_url

    if not name:
        name = urlsplit(repository_url(source) or "").path
    name = name.strip().strip("/")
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
