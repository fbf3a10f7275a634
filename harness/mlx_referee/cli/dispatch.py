"""Runs the parsed command, and maps how it ended to words and an exit code.

Each command imports what it needs, so that none pays for another's libraries.
"""

import shlex
import traceback
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from mlx_referee.cli.terminal import Terminal
from mlx_referee.errors import Code, Exit, RefereeError, RunError
from mlx_referee.interrupts import Interrupted


def dispatch(arguments: Namespace) -> int:
    terminal = Terminal()
    try:
        return _COMMANDS.get(arguments.command, _jobs)(arguments, terminal)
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


def _path(text: str | None) -> Path | None:
    return None if text is None else Path(text)


def _jobs(arguments: Namespace, terminal: Terminal) -> int:
    from mlx_referee.cli.results import show_score
    from mlx_referee.jobs.options import Options
    from mlx_referee.jobs.pipeline import JOBS, awaits_a_job, run_jobs

    whole, challenge = arguments.command == "run", Path(arguments.dir)
    options = Options(
        challenge=challenge,
        submission=_path(arguments.submission),
        out=_path(arguments.out) or (challenge / "results" if whole else None),
        work=None if whole else Path(arguments.work),
        quick=arguments.quick,
    )
    score = run_jobs(list(JOBS) if whole else [arguments.command], options, terminal)
    if score.failure is not None and awaits_a_job(score):
        terminal.note(f"Done. The next job is `referee {score.failure.job}`.")
        return Exit.PASSED
    show_score(terminal, score, options.out or Path(arguments.work) / "public")
    return Exit.PASSED if score.failure is None else score.failure.code.exit


def _init(arguments: Namespace, terminal: Terminal) -> int:
    from mlx_referee.commands.init import init

    init(Path(arguments.dir), arguments.example, arguments.model, arguments.revision, terminal)
    terminal.note(
        f"The challenge is in {arguments.dir}. Its README.md has the rules.\n"
        f"Edit submission/, then rehearse with: referee run {shlex.quote(arguments.dir)} --quick"
    )
    return Exit.PASSED


def _golden(arguments: Namespace, terminal: Terminal) -> int:
    from mlx_referee.commands import golden

    source, out = Path(arguments.dir), _path(arguments.out)
    if arguments.upgrade:
        golden.upgrade(source, Path(arguments.upgrade), out, terminal)
    else:
        texts = [Path(text) for text in arguments.texts or ()]
        golden.make(source, terminal, texts, out, arguments.cases, arguments.seed)
    return Exit.PASSED


def _doctor(arguments: Namespace, terminal: Terminal) -> int:
    from mlx_referee.commands.doctor import examine

    findings = examine()
    terminal.table((finding.name, finding.text, finding.state) for finding in findings)
    return Exit.INCOMPLETE if any(f.state == "failed" for f in findings) else Exit.PASSED


def _clean(arguments: Namespace, terminal: Terminal) -> int:
    from mlx_referee.commands.clean import clean

    clean(_path(arguments.work), arguments.all)
    return Exit.PASSED


_COMMANDS: dict[str, Callable[[Namespace, Terminal], int]] = {
    "init": _init,
    "golden": _golden,
    "doctor": _doctor,
    "clean": _clean,
}
