"""The `referee` command. Nothing heavy loads until the arguments have been parsed."""

import sys
from collections.abc import Sequence

from mlx_referee.cli.arguments import build_parser
from mlx_referee.cli.compare import remove_report_after_refusal
from mlx_referee.cli.streams import make_forgiving


def main(argv: Sequence[str] | None = None) -> int:
    make_forgiving()
    try:
        arguments = build_parser().parse_args(argv)
    except SystemExit as ending:
        if ending.code:
            remove_report_after_refusal(sys.argv[1:] if argv is None else argv)
        raise

    from mlx_referee.interrupts import Interrupted, raising_on_signals

    try:
        with raising_on_signals():
            from mlx_referee.cli.dispatch import dispatch

            return dispatch(arguments)
    except Interrupted as interruption:
        return interruption.exit
