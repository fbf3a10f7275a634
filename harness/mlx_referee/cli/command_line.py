"""Reads a command line: which command it names, and what it passes to that command's function."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from cyclopts import (
    App,
    Argument,
    ArgumentCollection,
    CycloptsError,
    MissingArgumentError,
    UnusedCliTokensError,
)

from mlx_referee.cli.terminal import Terminal
from mlx_referee.errors import UsageError

VERBOSE = "--verbose"
VERSION = "--version"
HELP = ("--help", "-h")
_END_OF_FLAGS = "--"
_FLAG = re.compile(r"-(?![\d.]+\Z)[^ =]+(=.*)?", re.DOTALL)
"""A negative number is no flag, and nor is a phrase that begins with a dash."""


@dataclass(frozen=True)
class CommandLine:
    root: App
    command: App
    names: Sequence[str]
    """The words that lead from `root` to `command`, such as `board` and `add`."""
    words: Sequence[str]
    """All that comes before a `--`."""
    tail: Sequence[str]
    """The `--`, if there is one, and the operands after it."""

    @classmethod
    def read(cls, root: App, argv: Sequence[str]) -> Self:
        end = argv.index(_END_OF_FLAGS) if _END_OF_FLAGS in argv else len(argv)
        words = argv[:end]
        names, apps, _ = root.parse_commands(_without_verbose(words))
        return cls(root=root, command=apps[-1], names=names, words=words, tail=argv[end:])

    @property
    def title(self) -> str:
        return " ".join((*self.root.name, *self.names))

    @property
    def is_verbose(self) -> bool:
        return VERBOSE in self.words

    @property
    def asks_for_help(self) -> bool:
        return self._unknown_command is None and any(word in HELP for word in self.words)

    @property
    def asks_for_version(self) -> bool:
        return self.command is self.root and _without_verbose(self.words)[:1] == [VERSION]

    def bind(self, terminal: Terminal) -> Callable[[], int]:
        """Return the command's function with its arguments, or raise a UsageError."""
        if self.command.default_command is None:
            raise self._refusal(self._missing_command())
        arguments = arguments_of(self.command)
        valued = [each for each in arguments if not (each.is_flag() or each.is_positional_only())]
        valued_flags = [each.name for each in valued]
        list_flags = [each.name for each in valued if takes_several(each)]
        words = attach_values(self.words, valued_flags, list_flags)
        for word in words:
            if word in valued_flags:
                raise self._refusal(
                    f"{word} needs a value. If that begins with a dash, write {word}=VALUE."
                )
        try:
            function, bound, unparsed = self.root.parse_args(
                [*_without_verbose(words), *self.tail], print_error=False, exit_on_error=False
            )
        except UnusedCliTokensError as error:
            surplus = ", ".join(map(repr, error.unused_tokens or ()))
            raise self._refusal(f"Too many words: {surplus}.") from None
        except MissingArgumentError as error:
            missing = error.argument.name if error.argument else "A value"
            raise self._refusal(f"{missing} is missing.") from None
        except CycloptsError as error:
            raise self._refusal(str(error)) from None
        if "terminal" in unparsed:
            return partial(function, *bound.args, **bound.kwargs, terminal=terminal)
        return partial(function, *bound.args, **bound.kwargs)

    @property
    def _unknown_command(self) -> str | None:
        rest = _without_verbose(self.words)[len(self.names) :]
        if self.command.default_command is None and rest and not is_flag(rest[0]):
            return rest[0]
        return None

    def _missing_command(self) -> str:
        choices = ", ".join(self.command)
        if self._unknown_command is None:
            return f"A command must come first. Choose from {choices}."
        return f"There is no command {self._unknown_command!r}. Choose from {choices}."

    def _refusal(self, cause: str) -> UsageError:
        return UsageError(f"{cause} See `{self.title} --help`.")


def arguments_of(command: App) -> ArgumentCollection:
    """A command's operands and flags. One that only holds other commands has none."""
    if command.default_command is None:
        return ArgumentCollection()  # type: ignore[no-untyped-call]
    return command.assemble_argument_collection().filter_by(show=True)


def takes_several(argument: Argument) -> bool:
    _, several = argument.token_count()
    return bool(several)


def is_flag(word: str) -> bool:
    return _FLAG.fullmatch(word) is not None


def attach_values(
    words: Sequence[str], valued_flags: Collection[str], list_flags: Collection[str] = ()
) -> list[str]:
    """Rewrite `--model A B` as `--model=A --model=B`, and `--out C` as `--out=C`.

    The `list_flags` are those of the `valued_flags` that take several values.

    Cyclopts's own `consume_multiple` would also take BASE and HEAD from `--model=A BASE HEAD`. And
    it refuses a phrase that begins with a dash, such as a --reason, unless that is attached.
    """
    attached: list[str] = []
    open_flag = None  # the flag that gets the next word, if that is a value
    for word in words:
        if is_flag(word):
            attached.append(word)
            open_flag = word if word in valued_flags else None
        elif open_flag is None:
            attached.append(word)
        else:
            if attached[-1] == open_flag:
                attached.pop()
            attached.append(f"{open_flag}={word}")
            if open_flag not in list_flags:
                open_flag = None
    return attached


def _without_verbose(words: Sequence[str]) -> list[str]:
    """--verbose is no command's own flag, so that it may stand anywhere."""
    return [word for word in words if word != VERBOSE]
