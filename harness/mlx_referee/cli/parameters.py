"""Parameters that commands in several modules take."""

from pathlib import Path
from typing import Annotated

from mlx_referee.cli.terminal import Terminal
from mlx_referee.flags import NOT_A_FLAG, flag, operand

HERE = Path()
DEFAULT_RUNNER = "ubuntu-24.04"
DEFAULT_AUTHOR = "github-actions[bot]"

GivenTerminal = Annotated[Terminal, NOT_A_FLAG]
"""The type of a parameter that is named `terminal`, which `CommandLine.bind` fills in."""
ChallengeOperand = Annotated[Path, operand("DIR", "the challenge")]
RunnerFlag = Annotated[str, flag("LABELS", "labels with commas between them, or group:NAME")]
ActionsFlag = Annotated[
    str | None,
    flag(
        "OWNER/REPO@SHA",
        "where the referee's actions are (default: where pip got it, or else a copy)",
    ),
]
TokenOwnerFlag = Annotated[str, flag("LOGIN", "whose token it is")]
OfficialWorkflowFlag = Annotated[str | None, flag("FILE", "default: NAME-official.yml")]
