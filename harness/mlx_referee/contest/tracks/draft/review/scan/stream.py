"""One pass over a stream. Whatever is packed or encoded in it becomes a stream of its own."""

from dataclasses import dataclass, field
from time import monotonic

from mlx_referee.contest.tracks.draft.review.scan import packing, views
from mlx_referee.contest.tracks.draft.review.scan.held_out import TEXT_WINDOW, TOKEN_WINDOW, Tally
from mlx_referee.contest.tracks.draft.review.scan.views import Sieve, array_of
from mlx_referee.formats.encodings import BASE64, HEX, Decoder, Encoding
from mlx_referee.formats.review import FindingCode

BLOCK = 1 << 19
MAX_LAYERS, MAX_STREAMS, MAX_INFLATERS = 8, 64, 4
"""How deep data may be wrapped, and how much may be open at once. These bound the memory."""
_SLICE = 1 << 14
_PICKLE_BYTES = 1 << 24
_BEYOND_CHANCE = 1 << 17
"""Noise can pass for one stored block of zlib, which is 64 kB at most, but not for more."""


class OverLimitError(Exception):
    pass


@dataclass
class Allowance:
    """What is left for the whole submission."""

    unpacked_bytes: float
    deadline: float


@dataclass
class Search:
    """The state that all the streams of one file share."""

    tally: Tally
    allowance: Allowance
    obstacles: set[FindingCode] = field(default_factory=set)
    unpacked_bytes: int = 0
    streams: int = 0
    inflaters: int = 0


class _Overlap:
    """Puts the end of the last block before the next, so that no window is cut in two."""

    def __init__(self, size: int) -> None:
        self._size, self._tail = size, b""

    def __call__(self, block: bytes) -> bytes:
        joined = self._tail + block
        self._tail = joined[-self._size :]
        return joined


class Stream:
    def __init__(self, search: Search, layer: int = 0) -> None:
        search.streams += 1
        if layer > MAX_LAYERS or search.streams > MAX_STREAMS:
            raise OverLimitError
        self._search = search
        self._pending = bytearray()
        self._overlap = _Overlap(8 * TOKEN_WINDOW)
        self._sieve = Sieve(views.not_text)
        self._text = _Text(search, layer)
        self._unpacker = _Unpacker(search, layer)

    def feed(self, data: bytes) -> None:
        self._pending += data
        if len(self._pending) >= BLOCK:
            block, self._pending = bytes(self._pending), bytearray()
            self._scan(block, last=False)

    def close(self) -> None:
        self._scan(bytes(self._pending), last=True)
        self._search.streams -= 1

    def _scan(self, block: bytes, last: bool) -> None:
        if monotonic() > self._search.allowance.deadline:
            raise OverLimitError
        if self._unpacker.feed(block, last) and not last:
            return
        self._text.feed(self._sieve.feed(block, last), last)
        joined, tally = self._overlap(block), self._search.tally
        if not self._sieve.all_clean or b"\0" in block:
            for tokens in views.packed_tokens(array_of(joined)):
                tally.tokens(tokens)
        if self._unpacker.pickle_bytes > 0:
            self._unpacker.pickle_bytes -= len(block)
            tally.tokens(views.pickled_tokens(joined))


class _Text:
    """The text of a stream: its letters, its numbers, and any base64 or hex in it."""

    def __init__(self, search: Search, layer: int) -> None:
        self._tally = search.tally
        self._letters, self._numbers = _Overlap(TEXT_WINDOW), _Overlap(8 * TOKEN_WINDOW)
        self._digits = _Overlap(8)
        self._digits(b" " * 8)
        self._encoded, self._hex = Sieve(views.not_base64), Sieve(views.not_hex)
        self._from_base64 = _Decoded(BASE64, search, layer)
        self._from_hex = _Decoded(HEX, search, layer)

    def feed(self, text: bytes, last: bool) -> None:
        if not text and not last:
            return
        if b"\0" in text:
            text = text.translate(None, b"\0")
        self._tally.text(array_of(self._letters(views.letters(text).tobytes())))
        written = views.written_tokens(array_of(self._digits(text)))
        for tokens in views.columns(array_of(self._numbers(written.tobytes()))):
            self._tally.tokens(tokens)

        encoded = self._encoded.feed(text.replace(b"\\n", b"\n") if b"\\" in text else text, last)
        if encoded or last:
            self._from_hex.feed(self._hex.feed(encoded, last), last)
            self._from_base64.feed(b"" if self._hex.all_clean else encoded, last)


