"""The ways in which bytes can spell tokens or text, each as a few passes of NumPy.

A token is known by its low byte alone. Sixteen of those are as telling as sixteen whole ids, and
every integer type, of either byte order and at any alignment, has them at a fixed step.
"""

import re
from collections.abc import Callable, Iterator

import numpy as np

from mlx_referee.contest.tracks.draft.review.scan.needles import Bytes, Mask, whole_items

CELL = 16
"""A Sieve keeps or drops this many bytes at a time."""
NUMBER_DIGITS = 8
"""A decimal number's low byte depends only on this many of its last digits."""

_PICKLED_INTEGERS = re.compile(rb"(?:K.|M..|J...\0){16,}", re.DOTALL)
_PICKLED_INTEGER = re.compile(rb"K.|M..|J....", re.DOTALL)
_HIGH_NIBBLES = np.uint64(0xF0F0F0F0F0F0F0F0)
_WHOLE_EXPONENTS = np.uint64(0x4040404040404040)


def array_of(data: bytes) -> Bytes:
    return np.frombuffer(data, np.uint8)


def packed_tokens(data: Bytes) -> Iterator[Bytes]:
    """Read the data as 16-bit integers, and as wider ones or floats where it could be."""
    lanes = _evens_then_odds(data)
    yield lanes
    for width in (4, 8):
        lanes = _evens_then_odds(lanes)
        words = whole_items(lanes, 8).view(np.uint64)
        # A run of tokens fills the lane of its top bytes: with 0, or as floats with 0x4_.
        if not words.all():
            yield lanes
        if ((words & _HIGH_NIBBLES) == _WHOLE_EXPONENTS).any():
            yield from _whole_floats(data, width)


def columns(numbers: Bytes) -> Iterator[Bytes]:
    """Yield every number, then every second, third and fourth, as records space tokens."""
    yield numbers
    every_second = _evens_then_odds(numbers)
    yield every_second
    yield np.concatenate([numbers[start::3] for start in range(3)])
    yield _evens_then_odds(every_second)


def _evens_then_odds(data: Bytes) -> Bytes:
    """Put the even bytes before the odd. A narrowing cast far outruns a strided copy."""
    pairs = whole_items(data, 2).view("<u2")
    even_count = len(data) - len(pairs)
    reordered = np.empty(len(data), np.uint8)
    reordered[: len(pairs)] = pairs
    reordered[len(pairs) : even_count] = data[2 * len(pairs) :]  # a last byte that has no pair
    reordered[even_count:] = pairs >> 8
    return reordered


def _whole_floats(data: Bytes, width: int) -> Iterator[Bytes]:
    """Read the data as floats of this width at each alignment, and cut them to integers."""
    for offset in range(width):
        floats = whole_items(data[offset:], width).view(f"<f{width}")
        with np.errstate(invalid="ignore"):
            integers = floats.astype(np.int32)
        yield integers.astype(np.uint8)


def pickled_tokens(data: bytes) -> Bytes:
    """Read a pickle's lists of small integers from its opcodes. It is never loaded."""
    low_bytes = bytearray()
    for run in _PICKLED_INTEGERS.findall(data):
        # Each is an opcode, and then a little-endian integer.
        low_bytes.extend(integer[1] for integer in _PICKLED_INTEGER.findall(run))
    return array_of(bytes(low_bytes))


def written_tokens(text: Bytes) -> Bytes:
    """Read each decimal number that ends within the text, after its first NUMBER_DIGITS bytes."""
    digits = text - np.uint8(ord("0"))
    is_digit = digits < 10
    first = NUMBER_DIGITS - 1
    last_digits = np.flatnonzero(is_digit[first:-1] & ~is_digit[first + 1 :]) + first
    if len(last_digits) == 0:
        return np.empty(0, np.uint8)
    # Horner's rule at every position at once, modulo 256. That is 0 from the ninth digit up.
    one_if_digit = is_digit.view(np.uint8)
    digits *= one_if_digit
    ten_if_digit = one_if_digit * np.uint8(10)
    values = digits.copy()
    for _ in range(NUMBER_DIGITS - 1):
        values[1:] = values[:-1] * ten_if_digit[1:] + digits[1:]
    return values.take(last_digits)


