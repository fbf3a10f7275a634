"""The commands with which an organiser makes a challenge, and tunes it."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from mlx_referee.cli.parameters import (
    DEFAULT_RUNNER,
    HERE,
    ActionsFlag,
    ChallengeOperand,
    GivenTerminal,
    RunnerFlag,
)
from mlx_referee.contest.commands.options import (
    AnswersFromFlag,
    CalibrateOptions,
    ChallengeChoices,
    InitOptions,
    RecordOptions,
)
from mlx_referee.contest.jobs.options import STORE_HELP
from mlx_referee.errors import Exit, UsageError
from mlx_referee.flags import (
    FIELDS_ARE_FLAGS,
    EncodingFlag,
    at_least_one,
    exactly_one,
    flag,
    operand,
    switch,
)
from mlx_referee.storage.files import new_or_ours

_INIT_DEFAULTS = ChallengeChoices()
_CALIBRATE_DEFAULTS = CalibrateOptions()
_RECORD_DEFAULTS = RecordOptions()
_PRIVATE_ACTION = exactly_one()


def init(
    target: Annotated[Path, operand("DIR", "where to write the challenge")],
    /,
    *,
    choices: Annotated[ChallengeChoices, FIELDS_ARE_FLAGS] = _INIT_DEFAULTS,
    actions: ActionsFlag = None,
    preview_runner: RunnerFlag = DEFAULT_RUNNER,
    official_runner: RunnerFlag = DEFAULT_RUNNER,
    shards: Annotated[int, flag("N", "machines in an official run", parse=at_least_one)] = 1,
    terminal: GivenTerminal,
) -> int:
    """Write a working challenge repository."""
    from mlx_referee.contest.commands.init import init
    from mlx_referee.contest.commands.workflows import Hosting

    hosting = Hosting(
        actions=actions,
        preview_runner=preview_runner,
        official_runner=official_runner,
        shards=shards,
    )
    options = InitOptions(target=target, hosting=hosting, **asdict(choices))
    next_steps = init(options, terminal)
    terminal.end_stage()
    print(next_steps, end="")
    return Exit.PASSED


def calibrate(
    challenge: ChallengeOperand = HERE,
    /,
    *,
    options: Annotated[CalibrateOptions, FIELDS_ARE_FLAGS] = _CALIBRATE_DEFAULTS,
    plot: Annotated[Path | None, flag("FILE", f"default: DIR/{CalibrateOptions.plot}")] = None,
    terminal: GivenTerminal,
) -> int:
    """Measure this runner's noise, and what precision costs."""
    from mlx_referee.contest.commands.calibrate import calibrate
    from mlx_referee.contest.commands.calibration_plot import TITLE

    plot = plot or new_or_ours(challenge / options.plot, TITLE, "--plot")
    rows = calibrate(challenge, replace(options, plot=plot), terminal)
    terminal.table((row.name, row.result, None) for row in rows)
    return Exit.PASSED


def mutants(
    challenge: ChallengeOperand = HERE,
    /,
    *,
    allow: Annotated[
        Sequence[str], flag("MUTANT", "allow these, such as arithmetic-16-bit or cache-8-bit")
    ] = (),
    write: Annotated[bool, switch("keep that in challenge.toml")] = False,
    terminal: GivenTerminal,
) -> int:
    """Show which faults and which honest changes the gates let through."""
    from mlx_referee.contest.commands.mutants import examine

    rows, sound = examine(challenge, list(allow), write, terminal)
    terminal.table((row.name, row.result, row.outcome) for row in rows)
    return Exit.PASSED if sound else Exit.FAILED


def golden(
    challenge: ChallengeOperand = HERE,
    /,
    *,
    options: Annotated[RecordOptions, FIELDS_ARE_FLAGS] = _RECORD_DEFAULTS,
    terminal: GivenTerminal,
) -> int:
    """Record what the baseline does on your public texts and questions."""
    from mlx_referee.contest.commands.golden import make

    make(challenge, options, terminal)
    return Exit.PASSED


def private(
    challenge: ChallengeOperand = HERE,
    /,
    *,
    store: Annotated[str, flag("PATH_OR_URL", STORE_HELP, name="--private")],
    texts: Annotated[
        Sequence[Path], flag("PATH", "unpublished files or folders", group=_PRIVATE_ACTION)
    ] = (),
    check: Annotated[bool, switch("only check the pinned bundle", group=_PRIVATE_ACTION)] = False,
    questions: Annotated[Path | None, flag("FILE", "the hidden questions")] = None,
    defer: Annotated[bool, switch("only store them, for `referee prepare`")] = False,
    cases: Annotated[
        int | None, flag("N", "full cases (default: twice the sessions)", parse=at_least_one)
    ] = None,
    encoding: EncodingFlag = None,
    answers_from: AnswersFromFlag = None,
    terminal: GivenTerminal,
) -> int:
    """Build, check, store and pin the hidden bundle."""
    from mlx_referee.contest.commands import private
    from mlx_referee.services.store import workflow_advice

    if cases and (defer or check):
        raise UsageError("--cases is for recording the bundle now. Leave it out.")
    if advice := workflow_advice(store):
        terminal.warn(advice)
    if check:
        private.check(challenge, store, terminal)
        return Exit.PASSED
    sources = private.read_sources(
        challenge, texts, questions, encoding=encoding, answers_from=answers_from
    )
    if defer:
        private.defer(challenge, store, sources, terminal)
    else:
        private.build(challenge, store, sources, cases=cases, progress=terminal)
    return Exit.PASSED


def questions(
    file: Annotated[Path, operand("FILE", "a table, JSON, JSON Lines or Parquet")],
    /,
    *,
    encoding: EncodingFlag = None,
    answers_from: AnswersFromFlag = None,
) -> int:
    """Print a question file as JSON."""
    from mlx_referee.formats.documents import encode
    from mlx_referee.formats.question_files import read_questions

    document = read_questions(file, encoding, answers_from)
    print(encode(document).decode(), end="")
    return Exit.PASSED


def prepare(
    challenge: ChallengeOperand = HERE,
    /,
    *,
    private: Annotated[str | None, flag("PATH_OR_URL", "where the deferred texts are")] = None,
    terminal: GivenTerminal,
) -> int:
    """Make the goldens and a time estimate on this machine."""
    from mlx_referee.contest.commands.prepare import prepare

    prepare(challenge, private, terminal)
    return Exit.PASSED


def upgrade(
    challenge: ChallengeOperand = HERE,
    /,
    *,
    private: Annotated[str | None, flag("PATH_OR_URL", STORE_HELP)] = None,
    terminal: GivenTerminal,
) -> int:
    """Move a challenge from a tolerance to the accuracy budget."""
    from mlx_referee.contest.commands.upgrade import upgrade

    upgrade(challenge, private, terminal)
    return Exit.PASSED
