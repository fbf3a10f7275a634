"""Runs the parsed command, and maps how it ended to words and an exit code.

Each command imports what it needs, so that none pays for another's libraries.
"""

import os
import traceback
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic

from mlx_referee.cli import board, check_github, compare, review
from mlx_referee.cli.flags import optional_path
from mlx_referee.cli.terminal import Terminal
from mlx_referee.errors import Code, Exit, RefereeError, RunError, UsageError
from mlx_referee.formats import input_warnings
from mlx_referee.interrupts import Interrupted
from mlx_referee.storage.cache import remove_abandoned
from mlx_referee.storage.files import new_or_ours


def dispatch(arguments: Namespace) -> int:
    terminal = Terminal()
    if "verbose" in arguments or os.environ.get("RUNNER_DEBUG") == "1":  # Actions' debug switch
        terminal.show_log()
    try:
        with suppress(OSError):  # a command that needs the cache will say what is wrong with it
            remove_abandoned()  # a killed run may have left a hidden bundle there
        with input_warnings.shown_on(terminal):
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


def _jobs(arguments: Namespace, terminal: Terminal) -> int:
    from mlx_referee.cli.results import show_score
    from mlx_referee.contest.jobs.options import RunOptions
    from mlx_referee.contest.jobs.pipeline import JOBS, awaits_a_job, run_jobs

    whole, challenge = arguments.command == "run", Path(arguments.dir)
    options = RunOptions(
        challenge=challenge,
        submission=optional_path(arguments.submission),
        ref=arguments.ref,
        pull_request=arguments.pull_request,
        private=arguments.private,
        out=optional_path(arguments.out) or (challenge / "results" if whole else None),
        work=None if whole else Path(arguments.work),
        quick=arguments.quick,
        shard=arguments.shard,
        against=arguments.against,
        runner=arguments.runner,
    )
    page = _page(arguments, options.out) if whole else None
    score = run_jobs(JOBS if whole else [arguments.command], options, terminal)
    if page and options.out:
        from mlx_referee.leaderboard.site.pages import write_run_page

        write_run_page(options.out, page)
    if score.failure is not None and awaits_a_job(score):
        terminal.note(f"Done. The next job is `referee {score.failure.job}`.")
        return Exit.PASSED
    return show_score(terminal, score, options.out or Path(arguments.work) / "public")


def _page(arguments: Namespace, public: Path | None) -> Path | None:
    from mlx_referee.storage.files import check_writable_file

    if page := optional_path(arguments.page):
        check_writable_file(page, "--page")
        if public and page.resolve().is_relative_to(public.resolve()):
            raise UsageError(
                "--page: the public folder holds only records. Name a file outside it."
            )
    return page


def _check(arguments: Namespace, terminal: Terminal) -> int:
    from mlx_referee.cli.results import show_check, show_score
    from mlx_referee.contest.commands.check import check
    from mlx_referee.contest.jobs.options import RunOptions
    from mlx_referee.contest.jobs.pipeline import JOBS, run_jobs
    from mlx_referee.contest.tracks import track_of
    from mlx_referee.formats.challenge import read_challenge_to_run

    source, submission = Path(arguments.dir), optional_path(arguments.submission)
    options = RunOptions(source, submission, arguments.ref, quick=not arguments.full)
    track = track_of(challenge := read_challenge_to_run(source))
    if not track.has_public_gate:  # its whole run is a check
        rows = track.describe(challenge)
        return show_score(terminal, run_jobs(JOBS, options, terminal), None, rows)
    checked = check(options, terminal)
    return show_check(terminal, checked.rows, checked.failure)


def _profile(arguments: Namespace, terminal: Terminal) -> int:
    from mlx_referee.contest.commands.profile import TRACE_START, profile, run_command
    from mlx_referee.contest.jobs.options import RunOptions

    source = Path(arguments.dir)
    options = RunOptions(source, optional_path(arguments.submission), arguments.ref, quick=True)
    if arguments.exec is not None:
        return run_command(options, arguments.exec, terminal)
    out = optional_path(arguments.out) or new_or_ours(source / "profile.json", TRACE_START, "--out")
    rows = profile(options, out, terminal)
    terminal.table((row.name, row.result, None) for row in rows)
    return Exit.PASSED


def _upgrade(arguments: Namespace, terminal: Terminal) -> int:
    from mlx_referee.contest.commands.upgrade import upgrade

    upgrade(Path(arguments.dir), arguments.private, terminal)
    return Exit.PASSED


def _merge(arguments: Namespace, terminal: Terminal) -> int:
    from mlx_referee.cli.results import show_score
    from mlx_referee.contest.commands.merge import merge

    out = Path(arguments.out)
    return show_score(terminal, merge(list(map(Path, arguments.paths)), out, terminal), out)


def _calibrate(arguments: Namespace, terminal: Terminal) -> int:
    from mlx_referee.contest.commands.calibrate import calibrate
    from mlx_referee.contest.commands.calibration_plot import TITLE
    from mlx_referee.contest.commands.options import CalibrateOptions

    source = Path(arguments.dir)
    plot = optional_path(arguments.plot) or new_or_ours(source / "calibration.svg", TITLE, "--plot")
    options = CalibrateOptions(
        arguments.sessions,
        arguments.precision,
        plot,
        arguments.write,
        arguments.shards,
        arguments.resize,
        optional_path(arguments.submission),
    )
    terminal.table((row.name, row.result, None) for row in calibrate(source, options, terminal))
    return Exit.PASSED


def _mutants(arguments: Namespace, terminal: Terminal) -> int:
    from mlx_referee.contest.commands.mutants import examine

    rows, sound = examine(Path(arguments.dir), arguments.allow, arguments.write, terminal)
    terminal.table((row.name, row.result, row.outcome) for row in rows)
    return Exit.PASSED if sound else Exit.FAILED


