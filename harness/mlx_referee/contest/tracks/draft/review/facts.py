"""What the referee found out. It stays in the run folder's private half."""

from dataclasses import dataclass

from mlx_referee.contest.tracks.draft.review.behaviour import Behaviour
from mlx_referee.contest.tracks.draft.review.hints import Hint
from mlx_referee.contest.tracks.draft.review.inventory import Inventory
from mlx_referee.contest.tracks.draft.review.lineage import Lineage
from mlx_referee.formats.finding_codes import FindingCode
from mlx_referee.formats.submission import Submission
from mlx_referee.formats.types import Part


class Facts(Part, frozen=True, kw_only=True):
    """`held_out_missing` is true if the challenge pins a held-out set that was not given."""

    declared: Submission
    inventory: Inventory
    hints: tuple[Hint, ...]
    lineage: Lineage
    behaviour: Behaviour
    held_out_missing: bool


@dataclass(frozen=True)
class Observation:
    """A piece of evidence, before the name of its file is made fit for the public."""

    sign: FindingCode
    file: str | None = None
    line: int | None = None
    value: float | None = None
