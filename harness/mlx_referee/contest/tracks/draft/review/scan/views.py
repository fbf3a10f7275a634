"""The ways in which bytes can spell tokens or text, each as a few passes of NumPy.

A token is known by its low byte alone. Sixteen of those are as telling as sixteen whole ids, and
every integer type, of either byte order and at any alignment, has them at a fixed step.
"""

import re
from collections.abc import Callable, Iterator

import numpy as np

from mlx_referee.contest.tracks.draft.review.scan.needles import Bytes, Flags

CELL = 16
_PICKLED_INTEGERS = re.compile(rb"(?:K.|M..|J...\0){16,}", re.DOTALL)
_PICKLED_INTEGER = re.compile(rb"K.|M..|J....", re.DOTALL)
_HIGH_NIBBLES, _WHOLE_EXPONENTS = np.uint64(0xF0F0F0F0F0F0F0F0), np.uint64(0x4040404040404040)


def array_of(data: bytes) -> Bytes:
    return np.frombuffer(data, np.uint8)


def packed_tokens(data: Bytes) -> Iterator[Bytes]:
    """Read the data as 16-bit integers, and as wider ones or floats where it could be."""
    lanes = _deal(data)
    yield lanes
    for width in (4, 8):
        lanes = _deal(lanes)
        words = lanes[: len(lanes) // 8 * 8].view(np.uint64)
        # A run of tokens fills the lane of its top bytes: with 0, or as floats with 0x4_.
        if not words.all():
            yield lanes
        if (words & _HIGH_NIBBLES == _WHOLE_EXPONENTS).any():
            yield from _whole_floats(data, width)


def columns(numbers: Bytes) -> Iterator[Bytes]:
    """Yield every number, then every second, third and fourth, as records space tokens."""
    yield numbers
    yield (halves := _deal(numbers))
    yield np.concatenate([numbers[start::3] for start in range(3)])
    yield _deal(halves)


def _deal(data: Bytes) -> Bytes:
    """Put the even bytes before the odd. A narrowing cast far outruns a strided copy."""
    pairs = data[: len(data) // 2 * 2].view("<u2")
    dealt = np.empty(len(data), np.uint8)
    evens = len(data) - len(pairs)
    dealt[: len(pairs)] = pairs
    dealt[len(pairs) : evens] = data[2 * len(pairs) :]
    dealt[evens:] = pairs >> 8
    return dealt


def _whole_floats(data: Bytes, width: int) -> Iterator[Bytes]:
    for offset in range(width):
        floats = data[offset : offset + (len(data) - offset) // width * width].view(f"<f{width}")
        with np.errstate(invalid="ignore"):
            whole = floats.astype(np.int32)
        yield whole.astype(np.uint8)


def pickled_tokens(data: bytes) -> Bytes:
    """Read a pickle's lists of small integers from its opcodes. It is never loaded."""
    runs = _PICKLED_INTEGERS.findall(data)
    return array_of(bytes(item[1] for run in runs for item in _PICKLED_INTEGER.findall(run)))


def written_tokens(text: Bytes) -> Bytes:
    """Read each decimal number that ends within the text, after its first eight bytes."""
    digits = text - np.uint8(ord("0"))
    is_digit = digits < 10
    ends = np.flatnonzero(is_digit[7:-1] & ~is_digit[8:]) + 7
    if not len(ends):
        return np.empty(0, np.uint8)
    # Horner's rule at every position at once, modulo 256. That is 0 from the ninth digit up.
    keep = is_digit.view(np.uint8)
    digits *= keep
    tens, values = keep * np.uint8(10), digits.copy()
    for _ in range(7):
        values[1:] = values[:-1] * tens[1:] + digits[1:]
    return values.take(ends)


def letters(text: bytes) -> Bytes:
    """Drop case, spacing and punctuation, and n, r and t: then `\\n` is the same as a line end."""
    array = array_of(text)
    lower = array | np.uint8(0x20)
    kept = _within(lower, "az") | _within(array, "09") | (array >= 0x80)
    for escape in b"nrt":
        kept &= lower != escape
    return lower.take(np.flatnonzero(kept))


def _within(array: Bytes, ends: str) -> Flags:
    """Flag a range of bytes by arithmetic, which is ten times as fast as a table look-up."""
    first, last = ends.encode()
    return array - np.uint8(first) <= last - first


def not_text(data: bytes) -> Flags:
    """Flag what cannot be UTF-8 text. NUL is allowed, for UTF-16 and NumPy's strings."""
    array = array_of(data)
    wrong = _within(array, "\x01\x08")
    if not data.isascii():
        continues = array & np.uint8(0xC0) == 0x80
        wrong[1:] |= ((array[:-1] >= 0xC0) & ~continues[1:]) | ((array[:-1] < 0x80) & continues[1:])
    return wrong


def not_base64(data: bytes) -> Flags:
    """Flag what is in neither base64 alphabet, or is wrapped as closely as a list of words."""
    array = array_of(data)
    breaks = array == ord("\n")
    right: Flags = _within(array | np.uint8(0x20), "az") | _within(array, "/9") | breaks
    for sign in b"+-_\r":
        right |= array == sign
    counts = np.bitwise_count(breaks.view(np.uint64))
    right[::CELL] &= counts[::2] + counts[1::2] < 2
    return ~right


def not_hex(data: bytes) -> Flags:
    array = array_of(data)
    digits = _within(array | np.uint8(0x20), "af") | _within(array, "09")
    breaks: Flags = (array == ord("\n")) | (array == ord("\r"))
    return ~(digits | breaks)


class Sieve:
    """Passes on only the stretches of a stream that have no wrong byte for two whole cells."""

    def __init__(self, wrong: Callable[[bytes], Flags]) -> None:
        self._wrong = wrong
        self._held = b""
        self._passed = 0
        self.all_clean = False
        """Whether the last block had no wrong byte at all."""

    def feed(self, block: bytes, last: bool) -> bytes:
        data = self._held + block
        if last:
            data += b" " * (CELL - len(data) % CELL)
        cells = len(data) // CELL
        words = self._wrong(data[: cells * CELL]).view(np.uint64)
        clean = (words[::2] | words[1::2]) == 0
        self.all_clean = bool(clean.all())
        # A cell's fate hangs on two neighbours on each side, so the last two wait for more.
        start, end = self._passed, cells if last else max(cells - 2, self._passed)
        held_from = max(end - 2, 0)
        self._held, self._passed = data[held_from * CELL :], end - held_from
        if self.all_clean:
            return data[start * CELL : end * CELL]
        pairs = np.zeros(cells + 3, np.bool_)
        pairs[2:-2] = clean[:-1] & clean[1:]
        keep = pairs[:-3] | pairs[1:-2] | pairs[2:-1] | pairs[3:]
        rows = np.frombuffer(data, f"V{CELL}", cells)
        return rows[start:end][keep[start:end]].tobytes()