class _Decoded:
    """Scans what an encoded text holds, with one stream for each alignment."""

    def __init__(self, encoding: Encoding, search: Search, layer: int) -> None:
        self._decoder, self._search, self._layer = Decoder(encoding), search, layer
        self._streams: list[Stream] = []

    def feed(self, text: bytes, last: bool) -> None:
        for shift, data in enumerate(self._decoder.feed(text, last)):
            if shift == len(self._streams):
                self._streams.append(Stream(self._search, self._layer + 1))
            self._streams[shift].feed(data)
            if last:
                self._streams[shift].close()


class _Unpacker:
    """Follows a stream from one piece of compressed data to the next."""

    def __init__(self, search: Search, layer: int) -> None:
        self._search, self._layer = search, layer
        self._held = b""
        self._inflater: _Inflater | None = None
        self.pickle_bytes = 0
        """How much further to look for a pickle's integers."""

    def feed(self, block: bytes, last: bool) -> bool:
        """Unpack a block. Return whether it was all compressed, and needs no other search."""
        data, position, self._held = self._held + block, 0, b""
        if self._inflater is not None:
            before = self._search.unpacked_bytes
            position = self._follow(self._inflater, data, 0, last)
            if self._inflater is not None:  # it may be in a header, which yields nothing
                return self._search.unpacked_bytes - before > len(block) / 2
        end = len(data) - (0 if last else packing.HEADER_BYTES)
        for start, what in packing.signatures(data, end):
            if start < position:
                continue
            if isinstance(what, FindingCode):
                self._search.obstacles.add(what)
                if what is FindingCode.PICKLE:
                    self.pickle_bytes = _PICKLE_BYTES
            else:
                inflater = _Inflater(what, self._search, self._layer)
                position = self._follow(inflater, data, start, last)
        self._held = data[max(position, end, 0) :]
        return False

    def _follow(self, inflater: "_Inflater", data: bytes, start: int, last: bool) -> int:
        """Feed the inflater, and return where the search for signatures goes on."""
        try:
            end = inflater.feed(data, start)
            intact = end is not None
        except packing.ERRORS:
            end, intact = start + 1, False
        self._inflater = inflater if end is None and not last else None
        if self._inflater is None:
            inflater.close(intact)
        return len(data) if end is None else end


class _Inflater:
    def __init__(self, packed: packing.Packed, search: Search, layer: int) -> None:
        search.inflaters += 1
        self._packed, self._search, self._layer = packed, search, layer
        self._decompressor = packed.open()
        self._skip, self._read = packed.skip, 0
        self._stream: Stream | None = None

    def feed(self, data: bytes, start: int) -> int | None:
        """Decompress more, and return where the compressed data ends, if it does."""
        skipped = min(self._skip, len(data) - start)
        self._skip -= skipped
        for position in range(start + skipped, len(data), _SLICE):
            piece = data[position : position + _SLICE]
            self._read += len(piece)
            for output in packing.inflate(self._decompressor, piece, BLOCK):
                self._pass_on(output)
            if self._decompressor.eof:
                return position + len(piece) - len(self._decompressor.unused_data)
        return None

    def close(self, intact: bool) -> None:
        if self._stream is not None:
            self._stream.close()
        self._search.inflaters -= 1
        if not intact and (self._packed.certain or self._read > _BEYOND_CHANCE):
            self._search.obstacles.add(FindingCode.DAMAGED)

    def _pass_on(self, output: bytes) -> None:
        search = self._search
        if not output:
            return
        search.unpacked_bytes += len(output)
        search.allowance.unpacked_bytes -= len(output)
        if search.allowance.unpacked_bytes < 0 or search.inflaters > MAX_INFLATERS:
            raise OverLimitError
        self._stream = self._stream or Stream(search, self._layer + 1)
        self._stream.feed(output)