def _init(arguments: Namespace, terminal: Terminal) -> int:
    from mlx_referee.contest.commands.init import init
    from mlx_referee.contest.commands.options import InitOptions
    from mlx_referee.contest.commands.workflows import Hosting

    options = InitOptions(
        target=Path(arguments.dir),
        example=arguments.example,
        model=arguments.model,
        revision=arguments.revision,
        defer=arguments.defer,
        device=arguments.device,
        prompt_tokens=arguments.prompt_tokens,
        decode_tokens=arguments.decode_tokens,
        repository=optional_path(arguments.repository),
        hosting=Hosting(
            arguments.actions, arguments.preview_runner, arguments.official_runner, arguments.shards
        ),
    )
    steps = init(options, terminal)
    terminal.end_stage()
    print(steps, end="")
    return Exit.PASSED


def _golden(arguments: Namespace, terminal: Terminal) -> int:
    from mlx_referee.contest.commands import golden
    from mlx_referee.contest.commands.options import RecordOptions

    options = RecordOptions(
        texts=[Path(text) for text in arguments.texts or ()],
        upgrade=optional_path(arguments.upgrade),
        questions=optional_path(arguments.questions),
        out=optional_path(arguments.out),
        cases=arguments.cases,
        seed=arguments.seed,
        encoding=arguments.encoding,
        answers_from=arguments.answers_from,
    )
    golden.make(Path(arguments.dir), options, terminal)
    return Exit.PASSED


def _private(arguments: Namespace, terminal: Terminal) -> int:
    from mlx_referee.contest.commands import private
    from mlx_referee.services.store import workflow_advice

    if advice := workflow_advice(arguments.private):
        terminal.warn(advice)
    source = Path(arguments.dir)
    if arguments.check:
        private.check(source, arguments.private, terminal)
        return Exit.PASSED
    texts, questions = list(map(Path, arguments.texts)), optional_path(arguments.questions)
    sources = private.read_sources(
        source, texts, questions, arguments.encoding, arguments.answers_from
    )
    if arguments.defer:
        private.defer(source, arguments.private, sources, terminal)
    else:
        private.build(source, arguments.private, sources, arguments.cases, terminal)
    return Exit.PASSED


def _prepare(arguments: Namespace, terminal: Terminal) -> int:
    from mlx_referee.contest.commands.prepare import prepare

    prepare(Path(arguments.dir), arguments.private, terminal)
    return Exit.PASSED


def _comment(arguments: Namespace, terminal: Terminal) -> int:
    from mlx_referee.contest.comment import conflicts, publish

    if arguments.conflicts:
        conflicts.tell_of_conflicts(Path(arguments.dir), arguments.author, terminal)
    elif arguments.folder is not None:
        print(publish.render_folder(Path(arguments.dir), Path(arguments.folder)), end="")
    else:
        bot = publish.Bot(arguments.preview_workflow, arguments.official_workflow, arguments.author)
        publish.publish(Path(arguments.dir), arguments.run_id, bot, terminal)
    return Exit.PASSED


def _questions(arguments: Namespace, terminal: Terminal) -> int:
    from mlx_referee.formats.documents import encode
    from mlx_referee.formats.question_files import read_questions

    questions = read_questions(Path(arguments.file), arguments.encoding, arguments.answers_from)
    print(encode(questions).decode(), end="")
    return Exit.PASSED


def _validate(arguments: Namespace, terminal: Terminal) -> int:
    from mlx_referee.cli.results import result_lines
    from mlx_referee.compare.validate import comparison_at
    from mlx_referee.contest.validation.validate import validate
    from mlx_referee.publish.findings import validation_log

    if comparison := comparison_at(Path(arguments.path)):
        _page(arguments, None)
        return compare.validate(comparison, arguments)
    challenge = optional_path(arguments.challenge)
    page = _page(arguments, folder := Path(arguments.path))
    validation = validate(folder, challenge, arguments.commit, arguments.private)
    print(validation_log(validation.findings, trusted=challenge is not None))
    if validation.score is not None:
        print(f"\n{result_lines(validation.score, folder)}")
        if page:
            from mlx_referee.leaderboard.site.pages import write_run_page

            write_run_page(folder, page)
    return Exit.FAILED if validation.faults else Exit.PASSED


def _doctor(arguments: Namespace, terminal: Terminal) -> int:
    from mlx_referee.contest.commands.doctor import examine, report

    began, findings = monotonic(), examine()
    if arguments.report:
        print(report(findings, monotonic() - began))
    else:
        terminal.table((finding.name, finding.text, finding.state) for finding in findings)
    return Exit.INCOMPLETE if any(f.state == "failed" for f in findings) else Exit.PASSED


def _clean(arguments: Namespace, terminal: Terminal) -> int:
    from mlx_referee.contest.commands.clean import clean

    clean(optional_path(arguments.work), arguments.all)
    return Exit.PASSED


_COMMANDS: dict[str, Callable[[Namespace, Terminal], int]] = {
    "compare": compare.run,
    "compare-workflows": compare.write_workflows,
    "compare-comment": compare.comment,
    "init": _init,
    "check": _check,
    "profile": _profile,
    "upgrade": _upgrade,
    "merge": _merge,
    "calibrate": _calibrate,
    "mutants": _mutants,
    "golden": _golden,
    "private": _private,
    "questions": _questions,
    "validate": _validate,
    "prepare": _prepare,
    "comment": _comment,
    "review": review.run,
    "board": board.run,
    "check-github": check_github.run,
    "doctor": _doctor,
    "clean": _clean,
}
