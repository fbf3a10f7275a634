"""Runs a command line, and maps how it ended to words and an exit code."""

import os
import traceback
from collections.abc import Sequence
from contextlib import suppress

from mlx_referee import __version__
from mlx_referee.cli.command_line import CommandLine
from mlx_referee.cli.commands import REFEREE
from mlx_referee.cli.compare import remove_report_after_refusal
from mlx_referee.cli.terminal import Terminal
from mlx_referee.errors import Code, Exit, RefereeError, RunError, UsageError
from mlx_referee.formats import input_warnings
from mlx_referee.interrupts import Interrupted


def dispatch(argv: Sequence[str]) -> int:
    terminal = Terminal()
    try:
        return _run(argv, terminal)
    except Interrupted as interruption:
        terminal.error(f"Stopped by {interruption}. No worker is left running.")
        raise
    except RunError as error:
        terminal.explain(error.code, error.detail)
        return error.exit
    except RefereeError as error:
        terminal.error(str(error))
        return error.exit
    except OSError as error:
        terminal.explain(Code.ENVIRONMENT_BROKEN, str(error))
        return Exit.INCOMPLETE
    except Exception:  # noqa: BLE001 - the referee's own fault must never read as a contestant's
        terminal.explain(Code.INTERNAL_ERROR, traceback.format_exc())
        return Exit.INCOMPLETE
    finally:
        terminal.end_stage()


def _run(argv: Sequence[str], terminal: Terminal) -> int:
    line = CommandLine.read(REFEREE, argv)
    if line.asks_for_version:
        print(f"referee {__version__}")
        return Exit.PASSED
    if line.asks_for_help:
        from mlx_referee.cli.help import help_text

        print(help_text(line))
        return Exit.PASSED
    try:
        command = line.bind(terminal)
    except UsageError:
        remove_report_after_refusal(argv)
        raise

    from mlx_referee.storage.cache import remove_abandoned

    if line.is_verbose or os.environ.get("RUNNER_DEBUG") == "1":  # Actions' debug switch
        terminal.show_log()
    with input_warnings.shown_on(terminal):
        with suppress(OSError):  # a command that needs the cache will say what is wrong with it
            remove_abandoned()  # a killed run may have left a hidden bundle there
        return command()
