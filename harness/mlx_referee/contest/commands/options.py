"""What the user asked of a command. A field that is annotated as a flag is that command's flag."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from mlx_referee.flags import (
    NOT_A_FLAG,
    EncodingFlag,
    at_least_one,
    at_most_one,
    flag,
    percent_above_zero,
    switch,
)

if TYPE_CHECKING:  # every command loads this module, even `referee --help`
    from mlx_referee.contest.commands.workflows import Hosting
    from mlx_referee.formats.review import MaintainerVerdict

MaintainerVerdicts = dict[str, "MaintainerVerdict"]
AnswersFromFlag = Annotated[
    int | None,
    flag("N", "a numeric answer is an option's position, and the first is N (0 in MMLU)"),
]
_GOLDEN_SOURCE = at_most_one()


@dataclass(frozen=True)
class CalibrateOptions:
    sessions: Annotated[int, flag("N", "how many to time", parse=at_least_one)] = 8
    precision: Annotated[
        float, flag("PERCENT", "the 95% half-width that you want", parse=percent_above_zero)
    ] = 0.01
    """A share, although the flag takes a percentage."""
    plot: Annotated[Path, NOT_A_FLAG] = Path("calibration.svg")
    """The command puts it in the challenge's folder, unless --plot names another file."""
    write: Annotated[bool, switch("set official.sessions to reach --precision")] = False
    shards: Annotated[int, flag("N", "plan for a run on this many machines")] = 1
    resize: Annotated[bool, switch("lengthen the phases or scenarios that are too short")] = False
    submission: Annotated[
        Path | None, flag("PATH", "time this in place of the baseline, to count a drafter's luck")
    ] = None
    """Timed in place of the baseline's twin. A drafter's luck is noise that the twin lacks."""


@dataclass(frozen=True)
class ReviewFiles:
    trajectory: Annotated[Path | None, flag("PATH", "default: the submission's trajectory/")] = None
    out: Annotated[Path | None, flag("PATH", "the folder for review.json; it may be a run's")] = (
        None
    )
    notes: Annotated[
        Path | None, flag("FILE", "keep the reviewer's explanations, which are private")
    ] = None


@dataclass(frozen=True)
class ReviewOptions(ReviewFiles):
    verdicts: MaintainerVerdicts = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ChallengeChoices:
    """What a new challenge is made from."""

    example: Annotated[
        Literal["dense", "moe", "draft", "generate"], flag("NAME", "the challenge to start from")
    ] = "dense"
    model: Annotated[str | None, flag("ID", "another model: owner/name, or a folder")] = None
    revision: Annotated[str | None, flag("SHA", "its commit (default: the newest)")] = None
    defer: Annotated[bool, switch("leave the model to `referee prepare`")] = False
    device: Annotated[Literal["cpu", "gpu"] | None, flag("NAME", "what workers must run on")] = None
    prompt_tokens: Annotated[int | None, flag("N", "the longest prompt", parse=at_least_one)] = None
    decode_tokens: Annotated[int | None, flag("N", "the most tokens out", parse=at_least_one)] = (
        None
    )
    repository: Annotated[Path | None, flag("ROOT", "gets the workflows (default: DIR)")] = None


@dataclass(frozen=True)
class InitOptions(ChallengeChoices):
    target: Path
    hosting: "Hosting"

    @property
    def records(self) -> bool:
        """Whether the example's golden no longer fits."""
        return bool(self.model or self.prompt_tokens or self.decode_tokens)


@dataclass(frozen=True)
class RecordOptions:
    """`encoding` and `answers_from` apply only to the files that `texts` and `questions` name."""

    texts: Annotated[
        Sequence[Path],
        flag("PATH", "texts or conversations (default: in DIR/public)", group=_GOLDEN_SOURCE),
    ] = ()
    upgrade: Annotated[
        Path | None, flag("FILE", "add logits to an mlxfast golden", group=_GOLDEN_SOURCE)
    ] = None
    questions: Annotated[Path | None, flag("FILE", "new public questions to calibrate")] = None
    out: Annotated[Path | None, flag("FILE", "default: DIR/public/golden.json")] = None
    cases: Annotated[int | None, flag("N", "full cases (default: 2)", parse=at_least_one)] = None
    seed: Annotated[int | None, flag("N", "for the fed tokens (default: 0)")] = None
    encoding: EncodingFlag = None
    answers_from: AnswersFromFlag = None
