"""`referee compare` and its two commands for GitHub: their flags, and what they print."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mlx_referee.cli import flags
from mlx_referee.errors import Exit, RefereeError, UsageError

if TYPE_CHECKING:
    from mlx_referee.cli.terminal import Terminal
    from mlx_referee.formats.comparison import Comparison

_EXITS = {"passed": Exit.PASSED, "failed": Exit.FAILED, "incomplete": Exit.INCOMPLETE}
_KINDS = ("chat", "edit", "long", "batch", "turns")
_MOST_SWEPT = 11


def add_arguments(parser: ArgumentParser) -> None:
    sides = "a git ref, a folder, or pins such as mlx-lm==0.32.2"
    parser.add_argument("base", metavar="BASE", help=f"the reference: {sides}")
    parser.add_argument("head", metavar="HEAD", help="the version to judge, named in the same way")
    _add_shared(parser)
    parser.add_argument(
        "--repo", metavar="DIR", default=".", help="the refs' repository (default: here)"
    )
    parser.add_argument("--head-engine", metavar="NAME_OR_FOLDER", help="if HEAD has another")
    parser.add_argument(
        "--sweep",
        metavar="TOKENS",
        nargs="+",
        action="extend",
        type=flags.at_least_one,
        help="time prompts of these lengths, and plot them",
    )
    parser.add_argument(
        "--texts", metavar="PATH", nargs="+", action="extend", help="your texts or conversations"
    )
    parser.add_argument("--encoding", metavar="NAME", help="of those files, if not UTF-8")
    parser.add_argument(
        "--sessions", metavar="N", type=flags.at_least_one, help="more give narrower intervals"
    )
    parser.add_argument("--device", choices=["cpu", "gpu"], help="default: a GPU if there is one")
    parser.add_argument("--quick", action="store_true", help="few sessions, so wide intervals")
    parser.add_argument("--bisect", action="store_true", help="find the first bad commit")
    parser.add_argument("--out", metavar="DIR", help="for the report (default: in the cache)")
    parser.epilog = (
        "A side with a pyproject.toml is built with pip, outside the sandbox. Exit codes: 0 passed;"
        " 1 HEAD is another model, too slow or broken; 2 bad usage; 3 incomplete."
    )


def add_workflow_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "dir", metavar="DIR", nargs="?", default=".", help="the engine's clone (default: here)"
    )
    _add_shared(parser)
    parser.add_argument(
        "--runner",
        metavar="LABELS",
        default="ubuntu-24.04",
        help="labels with commas between them, or group:NAME (default: %(default)s)",
    )
    parser.add_argument(
        "--actions",
        metavar="OWNER/REPO@SHA",
        help="where the referee's actions are (default: where pip got it, or else a copy)",
    )


def add_comment_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--run-id", metavar="N", type=flags.at_least_one, required=True, help="a finished run"
    )
    parser.add_argument(
        "--workflow", metavar="FILE", default="compare.yml", help="default: %(default)s"
    )
    parser.add_argument(
        "--author", metavar="LOGIN", default="github-actions[bot]", help="whose token it is"
    )


def _add_shared(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        metavar="ID_OR_FOLDER",
        nargs="+",
        action="extend",
        required=True,
        help="owner/name on Hugging Face, with @revision if you like, or a folder",
    )
    parser.add_argument(
        "--engine",
        metavar="NAME_OR_FOLDER",
        default="mlx-lm",
        help="mlx-lm (the default), transformers, or a folder with a runtime.py",
    )
    parser.add_argument(
        "--scenario",
        metavar="NAME",
        nargs="+",
        action="extend",
        type=str.lower,
        choices=_KINDS,
        help=f"any of {', '.join(_KINDS)} (default: all but edit)",
    )
    parser.add_argument(
        "--max-slowdown",
        metavar="PERCENT",
        type=_slowdown,
        default=0.01,
        help="fail if HEAD is proven to take longer by more than this (default: 1)",
    )


def _slowdown(text: str) -> float:
    try:
        share = float(text.strip().removesuffix("%").replace(",", ".")) / 100
    except ValueError:
        share = -1
    if not 0 <= share <= 1e6:
        raise ArgumentTypeError("must be a percentage of 0 or more, such as 1 or 2.5")
    return share


def run(arguments: Namespace, terminal: "Terminal") -> int:
    from mlx_referee.compare import plan, report
    from mlx_referee.compare.options import CompareOptions
    from mlx_referee.compare.plan import Work
    from mlx_referee.compare.report_folder import prepare_folder
    from mlx_referee.compare.run import compare, read_sides
    from mlx_referee.formats.comparison import MAX_SESSIONS
    from mlx_referee.formats.scenarios import MAX_PROMPT_TOKENS
    from mlx_referee.storage.files import expand_home
    from mlx_referee.storage.runner_files import add_to_summary, set_output

    out = flags.optional_path(arguments.out)
    if out:  # first, so that no mistake in the command leaves an earlier verdict there
        prepare_folder(out, with_plot=bool(arguments.sweep))
    sweep = sorted(set(arguments.sweep or ()))
    sessions = arguments.sessions or (plan.QUICK_SESSIONS if arguments.quick else plan.SESSIONS)
    if len(sweep) > _MOST_SWEPT or max(sweep, default=0) > MAX_PROMPT_TOKENS:
        raise UsageError(
            f"--sweep takes up to {_MOST_SWEPT} lengths, of {MAX_PROMPT_TOKENS:,} at most."
        )
    if not 2 <= sessions <= MAX_SESSIONS:
        raise UsageError(f"--sessions must be from 2 to {MAX_SESSIONS}: an interval needs two.")
    repo = expand_home(arguments.repo)
    if not os.path.isdir(repo):  # noqa: PTH112 - Path raises for a name that is too long
        raise UsageError(f"--repo {arguments.repo}: is not a folder. Name the library's clone.")
    options = CompareOptions(
        base=arguments.base,
        head=arguments.head,
        models=arguments.model,
        repo=repo,
        engine=arguments.engine,
        head_engine=arguments.head_engine,
        work=Work(list(dict.fromkeys(arguments.scenario or ())), sweep, sessions, arguments.quick),
        texts=list(map(expand_home, arguments.texts or ())),
        max_slowdown=arguments.max_slowdown,
        device=arguments.device or "auto",
        bisect=arguments.bisect,
        confirms=not (arguments.quick or arguments.sessions),
        encoding=arguments.encoding if arguments.texts else None,
    )
    sides = read_sides(options, terminal)
    comparison = compare(sides, options, terminal)
    with _printing(terminal):
        _show(terminal, comparison)  # first, so that a full disk cannot lose it
    stored = _store(comparison, out, terminal)
    status = comparison.status if stored or comparison.status == "failed" else "incomplete"
    add_to_summary(report.markdown(comparison))
    set_output("status", status)
    return _EXITS[status]


def remove_report_after_refusal(argv: Sequence[str]) -> None:
    """Leave no earlier verdict in the --out of a `referee compare` that could not be parsed."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--out", nargs="?")
    known, rest = parser.parse_known_args(argv)
    command = next((word for word in rest if not word.startswith("-")), None)
    if command == "compare" and (out := flags.optional_path(known.out)):
        from mlx_referee.compare.report_folder import remove_earlier_report

        with suppress(OSError):  # the mistake in the command is what is to be reported
            remove_earlier_report(out)


