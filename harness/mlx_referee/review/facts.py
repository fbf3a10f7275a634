"""What the referee found out. It stays in the run folder's private half."""

from dataclasses import dataclass

from mlx_referee.formats.signs import Sign
from mlx_referee.formats.submission import Submission
from mlx_referee.formats.types import Part
from mlx_referee.review.behaviour import Behaviour
from mlx_referee.review.hints import Hint
from mlx_referee.review.inventory import Inventory
from mlx_referee.review.lineage import Lineage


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

    sign: Sign
    file: str | None = None
    line: int | None = None
    value: float | None = None
