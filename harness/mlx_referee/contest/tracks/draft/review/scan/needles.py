"""Finds windows of many byte strings at once, at about the speed of hashing.

Every window of every needle is indexed, so a haystack need be probed only once in each half window:
any window in it holds one whole aligned half. Only around a hit is every position tried.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Mask = NDArray[np.bool_]
Hashes = NDArray[np.uint64]
Positions = NDArray[np.intp]

_WORD_BYTES = 8
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_PUBLIC = -1
"""The owner and the group of the public strings."""


@dataclass(frozen=True)
class Needle:
    """A window that two owners share is nobody's. One that repeats in a `group` counts once."""

    content: bytes
    owner: int
    group: int


class NeedleCoverage(NamedTuple):
    """A needle's distinctive bytes are in a sought window, and in none that is shared."""

    found_bytes: int
    distinctive_bytes: int


@dataclass(frozen=True)
class _SortedWindows:
    """The sought windows' sorted hashes, where each one starts, and where the shared ones start."""

    hashes: Hashes
    starts: Positions
    shared_starts: Positions


class _BloomFilter:
    """A Bloom filter with one probe: each slot is the union of its members' 16-bit marks."""

    def __init__(self, hashes: Hashes) -> None:
        bits = max(len(hashes).bit_length() + 2, 16)
        self._shift = np.uint64(64 - bits)
        self._slots = np.zeros(1 << bits, np.uint16)
        marks = self._marks_of(hashes)
        np.bitwise_or.at(self._slots, self._slots_of(hashes), marks)

    def possible_members(self, hashes: Hashes) -> Positions:
        """Return the positions of the hashes that may be members."""
        marks = self._marks_of(hashes)
        unions = self._slots.take(self._slots_of(hashes))
        return np.flatnonzero((unions & marks) == marks)

    def _slots_of(self, hashes: Hashes) -> Positions:
        return (hashes >> self._shift).view(np.intp)

    @staticmethod
    def _marks_of(hashes: Hashes) -> NDArray[np.uint16]:
        return (hashes >> np.uint64(24)).astype(np.uint16) | np.uint16(1)


