"""The `referee` command.

Each command is one typed function, which `commands.py` lists. It imports what it needs only when it
runs, so that no command pays for another's libraries.
"""

import sys
from collections.abc import Sequence

from mlx_referee.cli.streams import make_forgiving
from mlx_referee.interrupts import Interrupted, raising_on_signals


def main(argv: Sequence[str] | None = None) -> int:
    make_forgiving()
    try:
        with raising_on_signals():
            from mlx_referee.cli.dispatch import dispatch

            return dispatch(sys.argv[1:] if argv is None else argv)
    except Interrupted as interruption:
        return interruption.exit
