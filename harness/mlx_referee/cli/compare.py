"""`referee compare`."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from mlx_referee.cli.command_line import attach_values, is_flag
from mlx_referee.cli.compare_flags import (
    DEFAULT_ENGINE,
    DEFAULT_MAX_SLOWDOWN,
    DEFAULT_MINUTES,
    DEFAULT_PRECISION,
    EngineFlag,
    MaxBetweenTokensFlag,
    MaxFirstTokenFlag,
    MaxKlFlag,
    ModelsFlag,
    PrecisionFlag,
    RatesFlag,
    ScenariosFlag,
    TimeFlag,
    check_load_flags,
)
from mlx_referee.cli.parameters import HERE, GivenTerminal
from mlx_referee.cli.terminal import EXIT_BY_STATUS, Terminal
from mlx_referee.errors import RefereeError, UsageError
from mlx_referee.flags import (
    EncodingFlag,
    at_least_one,
    flag,
    one_of,
    operand,
    percent_from_zero,
    switch,
)
from mlx_referee.interrupts import uninterrupted
from mlx_referee.storage.files import expand_home

if TYPE_CHECKING:
    from mlx_referee.compare.load.sizing import LoadWork
    from mlx_referee.compare.stopping import StopRule
    from mlx_referee.formats.comparison import Comparison

_MAX_SWEPT = 11
_MAX_SEED = 2**32 - 1


def _check_name(text: str) -> str:
    from mlx_referee.compare.checks.names import CHECKS

    return one_of(list(CHECKS), text.lower().replace("_", "-"))


def _seed(text: str) -> int:
    if not (text.isdecimal() and int(text) <= _MAX_SEED):
        raise ValueError(f"{text!r} is not a whole number from 0 to {_MAX_SEED:,}")
    return int(text)


def compare(
    base: Annotated[
        str | None,
        operand(
            "BASE", "a git ref, a folder, pins such as mlx-lm==0.32.2, or a server's program or URL"
        ),
    ] = None,
    head: Annotated[
        str | None, operand("HEAD", "the version to judge, named in the same way")
    ] = None,
    /,
    *,
    models: ModelsFlag,
    engine: EngineFlag = DEFAULT_ENGINE,
    scenarios: ScenariosFlag = (),
    max_slowdown: Annotated[
        float | None,
        flag(
            "PERCENT",
            "fail if HEAD is proven to take longer by more than this (default:"
            f" {100 * DEFAULT_MAX_SLOWDOWN:g}); no default with conversions or unlike options",
            parse=percent_from_zero,
        ),
    ] = None,
    precision: PrecisionFlag = None,
    minutes: TimeFlag = None,
    repo: Annotated[Path, flag("DIR", "the refs' repository")] = HERE,
    head_engine: Annotated[str | None, flag("NAME_OR_FOLDER", "if HEAD has another")] = None,
    head_models: Annotated[
        Sequence[str],
        flag("ID_OR_FOLDER", "conversions of the model, for HEAD to run", name="--head-model"),
    ] = (),
    max_kl: MaxKlFlag = None,
    shared_options: Annotated[
        Sequence[str], flag("K=V", "an engine's option, such as kv_bits=8", name="--option")
    ] = (),
    base_options: Annotated[
        Sequence[str], flag("K=V", "one for BASE alone", name="--base-option")
    ] = (),
    head_options: Annotated[
        Sequence[str], flag("K=V", "one for HEAD alone", name="--head-option")
    ] = (),
    sweep: Annotated[
        Sequence[int],
        flag("TOKENS", "time prompts of these lengths, and plot them", parse=at_least_one),
    ] = (),
    rates: RatesFlag = (),
    max_first_token: MaxFirstTokenFlag = None,
    max_between_tokens: MaxBetweenTokensFlag = None,
    texts: Annotated[Sequence[Path], flag("PATH", "your texts or conversations")] = (),
    encoding: EncodingFlag = None,
    sessions: Annotated[int | None, flag("N", "time exactly this many", parse=at_least_one)] = None,
    device: Annotated[
        Literal["cpu", "gpu"] | None, flag("NAME", "default: a GPU if there is one")
    ] = None,
    quick: Annotated[bool, switch("four short sessions, so wide intervals")] = False,
    no_timing: Annotated[bool, switch("run only the checks")] = False,
    checks: Annotated[
        Sequence[str], flag("NAME", "run only these checks", name="--check", parse=_check_name)
    ] = (),
    seed: Annotated[int, flag("N", "for the checks' requests and miniatures", parse=_seed)] = 0,
    reference: Annotated[
        str | None, flag("NAME_OR_FOLDER", "a third engine, to say which side's logits are right")
    ] = None,
    accept_change: Annotated[bool, switch("pass a change that is intended")] = False,
    trust_remote_code: Annotated[bool, switch("run a model's own code, in the sandbox")] = False,
    bisect: Annotated[bool, switch("find the first bad commit")] = False,
    out: Annotated[Path | None, flag("DIR", "for the report (default: in the cache)")] = None,
    terminal: GivenTerminal,
) -> int:
    """Judge one version of an engine against another.

    With no sides, both are what is installed. A side with a pyproject.toml is built with pip,
    outside the sandbox. Exit codes: 0 passed; 1 HEAD is another model, too slow or broken; 2 bad
    usage; 3 incomplete.
    """
    from mlx_referee.compare.command_line import as_line
    from mlx_referee.compare.interruption import InterruptedComparison
    from mlx_referee.compare.options import CompareOptions
    from mlx_referee.compare.plan import Work
    from mlx_referee.compare.report_folder import prepare_folder
    from mlx_referee.compare.run import compare, read_sides
    from mlx_referee.compare.side_options import read_options
    from mlx_referee.formats.load import LOAD

    if out:  # first, so that no mistake in the command leaves an earlier verdict there
        prepare_folder(out, with_plot=bool(sweep), with_grades=bool(head_models or max_kl))
    if base is not None and head is None:
        raise UsageError("HEAD is missing. See `referee compare --help`.")
    if no_timing and (scenarios or sweep):
        raise UsageError("--no-timing times nothing. Leave out --scenario and --sweep, or it.")
    work = Work(
        kinds=[name for name in dict.fromkeys(scenarios) if name != LOAD],
        load=_load_work(scenarios, rates, max_first_token, max_between_tokens),
        sweep=_swept_lengths(sweep),
        stop=_stop_rule(precision, minutes, sessions, quick),
        quick=quick,
        timed=not no_timing,
        checks=checks or None,
        grading="if cheap" if max_kl is None else "always",
        seed=seed,
    )
    of_base = read_options(shared_options, base_options, "--base-option")
    of_head = read_options(shared_options, head_options, "--head-option")
    if not os.path.isdir(repo):  # noqa: PTH112 - Path raises for a name that is too long
        raise UsageError(f"--repo {repo}: is not a folder. Name the library's clone.")
    options = CompareOptions(
        base=base,
        head=head,
        models=models,
        repo=repo,
        engine=engine,
        head_engine=head_engine,
        work=work,
        texts=texts,
        max_slowdown=DEFAULT_MAX_SLOWDOWN if max_slowdown is None else max_slowdown,
        # A smaller model or cache is often slower, and may be wanted all the same.
        limits_speed=max_slowdown is not None or not (head_models or of_base != of_head),
        head_models=list(dict.fromkeys(head_models)),
        base_options=of_base,
        head_options=of_head,
        max_kl=max_kl,
        device=device or "auto",
        bisect=bisect,
        encoding=encoding if texts else None,
        reference=reference,
        accept_change=accept_change,
        trust_remote_code=trust_remote_code,
        command=as_line(sys.argv[1:]),
    )
    sides = read_sides(options, terminal)
    try:
        comparison = compare(sides, options, terminal)
    except InterruptedComparison as interruption:
        with uninterrupted():
            _report(interruption.comparison, out, terminal)
        raise
    return _report(comparison, out, terminal)


def _swept_lengths(sweep: Sequence[int]) -> list[int]:
    from mlx_referee.formats.scenarios import MAX_PROMPT_TOKENS

    lengths = sorted(set(sweep))
    if len(lengths) > _MAX_SWEPT or max(lengths, default=0) > MAX_PROMPT_TOKENS:
        raise UsageError(
            f"--sweep takes up to {_MAX_SWEPT} lengths, of {MAX_PROMPT_TOKENS:,} at most."
        )
    return lengths


def _load_work(
    scenarios: Sequence[str],
    rates: Sequence[float],
    first_token: float | None,
    between_tokens: float | None,
) -> "LoadWork | None":
    from mlx_referee.compare.load.sizing import LoadWork
    from mlx_referee.formats.load import LOAD, LoadLimits

    check_load_flags(scenarios, rates, first_token, between_tokens)
    limits = LoadLimits(first_token_seconds=first_token, between_tokens_seconds=between_tokens)
    return LoadWork(rates=sorted(set(rates)), limits=limits) if LOAD in scenarios else None


def _stop_rule(
    precision: float | None, minutes: float | None, sessions: int | None, quick: bool
) -> "StopRule":
    from mlx_referee.compare.stopping import QUICK_SESSIONS, StopRule
    from mlx_referee.formats.comparison import MAX_SESSIONS

    if sessions is None and not quick:
        share = DEFAULT_PRECISION if precision is None else precision
        return StopRule(precision=share, seconds=60 * (minutes or DEFAULT_MINUTES))
    if precision is not None:
        raise UsageError(
            "--sessions and --quick fix the number of sessions, which --precision would choose."
            " Leave out one of them."
        )
    count = sessions or QUICK_SESSIONS
    if not 2 <= count <= MAX_SESSIONS:
        raise UsageError(f"--sessions must be from 2 to {MAX_SESSIONS}: an interval needs two.")
    return StopRule(sessions=count, seconds=60 * minutes if minutes else None)


def remove_report_after_refusal(argv: Sequence[str]) -> None:
    """Leave no earlier verdict in the --out of a `referee compare` that could not be parsed."""
    words = attach_values(argv, valued_flags=["--out"])
    command = next((word for word in words if not is_flag(word)), None)
    folders = [word.removeprefix("--out=") for word in words if word.startswith("--out=")]
    if command == "compare" and folders:
        from mlx_referee.compare.report_folder import remove_earlier_report

        with suppress(OSError):  # the mistake in the command is what is to be reported
            remove_earlier_report(expand_home(folders[-1]))


def _report(comparison: "Comparison", out: Path | None, terminal: Terminal) -> int:
    """Print the comparison, store it, tell the workflow of it, and return the exit code."""
    from mlx_referee.cli.compare_display import show_comparison
    from mlx_referee.compare.report import markdown
    from mlx_referee.storage.runner_files import add_to_summary, set_output

    with _printing(terminal):
        show_comparison(terminal, comparison)  # first, so that a full disk cannot lose it
    stored = _store(comparison, out, terminal)
    status = comparison.status
    if not stored and status != "failed":
        status = "incomplete"
    add_to_summary(markdown(comparison))
    set_output("status", status)
    return EXIT_BY_STATUS[status]


@contextmanager
def _printing(terminal: Terminal) -> Iterator[None]:
    """Keep an output that cannot be written from costing the report or its verdict."""
    try:
        yield
    except OSError as error:
        terminal.error(
            f"The result could not be printed ({error.strerror}). Read it in the report."
        )


def _store(comparison: "Comparison", out: Path | None, terminal: Terminal) -> bool:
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