class NeedleIndex:
    def __init__(self, needles: Sequence[Needle], public: Sequence[bytes], window: int) -> None:
        """Index every window that no `public` string has. `window` is a multiple of 16."""
        self._window = window
        self._half = window // 2
        public_needles = [Needle(content, owner=_PUBLIC, group=_PUBLIC) for content in public]
        everything = [*needles, *public_needles]
        # Every position below is in this one array of all the strings.
        data = np.frombuffer(b"".join(n.content for n in everything) + bytes(window), np.uint8)
        self._length = len(data)
        lengths = [len(needle.content) for needle in needles]
        self._edges = np.cumsum([0, *lengths])

        windows = _sort_windows(everything, data, window)
        self._hashes = windows.hashes
        self._starts = windows.starts
        self._distinctive = self._covered(windows.starts, window)
        self._distinctive &= ~self._covered(windows.shared_starts, window)
        # A half starts anywhere from its window's start to its middle.
        half_starts = np.flatnonzero(self._covered(windows.starts, self._half + 1))
        self._half_filter = _BloomFilter(_hashes_at(data, half_starts, self._half))
        self._window_filter = _BloomFilter(self._hashes)

    def __len__(self) -> int:
        return len(self._hashes)

    def search(self, data: Bytes) -> Positions:
        """Return the ids of the windows that `data` holds. Each is under len(self)."""
        if len(data) < self._window or len(self) == 0:
            return np.empty(0, np.intp)
        hits = self._possible_halves(data)
        if len(hits) == 0:
            return np.empty(0, np.intp)
        # Try each window that holds one of those halves.
        last_start = len(data) - self._window
        starts = (hits[:, None] - np.arange(self._half)).ravel().clip(0, last_start)
        hashes = _hashes_at(data, starts, self._window)
        hashes = hashes[self._window_filter.possible_members(hashes)]
        ids = self._hashes.searchsorted(hashes).clip(max=len(self) - 1)
        found: Positions = ids[self._hashes[ids] == hashes]
        return found

    def coverage(self, found: Mask) -> list[NeedleCoverage]:
        """Measure how much of each needle is in the windows whose ids are marked in `found`."""
        # An id is the first of its hash. Another group of the same owner may have it too.
        ids = np.flatnonzero(_starts_of_runs(self._hashes))
        run_lengths = np.diff(ids, append=len(self))
        found_in_any_group = np.repeat(found[ids], run_lengths)
        covered = self._covered(self._starts[found_in_any_group], self._window)
        covered &= self._distinctive
        return [
            NeedleCoverage(
                found_bytes=int(covered[start:end].sum()),
                distinctive_bytes=int(self._distinctive[start:end].sum()),
            )
            for start, end in pairwise(self._edges)
        ]

    def _possible_halves(self, data: Bytes) -> Positions:
        """Return where the aligned half windows start that may be part of a sought window."""
        words = whole_items(data, self._half).view(np.uint64)
        halves = words.reshape(-1, self._half // _WORD_BYTES)
        hashes = _hash_columns(iter(halves.T))
        return self._half_filter.possible_members(hashes) * self._half

    def _covered(self, starts: Positions, width: int) -> Mask:
        """Mark every byte in the stretches of this width that begin at `starts`."""
        depth_changes = np.zeros(self._length + 1, np.int8)
        depth_changes[starts] += 1
        depth_changes[starts + width] -= 1
        return depth_changes.cumsum(dtype=np.int8)[:-1] > 0


def whole_items(data: Bytes, width: int) -> Bytes:
    """Drop the last bytes, if they are too few for another item of this width."""
    return data[: len(data) // width * width]


def _sort_windows(needles: Sequence[Needle], data: Bytes, window: int) -> _SortedWindows:
    lengths = np.array([len(needle.content) for needle in needles], np.intp)
    starts = _window_starts(lengths, window)
    hashes = _hashes_at(data, starts, window)
    # The sort is stable, so equal windows stay in their needles' order.
    starts = starts[hashes.argsort(kind="stable")]
    hashes.sort()
    owners = np.array([needle.owner for needle in needles], np.int32)
    groups = np.array([needle.group for needle in needles], np.int32)

    is_new_hash = _starts_of_runs(hashes)
    is_shared = _shared_windows(is_new_hash, owners=np.repeat(owners, lengths)[starts])
    is_first_in_group = is_new_hash | _starts_of_runs(np.repeat(groups, lengths)[starts])
    is_sought = is_first_in_group & ~is_shared
    return _SortedWindows(
        hashes=hashes[is_sought], starts=starts[is_sought], shared_starts=starts[is_shared]
    )


def _shared_windows(is_new_hash: Mask, owners: NDArray[np.int32]) -> Mask:
    """Mark each sorted window whose hash has two owners, or is in a public string."""
    has_second_owner = _starts_of_runs(owners) & ~is_new_hash
    hash_numbers = is_new_hash.cumsum(dtype=np.int32) - 1
    hash_is_shared = np.zeros(len(owners), np.bool_)
    hash_is_shared[hash_numbers[has_second_owner | (owners == _PUBLIC)]] = True
    is_shared: Mask = hash_is_shared[hash_numbers]
    return is_shared


def _window_starts(lengths: Positions, window: int) -> Positions:
    """List where a window fits within one string, when strings of these lengths are joined."""
    bytes_to_end = np.repeat(lengths.cumsum(), lengths)
    bytes_to_end -= np.arange(lengths.sum())
    return np.flatnonzero(bytes_to_end >= window)


def _starts_of_runs(values: NDArray[np.generic]) -> Mask:
    """Mark each value that differs from the one before it, and the first."""
    differs = np.ones(len(values), np.bool_)
    differs[1:] = values[1:] != values[:-1]
    return differs


def _hashes_at(data: Bytes, starts: Positions, width: int) -> Hashes:
    word_at_each_byte = np.ndarray(
        shape=(len(data) - _WORD_BYTES + 1,), dtype=np.uint64, buffer=data, strides=(1,)
    )
    offsets = range(0, width, _WORD_BYTES)
    return _hash_columns(word_at_each_byte[offset:][starts] for offset in offsets)


def _hash_columns(columns: Iterator[Hashes]) -> Hashes:
    """Hash many strings at once. Each column holds the next word of every string."""
    hashes = next(columns) * _ODD_MULTIPLIER
    for column in columns:
        hashes ^= hashes >> np.uint64(32)  # multiplying alone never carries a high byte downwards
        hashes += column
        hashes *= _ODD_MULTIPLIER
    return hashes
