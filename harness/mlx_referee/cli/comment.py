"""`referee comment`."""

from pathlib import Path
from typing import Annotated

from mlx_referee.cli.parameters import (
    DEFAULT_AUTHOR,
    HERE,
    ChallengeOperand,
    GivenTerminal,
    OfficialWorkflowFlag,
    TokenOwnerFlag,
)
from mlx_referee.errors import Exit
from mlx_referee.flags import at_least_one, exactly_one, flag, switch

_SUBJECT = exactly_one()


def comment(
    challenge: ChallengeOperand = HERE,
    /,
    *,
    run_id: Annotated[
        int | None, flag("N", "a finished workflow run", parse=at_least_one, group=_SUBJECT)
    ] = None,
    folder: Annotated[
        Path | None, flag("PATH", "only print a public folder's", name="--from", group=_SUBJECT)
    ] = None,
    conflicts: Annotated[
        bool, switch("tell open entries of their merge conflicts", group=_SUBJECT)
    ] = False,
    preview_workflow: Annotated[str | None, flag("FILE", "default: NAME-preview.yml")] = None,
    official_workflow: OfficialWorkflowFlag = None,
    author: TokenOwnerFlag = DEFAULT_AUTHOR,
    terminal: GivenTerminal,
) -> int:
    """Publish a workflow run's result on its pull request."""
    from mlx_referee.contest.comment import publish
    from mlx_referee.contest.comment.conflicts import tell_of_conflicts

    if conflicts:
        tell_of_conflicts(challenge, author, terminal)
    elif folder is not None:
        print(publish.render_folder(challenge, folder), end="")
    elif run_id is not None:
        bot = publish.Bot(preview_workflow, official_workflow, author)
        publish.publish(challenge, run_id, bot, terminal)
    return Exit.PASSED
