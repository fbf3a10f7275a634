"""A snapshot of the public surface, in surface.json, so that it changes only on purpose.

What follows the user docs keeps working. A change that breaks it needs a gain for users, and an
upgrade step in CHANGELOG.md.
"""

import inspect
import json

import yaml

import mlx_referee
from mlx_referee.cli.command_line import VERBOSE, VERSION, arguments_of
from mlx_referee.cli.commands import REFEREE
from mlx_referee.errors import Code, Exit
from mlx_referee.stats import RatioEstimate, SessionEstimate
from support.challenges import ROOT


def commands(command, title):
    """The operands and flags of this command, and of each one below it."""
    words = [VERSION, VERBOSE] if command is REFEREE else [VERBOSE]
    for argument in arguments_of(command):
        word = "/".join(argument.names)
        if choices := argument.get_choices():
            word += f"={'|'.join(choices)}"
        words.append(word)
    found = {title: " ".join(words)}
    for name in command:
        found |= commands(command[name], f"{title} {name}")
    return found


def members(thing):
    """A function's arguments, a dataclass's fields or a protocol's methods."""
    if thing is mlx_referee.Runtime:
        return " ".join(name for name in vars(thing) if not name.startswith("_"))
    return " ".join(inspect.signature(thing).parameters)


def surface():
    actions = {
        path.parent.name: yaml.safe_load(path.read_text())
        for path in sorted(ROOT.glob("actions/*/action.yml"))
    }
    return {
        "commands": commands(REFEREE, "referee"),
        "exit codes": {code.name: code.value for code in Exit},
        "failure codes": {code.value: code.exit.value for code in Code},
        "action inputs": {
            name: " ".join(action.get("inputs", ())) for name, action in actions.items()
        },
        "action outputs": {
            name: " ".join(action.get("outputs", ())) for name, action in actions.items()
        },
        "library": {name: members(getattr(mlx_referee, name)) for name in mlx_referee.__all__},
        "results": {kind.__name__: members(kind) for kind in (SessionEstimate, RatioEstimate)},
    }


def test_the_surface_changes_only_on_purpose():
    assert surface() == json.loads((ROOT / "tests/surface.json").read_text())