def letters(text: bytes) -> Bytes:
    """Drop case, spacing and punctuation, and n, r and t: then `\\n` is the same as a line end."""
    array = array_of(text)
    lower = _lower_case(array)
    kept = _within(lower, "a", "z") | _within(array, "0", "9") | (array >= 0x80)
    for escape in b"nrt":
        kept &= lower != escape
    return lower.take(np.flatnonzero(kept))


def _lower_case(array: Bytes) -> Bytes:
    return array | np.uint8(0x20)


def _within(array: Bytes, first: str, last: str) -> Mask:
    """Mark a range of bytes by arithmetic, which is ten times as fast as a table look-up."""
    return array - np.uint8(ord(first)) <= ord(last) - ord(first)


def not_text(data: bytes) -> Mask:
    """Mark what cannot be UTF-8 text. NUL is allowed, for UTF-16 and NumPy's strings."""
    array = array_of(data)
    wrong = _within(array, "\x01", "\x08")
    if not data.isascii():
        previous = array[:-1]
        continues = (array[1:] & np.uint8(0xC0)) == 0x80
        wrong[1:] |= (previous >= 0xC0) & ~continues  # a character that is cut short
        wrong[1:] |= (previous < 0x80) & continues  # the middle of one that never began
    return wrong


def not_base64(data: bytes) -> Mask:
    """Mark what is in neither base64 alphabet, or is wrapped as closely as a list of words."""
    array = array_of(data)
    breaks = array == ord("\n")
    allowed: Mask = _within(_lower_case(array), "a", "z") | _within(array, "/", "9") | breaks
    for character in b"+-_\r":
        allowed |= array == character
    breaks_by_word = np.bitwise_count(breaks.view(np.uint64))
    breaks_by_cell = breaks_by_word[::2] + breaks_by_word[1::2]
    allowed[::CELL] &= breaks_by_cell < 2
    return ~allowed


def not_hex(data: bytes) -> Mask:
    array = array_of(data)
    digits = _within(_lower_case(array), "a", "f") | _within(array, "0", "9")
    breaks: Mask = (array == ord("\n")) | (array == ord("\r"))
    return ~(digits | breaks)


class Sieve:
    """Passes on only the stretches of a stream that have no wrong byte for two whole cells."""

    def __init__(self, mark_wrong: Callable[[bytes], Mask]) -> None:
        self._mark_wrong = mark_wrong
        self._held = b""
        self._decided_cells = 0
        """How many of the held cells are already passed on or dropped."""
        self.all_clean = False
        """Whether the last block had no wrong byte at all."""

    def feed(self, block: bytes, last: bool) -> bytes:
        data = self._held + block
        if last:
            data += b" " * (CELL - len(data) % CELL)
        cell_count = len(data) // CELL
        wrong_words = self._mark_wrong(data[: cell_count * CELL]).view(np.uint64)
        clean = (wrong_words[::2] | wrong_words[1::2]) == 0
        self.all_clean = bool(clean.all())

        # Whether a cell is kept depends on two neighbours on each side. So the last two cells wait
        # for more, and the two before them are held as their neighbours.
        start = self._decided_cells
        end = cell_count if last else max(cell_count - 2, start)
        first_held = max(end - 2, 0)
        self._held = data[first_held * CELL :]
        self._decided_cells = end - first_held

        if self.all_clean:
            return data[start * CELL : end * CELL]
        kept = _in_or_beside_a_clean_pair(clean)
        cells = np.frombuffer(data, dtype=f"V{CELL}", count=cell_count)
        return cells[start:end][kept[start:end]].tobytes()


def _in_or_beside_a_clean_pair(clean: Mask) -> Mask:
    """Mark each two clean cells in a row, and the cell on either side, where a text may end."""
    pair_starts = np.zeros(len(clean) + 3, np.bool_)  # padded with two cells before, and one after
    pair_starts[2:-2] = clean[:-1] & clean[1:]
    return pair_starts[:-3] | pair_starts[1:-2] | pair_starts[2:-1] | pair_starts[3:]
