"""The text of --help, from a command's docstring and its parameters."""

import inspect
import shutil
import textwrap

from cyclopts import App, Argument, ArgumentCollection

from mlx_referee.cli.command_line import (
    HELP,
    VERBOSE,
    VERSION,
    CommandLine,
    arguments_of,
    takes_several,
)

_NARROWEST = 60


def help_text(line: CommandLine) -> str:
    width = max(shutil.get_terminal_size().columns - 2, _NARROWEST)
    arguments = arguments_of(line.command)
    summary, *remarks = _paragraphs(line.command)
    commands = {name: _paragraphs(line.command[name])[0] for name in line.command}
    operands = {_label(each): _meaning(each) for each in arguments if each.is_positional_only()}
    flags = {_label(each): _meaning(each) for each in arguments if not each.is_positional_only()}
    flags[VERBOSE] = "log each step"
    flags[", ".join(HELP)] = "print this help"
    if line.command is line.root:
        flags[VERSION] = "print the version"

    blocks = [_usage(line, arguments), textwrap.fill(summary, width)]
    for title, entries in {"commands": commands, "operands": operands, "flags": flags}.items():
        if entries:
            blocks.append(_section(title, entries, width))
    for remark in (*_exclusions(arguments), *remarks):
        blocks.append(textwrap.fill(remark, width, break_on_hyphens=False))
    return "\n\n".join(blocks)


def _paragraphs(command: App) -> list[str]:
    return [" ".join(text.split()) for text in inspect.cleandoc(command.help).split("\n\n")]


def _usage(line: CommandLine, arguments: ArgumentCollection) -> str:
    parts = ["usage:", line.title]
    if line.command.default_command is None:
        parts.append("COMMAND")
    for argument in arguments:
        if argument.required:
            parts.append(_label(argument))
        elif argument.is_positional_only():
            parts.append(f"[{_label(argument)}]")
    return " ".join([*parts, "[FLAGS]"])


def _label(argument: Argument) -> str:
    if argument.is_flag():
        return argument.name
    value = f"{argument.parameter.metavar}{'...' if takes_several(argument) else ''}"
    return value if argument.is_positional_only() else f"{argument.name} {value}"


def _meaning(argument: Argument) -> str:
    meaning = argument.parameter.help or ""
    if choices := argument.get_choices():
        meaning += f" [{', '.join(choices)}]"
    default = argument.field_info.default
    if default and not argument.required:
        show = argument.parameter.show_default
        meaning += f" (default: {show(default) if callable(show) else default})"
    return meaning


def _exclusions(arguments: ArgumentCollection) -> list[str]:
    """A sentence for each group of flags that exclude each other."""
    sentences = []
    for group in arguments.groups:
        if group.validator:
            members = [member.name for member in arguments.filter_by(group=group)]
            sentences.append(f"{group.help} {', '.join(members)}.")
    return sentences


def _section(title: str, entries: dict[str, str], width: int) -> str:
    indent = max(len(label) for label in entries) + 4
    lines = [f"{title}:"]
    for label, meaning in entries.items():
        lines += textwrap.wrap(
            meaning,
            width,
            initial_indent=f"  {label}".ljust(indent),
            subsequent_indent=" " * indent,
            break_on_hyphens=False,
        )
    return "\n".join(lines)
