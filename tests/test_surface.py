"""The public surface. Whatever surface.json lists has been released, and may never be removed."""

import argparse
import json

import yaml

import mlx_referee
from mlx_referee.cli.arguments import build_parser
from mlx_referee.errors import Code, Exit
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
        "library": [name for name in mlx_referee.__all__ if getattr(mlx_referee, name)],
        "context": list(mlx_referee.Context.__dataclass_fields__),
    }


def test_the_surface_changes_only_on_purpose():
    assert surface() == json.loads((ROOT / "tests/surface.json").read_text())
