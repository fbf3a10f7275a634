"""The public surface. Whatever surface.json lists has been released, and may never be removed."""

import argparse
import inspect
import json

import yaml

import mlx_referee
from mlx_referee.cli.arguments import build_parser
from mlx_referee.errors import Code, Exit
from mlx_referee.stats import RatioEstimate, SessionEstimate
from support.challenges import ROOT


def commands(parser):
    own, below = [], {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for inner in action.choices.values():
                below |= commands(inner)
        elif not isinstance(action, argparse._HelpAction):
            choices = f"={'|'.join(action.choices)}" if action.choices else ""
            own.append("/".join(action.option_strings or [action.metavar]) + choices)
    return {parser.prog: " ".join(own), **below}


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
        "commands": commands(build_parser()),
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
