"""The two commands that bring `referee compare` to pull requests."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from mlx_referee.cli.compare_flags import (
    DEFAULT_ENGINE,
    DEFAULT_MAX_SLOWDOWN,
    EngineFlag,
    MaxBetweenTokensFlag,
    MaxFirstTokenFlag,
    MaxKlFlag,
    MaxSlowdownFlag,
    PrecisionFlag,
    RatesFlag,
    ScenariosFlag,
    TimeFlag,
    check_load_flags,
)
from mlx_referee.cli.parameters import (
    DEFAULT_AUTHOR,
    DEFAULT_RUNNER,
    HERE,
    ActionsFlag,
    GivenTerminal,
    RunnerFlag,
    TokenOwnerFlag,
)
from mlx_referee.errors import Exit, UsageError
from mlx_referee.flags import at_least_one, flag, operand, switch

_MOST_MINUTES = 120


def compare_workflows(
    clone: Annotated[Path, operand("DIR", "the engine's clone")] = HERE,
    /,
    *,
    models: Annotated[
        Sequence[str],
        flag("ID_OR_FOLDER", "models to compare beside `changed`, or mini:TYPE", name="--model"),
    ] = (),
    engine: EngineFlag = DEFAULT_ENGINE,
    scenarios: ScenariosFlag = (),
    rates: RatesFlag = (),
    max_first_token: MaxFirstTokenFlag = None,
    max_between_tokens: MaxBetweenTokensFlag = None,
    max_slowdown: MaxSlowdownFlag = DEFAULT_MAX_SLOWDOWN,
    max_kl: MaxKlFlag = None,
    precision: PrecisionFlag = None,
    minutes: TimeFlag = None,
    reference: Annotated[
        str | None, flag("ENGINE", "a third engine, to say which side is right")
    ] = None,
    no_timing: Annotated[bool, switch("run only the checks")] = False,
    trust_remote_code: Annotated[
        bool, switch("let a model's own code run, in the sandbox")
    ] = False,
    no_skip_docs: Annotated[bool, switch("compare a change of documents too")] = False,
    runner: RunnerFlag = DEFAULT_RUNNER,
    actions: ActionsFlag = None,
    terminal: GivenTerminal,
) -> int:
    """Write the workflows that compare each pull request."""
    from mlx_referee.compare.workflows import write_workflows

    if minutes and minutes > _MOST_MINUTES:
        raise UsageError(f"--time: a job has room for {_MOST_MINUTES} minutes beside its builds.")
    check_load_flags(scenarios, rates, max_first_token, max_between_tokens)
    inputs = {
        "engine": engine,
        "scenarios": " ".join(scenarios),
        "rate": " ".join(f"{rate:g}" for rate in rates),
        "max-first-token": _milliseconds(max_first_token),
        "max-between-tokens": _milliseconds(max_between_tokens),
        "max-slowdown": f"{100 * max_slowdown:g}",
        "max-kl": "" if max_kl is None else f"{max_kl:g}",
        "precision": "" if precision is None else f"{100 * precision:g}",
        "time": f"{minutes:g}" if minutes else "",
        "reference": reference or "",
        "no-timing": "true" if no_timing else "",
        "trust-remote-code": "true" if trust_remote_code else "",
    }
    done = write_workflows(
        clone, models, inputs, runner=runner, actions=actions, skips_docs=not no_skip_docs
    )
    for line in done:
        terminal.say(line)
    terminal.say("Commit these to the default branch. Each pull request is then compared.")
    return Exit.PASSED


def _milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{1000 * seconds:.10g}"


def compare_comment(
    *,
    run_id: Annotated[
        int, flag("N", "a finished comparison, or its label's run", parse=at_least_one)
    ],
    workflow: Annotated[str, flag("FILE", "the workflow that compares")] = "compare.yml",
    max_kl: MaxKlFlag = None,
    author: TokenOwnerFlag = DEFAULT_AUTHOR,
    terminal: GivenTerminal,
) -> int:
    """Publish a workflow run's comparison on its pull request."""
    from mlx_referee.compare.comment import publish

    publish(run_id, workflow, author, terminal, max_kl)
    return Exit.PASSED
