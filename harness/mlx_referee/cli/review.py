"""`referee review`: its flags, and what they ask for."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlx_referee.cli.terminal import Terminal


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", nargs="?", default=".")


def run(arguments: Namespace, terminal: "Terminal") -> int:
    raise NotImplementedError
