"""How a command's parameter, or a field of its options, becomes a flag or an operand.

The name, the type and the default are the parameter's own. Its annotation adds the rest:

    sessions: Annotated[int, flag("N", "how many to time", parse=at_least_one)] = 8
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from cyclopts import ArgumentCollection, CoercionError, Group, Parameter, Token

from mlx_referee.storage.files import expand_home

ValueParser = Callable[[str], object]
"""Turns one word into a value, or raises a ValueError that says what the word must be."""

FIELDS_ARE_FLAGS = Parameter(name="*")
"""Marks a parameter whose type is a dataclass of flags."""
NOT_A_FLAG = Parameter(parse=False)
"""Marks a parameter or a field that the program fills in."""


def flag(
    metavar: str,
    help: str,
    *,
    parse: ValueParser | None = None,
    name: str | None = None,
    group: Group | None = None,
) -> Parameter:
    """A flag that takes a value, or one or more if its type is a sequence.

    Without `parse`, the type must be str, int, Path or a Literal of strings. If the flag is
    repeated, a sequence gets every value, and any other type gets the last.
    """
    return Parameter(
        name=name,
        metavar=metavar,
        help=help,
        group=group,
        converter=partial(_convert, parse),
        n_tokens=1,
        accepts_keys=False,
        json_list=False,
        negative=(),
        allow_repeating=True,
        show_default=_as_percent if metavar == "PERCENT" else None,
    )


def switch(help: str, *, name: str | None = None, group: Group | None = None) -> Parameter:
    """A flag that takes no value, and has no --no- form."""
    return Parameter(name=name, help=help, group=group, negative=(), allow_repeating=True)


def operand(metavar: str, help: str) -> Parameter:
    """A word that no flag comes before. Its parameter must be positional-only."""
    return flag(metavar, help, name=metavar)


def at_most_one() -> Group:
    """A new group of flags that exclude each other."""
    return Group(help="Give at most one of", validator=partial(_check_count, required=False))


def exactly_one() -> Group:
    """A new group of flags that exclude each other, and of which one is needed."""
    return Group(help="Give exactly one of", validator=partial(_check_count, required=True))


def _check_count(members: ArgumentCollection, required: bool) -> None:
    given = [member.name for member in members if member.has_tokens and member.value is not False]
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} cannot be used together. Give only one.")
    if required and not given:
        raise ValueError(f"One of {', '.join(member.name for member in members)} is needed.")


def _convert(parse: ValueParser | None, hint: Any, tokens: Sequence[Token]) -> object:
    """Replace Cyclopts's conversion, which would read `--private none` as no --private at all."""
    several = get_origin(hint) in (list, Sequence)
    parse = parse or _parser_for(get_args(hint)[0] if several else hint)
    values = []
    for token in tokens:
        try:
            values.append(parse(token.value))
        except ValueError as error:
            raise CoercionError(msg=f"{error}.", token=token) from None
    return values if several else values[0]


def _parser_for(hint: Any) -> ValueParser:
    if get_origin(hint) is Literal:
        return partial(one_of, get_args(hint))
    parsers: dict[type, ValueParser] = {str: str, int: _whole_number, Path: expand_home}
    return parsers[hint]


def one_of(choices: Sequence[str], text: str) -> str:
    if text not in choices:
        raise ValueError(f"{text!r} is an invalid choice. Choose from {', '.join(choices)}")
    return text


def _whole_number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError("must be a whole number") from None


def at_least_one(text: str) -> int:
    if not (text.isascii() and text.isdecimal()) or int(text) < 1:
        raise ValueError("must be a whole number of at least 1")
    return int(text)


def percent_above_zero(text: str) -> float:
    share = _share(text)
    if share is None or not 0 < share <= 1:
        raise ValueError("must be a percentage above 0, such as 1 or 0.5")
    return share


def percent_from_zero(text: str) -> float:
    share = _share(text)
    if share is None or not 0 <= share <= 1e6:
        raise ValueError("must be a percentage of 0 or more, such as 1 or 2.5")
    return share


def _share(percentage: str) -> float | None:
    number = percentage.strip().removesuffix("%").replace(",", ".")
    try:
        return float(number) / 100
    except ValueError:
        return None


def _as_percent(share: float) -> str:
    return f"{100 * share:g}"


EncodingFlag = Annotated[
    str | None, flag("NAME", "of the files that you name, if not UTF-8: cp1251, say")
]