@contextmanager
def _printing(terminal: "Terminal") -> Iterator[None]:
    """Keep an output that cannot be written from costing the report or its verdict."""
    try:
        yield
    except OSError as error:
        terminal.error(
            f"The result could not be printed ({error.strerror}). Read it in the report."
        )


def _store(comparison: "Comparison", out: Path | None, terminal: "Terminal") -> bool:
    """Write the report, and say whether it is where it was wanted. The cache is the last resort."""
    from mlx_referee.compare.report import MARKDOWN, PAGE
    from mlx_referee.compare.report_folder import write_report, write_report_in_cache
    from mlx_referee.formats.comparison import FILE_NAME

    folder = None
    if out:
        try:
            write_report(comparison, out)
            folder = out
        except (OSError, RefereeError) as error:
            terminal.error(f"The report could not be written to {out}. {error}")
    try:
        folder = folder or write_report_in_cache(comparison)
    except OSError as error:
        terminal.error(
            f"The report could not be written to the cache. {error}. Copy the result from above,"
            " and free some space."
        )
        return False
    with _printing(terminal):
        terminal.say(f"{MARKDOWN}, {PAGE} and {FILE_NAME} are in {folder}")
    return out in (None, folder)


def _show(terminal: "Terminal", comparison: "Comparison") -> None:
    from mlx_referee.cli.terminal import STYLES
    from mlx_referee.compare import wording

    terminal.end_stage()
    for name, text in wording.side_facts(comparison):
        terminal.say(f"{name}: {text}")
    for section in wording.sections(comparison):
        terminal.say(f"Model: {section.record.model}", "bold")
        # Two tables, which each fit in 80 columns.
        for columns in ((0, 1, 2, 7), (0, 3, 4, 5, 6)) if section.rows else ():
            header, *rows = ([row[n] for n in columns] for row in (wording.COLUMNS, *section.rows))
            terminal.grid(header, [row for row in rows if any(row[1:])])
        for line in (*section.checks, *(f"{name}: {text}" for name, text in section.facts)):
            terminal.say(line)
        for title, text in section.details:
            terminal.say_quoting(title, text)
    if comparison.results:
        terminal.say(wording.LEGEND, "dim")
    if trouble := comparison.trouble:
        terminal.say_quoting(wording.trouble_title(trouble), trouble.detail)
    terminal.say(wording.headline(comparison), STYLES[comparison.status])
    if comparison.bisection:
        terminal.say_quoting(*wording.bisection_text(comparison.bisection))


