"""The [board] table of challenge.toml."""

from typing import Annotated

from msgspec import Meta

from mlx_referee.formats.types import Part

Attempts = Annotated[int, Meta(ge=1, le=1_000_000)]
SeasonName = Annotated[str, Meta(max_length=60)]


class BoardRules(Part, frozen=True, kw_only=True):
    """`attempts` is how many official runs each author has in a season.

    `season` names the next season to begin. Without it, seasons are numbered.
    """

    attempts: Attempts = 20
    season: SeasonName = ""
