"""`referee workflows`."""

from typing import Annotated

from mlx_referee.cli.parameters import (
    DEFAULT_RUNNER,
    HERE,
    ActionsFlag,
    ChallengeOperand,
    GivenTerminal,
    RunnerFlag,
)
from mlx_referee.errors import Exit
from mlx_referee.flags import at_least_one, flag


def workflows(
    challenge: ChallengeOperand = HERE,
    /,
    *,
    actions: ActionsFlag = None,
    preview_runner: RunnerFlag = DEFAULT_RUNNER,
    official_runner: RunnerFlag = DEFAULT_RUNNER,
    shards: Annotated[int, flag("N", "machines in an official run", parse=at_least_one)] = 1,
    terminal: GivenTerminal,
) -> int:
    """Move a contest's workflows to this referee, and write any that is missing."""
    from mlx_referee.contest.commands.workflows import Hosting, update_workflows

    hosting = Hosting(
        actions=actions,
        preview_runner=preview_runner,
        official_runner=official_runner,
        shards=shards,
    )
    for line in update_workflows(challenge, hosting):
        terminal.say(line)
    terminal.say("A workflow keeps its runners and your edits. To have it written anew, delete it.")
    terminal.say("Commit these to the default branch.")
    return Exit.PASSED
