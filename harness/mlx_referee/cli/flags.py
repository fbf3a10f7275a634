"""Arguments that several commands take, and the checks on a flag's value."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, _MutuallyExclusiveGroup
from pathlib import Path


def add_verbose(parser: ArgumentParser) -> ArgumentParser:
    """Add --verbose, with no default, so that it counts before a command's name too."""
    parser.add_argument("--verbose", action="store_true", default=SUPPRESS, help="log each step")
    return parser


def add_challenge(parser: ArgumentParser) -> None:
    parser.add_argument(
        "dir", metavar="DIR", nargs="?", default=".", help="the challenge (default: here)"
    )


def add_source(parser: ArgumentParser) -> _MutuallyExclusiveGroup:
    """Add the submission's sources, and return their group: a command takes at most one."""
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--submission", metavar="PATH", help="a folder in place of submission/")
    source.add_argument("--ref", metavar="GIT_REF", help="take the editable paths from this commit")
    return source


def add_candidate(parser: ArgumentParser) -> _MutuallyExclusiveGroup:
    source = add_source(parser)
    parser.add_argument(
        "--pull-request", metavar="N", type=at_least_one, help="fetch --ref from this pull request"
    )
    return source


def optional_path(text: str | None) -> Path | None:
    from mlx_referee.storage.files import expand_home

    return None if text is None else expand_home(text)


def commit(text: str) -> str:
    if len(text) != 40 or text.lower().strip("0123456789abcdef"):
        raise ArgumentTypeError("must be a full commit hash of 40 hexadecimal digits")
    return text.lower()


def at_least_one(text: str) -> int:
    if not (text.isascii() and text.isdecimal()) or int(text) < 1:
        raise ArgumentTypeError("must be a whole number of at least 1")
    return int(text)


def shard(text: str) -> tuple[int, int]:
    index, _, count = (part.strip() for part in text.partition("/"))
    if not (text.isascii() and index.isdecimal() and count.isdecimal()):
        raise ArgumentTypeError("must be I/N, such as 2/4")
    if not 1 <= int(index) <= int(count) <= 256:
        raise ArgumentTypeError("needs I from 1 to N, and N of at most 256")
    return int(index), int(count)


def label(text: str) -> str:
    if not (text.isascii() and text.isprintable() and len(text) <= 200):
        raise ArgumentTypeError("must be up to 200 printable ASCII characters")
    return text.strip()


def percent(text: str) -> float:
    try:
        number = float(text.strip().removesuffix("%").replace(",", "."))
    except ValueError:
        number = 0
    if not 0 < number <= 100:
        raise ArgumentTypeError("must be a percentage above 0, such as 1 or 0.5")
    return number / 100
