"""What the user asked of a run."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from mlx_referee.errors import UsageError
from mlx_referee.flags import NOT_A_FLAG, at_least_one, at_most_one, flag, switch

if TYPE_CHECKING:  # every command loads this module, even `referee --help`
    from mlx_referee.formats.types import Mode

SEMANTIC_REQUIRED = "MLXFAST_SEMANTIC_GPQA_REQUIRED"
STORE_HELP = "the folder or s3://bucket/prefix that holds the hidden bundle"
_MAX_SHARDS = 256
_MAX_LABEL = 200

CANDIDATE_SOURCE = at_most_one()
SubmissionFlag = Annotated[
    Path | None, flag("PATH", "a folder in place of submission/", group=CANDIDATE_SOURCE)
]
RefFlag = Annotated[
    str | None, flag("GIT_REF", "take the editable paths from this commit", group=CANDIDATE_SOURCE)
]
PullRequestFlag = Annotated[
    int | None, flag("N", "fetch --ref from this pull request", parse=at_least_one)
]


class ShardChoice(NamedTuple):
    """This machine's share of a run: shard `number` of `total`, counted from 1."""

    number: int
    total: int


def _shard_choice(text: str) -> ShardChoice:
    number, _, total = text.partition("/")
    if not (text.isascii() and number.strip().isdecimal() and total.strip().isdecimal()):
        raise ValueError("must be I/N, such as 2/4")
    choice = ShardChoice(number=int(number), total=int(total))
    if not 1 <= choice.number <= choice.total <= _MAX_SHARDS:
        raise ValueError(f"needs I from 1 to N, and N of at most {_MAX_SHARDS}")
    return choice


def _label(text: str) -> str:
    if not (text.isascii() and text.isprintable() and len(text) <= _MAX_LABEL):
        raise ValueError(f"must be up to {_MAX_LABEL} printable ASCII characters")
    return text.strip()


@dataclass(frozen=True)
class RunOptions:
    """The fields are the flags of `referee run`, and of each job's command."""

    challenge: Annotated[Path, NOT_A_FLAG] = Path()
    submission: SubmissionFlag = None
    ref: RefFlag = None
    pull_request: PullRequestFlag = None
    private: Annotated[str | None, flag("PATH_OR_URL", f"for an official run: {STORE_HELP}")] = None
    out: Annotated[
        Path | None,
        flag("PATH", "the public folder (default: DIR/results, or for one job, public/ in --work)"),
    ] = None
    work: Annotated[Path | None, NOT_A_FLAG] = None
    quick: Annotated[bool, switch("a short run that is never official")] = False
    shard: Annotated[
        ShardChoice | None, flag("I/N", "time one share of the sessions", parse=_shard_choice)
    ] = None
    against: Annotated[
        str | None, flag("PATH_OR_REF", "another submission, in the baseline's place")
    ] = None
    runner: Annotated[str, flag("LABEL", "this kind of machine's name", parse=_label)] = ""

    @property
    def mode(self) -> "Mode":
        if self.quick:
            return "quick"
        return "preview" if self.private is None else "official"


def semantic_gate_demanded() -> bool:
    value = os.environ.get(SEMANTIC_REQUIRED, "").strip().lower()
    if value in ("1", "true", "yes"):
        return True
    if value in ("", "0", "false", "no"):
        return False
    raise UsageError(f"{SEMANTIC_REQUIRED} must be 1 or 0.")
