"""Which actions a contest's workflows use, and which of them a repository's policy allows."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from mlx_referee.storage import bundled

Permission = Literal["allowed", "listed", "if verified", "refused"]
"""`listed` means that only a pattern allows it."""
_USES = re.compile(r"""^[ -]*uses: +["']?(?P<action>[^\s"']+)""", re.MULTILINE)
_GITHUBS_OWNERS = ("actions", "github")


@dataclass(frozen=True, kw_only=True)
class ActionPolicy:
    """The defaults are GitHub's `local_only`, which allows only the owner's own actions."""

    owner: str
    allows_githubs: bool = False
    allows_verified: bool = False
    patterns: tuple[str, ...] = ()

    def permission(self, action: str) -> Permission:
        patterns = [pattern.strip() for entry in self.patterns for pattern in entry.split(",")]
        blocks = [pattern.removeprefix("!") for pattern in patterns if pattern.startswith("!")]
        if any(_matches(block, action) for block in blocks):
            return "refused"
        owner = action.partition("/")[0].lower()
        if owner == self.owner.lower() or (self.allows_githubs and owner in _GITHUBS_OWNERS):
            return "allowed"
        if any(_matches(pattern, action) for pattern in patterns):
            return "listed"
        if self.allows_verified and _referees_action(action) is None:  # ours are in no Marketplace
            return "if verified"
        return "refused"


def actions_used(workflows: Iterable[str]) -> list[str]:
    """List the actions of other repositories, with those that the referee's own call in turn."""
    direct = {action for text in workflows for action in _USES.findall(text)}
    used = set(direct)
    for action in direct:
        if definition := _referees_action(action):
            used.update(_USES.findall(definition))
    return sorted(action for action in used if not action.startswith(("./", "$/", "docker://")))


def _referees_action(action: str) -> str | None:
    """Return its action.yml, if it is one of ours."""
    named = re.search(r"/actions/(?P<name>[\w-]+)(@|$)", action)
    if named is None:
        return None
    path = bundled.ACTIONS / named["name"] / "action.yml"
    return path.read_text() if path.is_file() else None


def _matches(pattern: str, action: str) -> bool:
    expression = ".*".join(map(re.escape, re.split(r"\*+", pattern)))
    return re.fullmatch(expression, action, re.IGNORECASE) is not None
