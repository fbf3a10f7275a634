"""The two commands that bring `referee compare` to pull requests."""

from pathlib import Path
from typing import Annotated

from mlx_referee.cli.compare_flags import (
    DEFAULT_ENGINE,
    DEFAULT_MAX_SLOWDOWN,
    EngineFlag,
    MaxSlowdownFlag,
    ModelsFlag,
    ScenariosFlag,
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
from mlx_referee.errors import Exit
from mlx_referee.flags import at_least_one, flag, operand


def compare_workflows(
    clone: Annotated[Path, operand("DIR", "the engine's clone")] = HERE,
    /,
    *,
    models: ModelsFlag,
    engine: EngineFlag = DEFAULT_ENGINE,
    scenarios: ScenariosFlag = (),
    max_slowdown: MaxSlowdownFlag = DEFAULT_MAX_SLOWDOWN,
    runner: RunnerFlag = DEFAULT_RUNNER,
    actions: ActionsFlag = None,
    terminal: GivenTerminal,
) -> int:
    """Write the workflows that compare each pull request."""
    from mlx_referee.compare.workflows import write_workflows

    inputs = {
        "engine": engine,
        "scenarios": " ".join(scenarios),
        "max-slowdown": f"{100 * max_slowdown:g}",
    }
    for path in write_workflows(clone, models, inputs, runner=runner, actions=actions):
        terminal.say(f"Wrote {path}")
    terminal.say("Commit these to the default branch. Each pull request is then compared.")
    return Exit.PASSED


def compare_comment(
    *,
    run_id: Annotated[int, flag("N", "a finished run", parse=at_least_one)],
    workflow: Annotated[str, flag("FILE", "the workflow that compares")] = "compare.yml",
    author: TokenOwnerFlag = DEFAULT_AUTHOR,
    terminal: GivenTerminal,
) -> int:
    """Publish a workflow run's comparison on its pull request."""
    from mlx_referee.compare.comment import publish

    publish(run_id, workflow, author, terminal)
    return Exit.PASSED
