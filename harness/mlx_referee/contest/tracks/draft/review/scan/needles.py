"""Finds windows of many byte strings at once, at about the speed of hashing.

Every window of every needle is indexed, so a haystack need be probed only once in each half window:
any window in it holds one whole aligned half. Only around a hit is every position tried.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Flags = NDArray[np.bool_]
Hashes = NDArray[np.uint64]
Positions = NDArray[np.intp]

_WORD = 8
_ODD = np.uint64(0x9E3779B97F4A7C15)
_PUBLIC = -1


@dataclass(frozen=True)
class Needle:
    """A window that two owners share is nobody's. One that repeats in a `group` counts once."""

    content: bytes
    owner: int
    group: int


class _Filter:
    """A Bloom filter with one probe: each slot is the union of its members' 16-bit marks."""

    def __init__(self, hashes: Hashes) -> None:
        bits = max(len(hashes).bit_length() + 2, 16)
        self._shift = np.uint64(64 - bits)
        self._slots = np.zeros(1 << bits, np.uint16)
        np.bitwise_or.at(self._slots, *self._address(hashes))

    def _address(self, hashes: Hashes) -> tuple[Positions, NDArray[np.uint16]]:
        marks = (hashes >> np.uint64(24)).astype(np.uint16) | np.uint16(1)
        return (hashes >> self._shift).view(np.intp), marks

    def candidates(self, hashes: Hashes) -> Positions:
        slots, marks = self._address(hashes)
        return np.flatnonzero(self._slots.take(slots) & marks == marks)


class Needles:
    def __init__(self, needles: Sequence[Needle], public: Sequence[bytes], window: int) -> None:
        """Index every window that no `public` string has. `window` is a multiple of 16."""
        self.window, self._half = window, window // 2
        everything = [*needles, *(Needle(content, _PUBLIC, _PUBLIC) for content in public)]
        self._edges = np.cumsum([0, *(len(needle.content) for needle in needles)])
        data = np.frombuffer(b"".join(n.content for n in everything) + bytes(window), np.uint8)
        self._length = len(data)
        self._hashes, self._starts, shared = _sort_windows(everything, data, window)
        self._telling = self._cover(self._starts) & ~self._cover(shared)
        # A half starts anywhere from its window's start to its middle.
        halves = np.flatnonzero(self._cover(self._starts, self._half + 1))
        self._halves = _Filter(_hashes_at(data, halves, self._half))
        self._windows = _Filter(self._hashes)

    def __len__(self) -> int:
        return len(self._hashes)

    def search(self, data: Bytes) -> Positions:
        """Return the ids of the windows that `data` holds. Each is under len(self)."""
        half, nothing = self._half, np.empty(0, np.intp)
        if len(data) < self.window or not len(self):
            return nothing
        rows = data[: len(data) // half * half].view(np.uint64).reshape(-1, half // _WORD)
        hits = self._halves.candidates(_mix(iter(rows.T))) * half
        if not len(hits):
            return nothing
        starts = (hits[:, None] - np.arange(half)).ravel().clip(0, len(data) - self.window)
        hashes = _hashes_at(data, starts, self.window)
        hashes = hashes[self._windows.candidates(hashes)]
        ids = self._hashes.searchsorted(hashes).clip(max=len(self) - 1)
        found: Positions = ids[self._hashes[ids] == hashes]
        return found

    def coverage(self, found: Flags) -> list[tuple[int, int]]:
        """Count each needle's telling bytes: those in a found window, and all of them."""
        # An id is the first of its hash. Another group of the same owner may have it too.
        ids = np.flatnonzero(_changes(self._hashes))
        everywhere = np.repeat(found[ids], np.diff(ids, append=len(self)))
        covered = self._cover(self._starts[everywhere]) & self._telling
        return [
            (int(covered[start:end].sum()), int(self._telling[start:end].sum()))
            for start, end in zip(self._edges, self._edges[1:], strict=False)
        ]

    def _cover(self, starts: Positions, width: int | None = None) -> Flags:
        depth = np.zeros(self._length + 1, np.int8)
        depth[starts] += 1
        depth[starts + (width or self.window)] -= 1
        return depth.cumsum(dtype=np.int8)[:-1] > 0


def _sort_windows(
    needles: Sequence[Needle], data: Bytes, window: int
) -> tuple[Hashes, Positions, Positions]:
    """Return the sought windows' sorted hashes, where they start, and where shared ones start."""
    lengths = np.array([len(needle.content) for needle in needles], np.intp)
    starts = np.flatnonzero(
        np.repeat(lengths.cumsum(), lengths) - np.arange(lengths.sum()) >= window
    )
    hashes = _hashes_at(data, starts, window)
    starts = starts[hashes.argsort(kind="stable")]
    hashes.sort()
    owners = np.repeat(np.array([needle.owner for needle in needles], np.int32), lengths)[starts]
    groups = np.repeat(np.array([needle.group for needle in needles], np.int32), lengths)[starts]

    new = _changes(hashes)
    ranks, contested = new.cumsum(dtype=np.int32) - 1, np.zeros(len(new), np.bool_)
    contested[ranks[(_changes(owners) & ~new) | (owners == _PUBLIC)]] = True
    shared = contested[ranks]
    sought = ~shared & (new | _changes(groups))
    return hashes[sought], starts[sought], starts[shared]


def _changes(values: NDArray[np.generic]) -> Flags:
    changed = np.ones(len(values), np.bool_)
    changed[1:] = values[1:] != values[:-1]
    return changed


def _hashes_at(data: Bytes, starts: Positions, width: int) -> Hashes:
    words = np.ndarray((len(data) - _WORD + 1,), np.uint64, data, strides=(1,))
    return _mix(words[offset:][starts] for offset in range(0, width, _WORD))


def _mix(columns: Iterator[Hashes]) -> Hashes:
    hashes = next(columns) * _ODD
    for column in columns:
        hashes ^= hashes >> np.uint64(32)  # multiplying alone never carries a high byte downwards
        hashes += column
        hashes *= _ODD
    return hashes
