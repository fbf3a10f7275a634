"""A set of windows cut from long sequences, kept as one eight-byte hash each."""

import os
from array import array
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Items = NDArray[np.uint64]


class Windows:
    """Add everything first, then search. Each window is `width` items long."""

    def __init__(self, width: int) -> None:
        self.width = width
        # Fresh weights for each set, so that nobody can prepare a collision.
        self._weights = np.frombuffer(os.urandom(8 * width), np.uint64) | np.uint64(1)
        self._added = array("Q")

    def add(self, items: Items, stride: int = 1) -> None:
        """Add the window at every `stride`-th position, and the last one."""
        if len(items) < self.width:
            return
        hashes = self._hashes(items)
        self._added.frombytes(hashes[:-1:stride].tobytes())
        self._added.frombytes(hashes[-1:].tobytes())

    def found_in(self, items: Items) -> Iterator[slice]:
        """Yield where each known window first occurs in `items`."""
        if len(items) < self.width or not self._added:
            return
        hashes = self._hashes(items)
        places = self._sorted.searchsorted(hashes)
        nearest_known = self._sorted.take(places, mode="clip")
        starts = np.flatnonzero(nearest_known == hashes)
        _, first_occurrences = np.unique(hashes[starts], return_index=True)
        for start in starts[first_occurrences]:
            yield slice(start, start + self.width)

    def _hashes(self, items: Items) -> Items:
        """Hash the window at every position: a weighted sum of its items, modulo 2**64."""
        return np.correlate(items, self._weights, "valid")

    @cached_property
    def _sorted(self) -> Items:
        hashes = np.frombuffer(self._added, np.uint64)
        hashes.sort()  # in place, since a copy would double the memory
        return hashes
