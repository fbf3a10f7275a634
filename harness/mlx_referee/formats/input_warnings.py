"""Warnings about a user's files, which any reader can raise and every command shows once."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from mlx_referee.errors import RefereeWarning
from mlx_referee.progress import Progress

MAX_NAMED = 20


class InputWarning(RefereeWarning):
    """A file was read, but not all of it as it was written."""


def warn(text: str) -> None:
    warnings.warn(text, InputWarning, stacklevel=2)


@contextmanager
def shown_on(progress: Progress) -> Iterator[None]:
    """Send each `RefereeWarning` to `progress`, once, however often its file is read."""
    shown: set[str] = set()
    show_another = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any, **named: Any) -> None:
        if not issubclass(category, RefereeWarning):
            show_another(message, category, *place, **named)
        elif str(message) not in shown:
            shown.add(str(message))
            progress.warn(str(message))

    with warnings.catch_warnings(action="always", category=RefereeWarning):
        warnings.showwarning = show
        yield


def listed(names: Sequence[object]) -> str:
    """Join the first few names, and count the rest."""
    shown = ", ".join(str(name) for name in names[:MAX_NAMED])
    if len(names) > MAX_NAMED:
        return f"{shown} and {len(names) - MAX_NAMED:,} more"
    return shown


def left_out(noun: str, total: int, reasons: Mapping[str, Sequence[object]]) -> str:
    """Count what was left out, and name it under each reason."""
    count = sum(len(names) for names in reasons.values())
    lines = [f"\n  {why} ({len(names):,}): {listed(names)}" for why, names in reasons.items()]
    return f"Left out {count:,} of {total:,} {noun}s." + "".join(lines)
