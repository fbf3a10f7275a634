"""The [board] table of challenge.toml."""

from typing import Annotated

from msgspec import Meta

from mlx_referee.formats.types import Part


class BoardRules(Part, frozen=True, kw_only=True):
    """`attempts` is how many official runs each author has in a season."""

    attempts: Annotated[int, Meta(ge=1, le=1_000_000)] = 20