def validate(file: Path, arguments: Namespace) -> int:
    from mlx_referee.compare import report, wording
    from mlx_referee.compare.validate import validate_comparison, validate_pages
    from mlx_referee.formats.comparison import Comparison
    from mlx_referee.publish.findings import findings_of, validation_log
    from mlx_referee.storage.files import expand_home, read_file_up_to, write_atomically

    if arguments.challenge or arguments.private:
        raise UsageError("A comparison has no challenge. Leave out --challenge and --private.")
    findings, comparison = validate_comparison(read_file_up_to(file, Comparison.MAX_BYTES + 1))
    if comparison and arguments.commit:
        faults = [] if comparison.head.commit == arguments.commit else ["It is of another."]
        findings += findings_of(findings[0].subject, "HEAD is the commit that was named", faults)
        comparison = None if faults else comparison
    if comparison and Path(arguments.path).is_dir():
        of_pages = validate_pages(file.parent, comparison)
        findings += of_pages
        comparison = None if any(each.outcome == "failed" for each in of_pages) else comparison
    valid = "Valid: it is consistent. That does not show who measured it."
    print(validation_log(findings, trusted=False, valid=valid))
    if comparison is None:
        return Exit.FAILED
    print(f"\n{wording.headline(comparison)}")
    if arguments.page:
        write_atomically(expand_home(arguments.page), report.report_files(comparison)[report.PAGE])
    return Exit.PASSED


def write_workflows(arguments: Namespace, terminal: "Terminal") -> int:
    from mlx_referee.compare import workflows

    inputs = {
        "engine": arguments.engine,
        "scenarios": " ".join(arguments.scenario or ()),
        "max-slowdown": f"{100 * arguments.max_slowdown:g}",
    }
    folder, runner = Path(arguments.dir), arguments.runner
    for path in workflows.write_workflows(
        folder, arguments.model, inputs, runner, arguments.actions
    ):
        terminal.say(f"Wrote {path}")
    terminal.say("Commit these to the default branch. Each pull request is then compared.")
    return Exit.PASSED


def comment(arguments: Namespace, terminal: "Terminal") -> int:
    from mlx_referee.compare.comment import publish

    publish(arguments.run_id, arguments.workflow, arguments.author, terminal)
    return Exit.PASSED
