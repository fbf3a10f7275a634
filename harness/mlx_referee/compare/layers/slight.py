"""Tells a slight difference, such as another approximation of GELU, from one that matters. Pure."""

from collections.abc import Sequence

from mlx_referee.formats.divergence import AddedError

_SLIGHT_ERROR = 1e-3
_SHARE_OF_THE_LARGEST = 0.05


def those_that_matter(places: Sequence[AddedError]) -> list[AddedError]:
    """A slight one would hide the fault behind it. It counts only if nothing is much larger."""
    differing = [each for each in places if each.differs]
    largest = max((each.error for each in differing), default=0)
    least = min(_SLIGHT_ERROR, _SHARE_OF_THE_LARGEST * largest)
    return [each for each in differing if each.error >= least]
