"""One pass over a stream. Whatever is packed or encoded in it becomes a stream of its own."""

from dataclasses import dataclass, field
from time import monotonic

from mlx_referee.contest.tracks.draft.review.scan import packing, views
from mlx_referee.contest.tracks.draft.review.scan.held_out import TEXT_WINDOW, TOKEN_WINDOW, Tally
from mlx_referee.contest.tracks.draft.review.scan.views import Sieve, array_of
from mlx_referee.formats.encodings import BASE64, HEX, Decoder, Encoding
from mlx_referee.formats.review import FindingCode

BLOCK = 1 << 19
# How deep data may be wrapped, and how much may be open at once. These bound the memory.
MAX_LAYERS = 8
MAX_STREAMS = 64
MAX_INFLATERS = 4

_WIDEST_TOKEN_WINDOW = 8 * TOKEN_WINDOW
"""The bytes that a window of tokens takes at the widest step that is searched."""
_INFLATE_BYTES = 1 << 14
_PICKLE_BYTES = 1 << 24
_BEYOND_CHANCE_BYTES = 1 << 17
"""Noise can pass for one stored block of zlib, which is 64 kB at most, but not for more."""


class OverLimitError(Exception):
    pass


@dataclass
class ScanBudget:
    """What is left for the whole submission."""

    unpacked_bytes: float
    deadline: float


@dataclass
class FileScan:
    """The state that all the streams of one file share."""

    tally: Tally
    budget: ScanBudget
    obstacles: set[FindingCode] = field(default_factory=set)
    unpacked_bytes: int = 0
    open_streams: int = 0
    open_inflaters: int = 0


class _CarryOver:
    """Puts the end of the last block before the next, so that no window is cut in two."""

    def __init__(self, size: int, initial: bytes = b"") -> None:
        self._size = size
        self._tail = initial

    def join(self, block: bytes) -> bytes:
        joined = self._tail + block
        self._tail = joined[-self._size :]
        return joined


class Stream:
    """Scans a file's bytes, or those that are `layer` packings or encodings deep in it."""

    def __init__(self, scan: FileScan, layer: int = 0) -> None:
        scan.open_streams += 1
        if layer > MAX_LAYERS or scan.open_streams > MAX_STREAMS:
            raise OverLimitError
        self._scan = scan
        self._pending = bytearray()
        self._carry_over = _CarryOver(_WIDEST_TOKEN_WINDOW)
        self._text_sieve = Sieve(views.not_text)
        self._text_scanner = _TextScanner(scan, layer)
        self._unpacker = _Unpacker(scan, layer)

    def feed(self, data: bytes) -> None:
        self._pending += data
        if len(self._pending) >= BLOCK:
            self._scan_pending(last=False)

    def close(self) -> None:
        self._scan_pending(last=True)
        self._scan.open_streams -= 1

    def _scan_pending(self, last: bool) -> None:
        if monotonic() > self._scan.budget.deadline:
            raise OverLimitError
        block = bytes(self._pending)
        self._pending = bytearray()
        was_all_compressed = self._unpacker.feed(block, last)
        if was_all_compressed and not last:
            return

        text = self._text_sieve.feed(block, last)
        self._text_scanner.feed(text, last)

        joined = self._carry_over.join(block)
        is_plain_text = self._text_sieve.all_clean and b"\0" not in block
        if not is_plain_text:
            for tokens in views.packed_tokens(array_of(joined)):
                self._scan.tally.search_tokens(tokens)
        if self._unpacker.pickle_bytes_left > 0:
            self._unpacker.pickle_bytes_left -= len(block)
            self._scan.tally.search_tokens(views.pickled_tokens(joined))


class _TextScanner:
    """Scans the text of a stream: its letters, its numbers, and any base64 or hex in it."""

    def __init__(self, scan: FileScan, layer: int) -> None:
        self._tally = scan.tally
        self._letters = _CarryOver(TEXT_WINDOW)
        self._digits = _CarryOver(views.NUMBER_DIGITS, initial=b" " * views.NUMBER_DIGITS)
        self._numbers = _CarryOver(_WIDEST_TOKEN_WINDOW)
        self._base64_sieve = Sieve(views.not_base64)
        self._hex_sieve = Sieve(views.not_hex)
        self._base64_scanner = _EncodedScanner(BASE64, scan, layer)
        self._hex_scanner = _EncodedScanner(HEX, scan, layer)

    def feed(self, text: bytes, last: bool) -> None:
        if not text and not last:
            return
        if b"\0" in text:  # as in UTF-16 and NumPy's strings
            text = text.translate(None, delete=b"\0")
        self._scan_letters(text)
        self._scan_numbers(text)
        self._scan_encoded(text, last)

    def _scan_letters(self, text: bytes) -> None:
        letters = self._letters.join(views.letters(text).tobytes())
        self._tally.search_text(array_of(letters))

    def _scan_numbers(self, text: bytes) -> None:
        written = views.written_tokens(array_of(self._digits.join(text)))
        numbers = self._numbers.join(written.tobytes())
        for tokens in views.columns(array_of(numbers)):
            self._tally.search_tokens(tokens)

    def _scan_encoded(self, text: bytes, last: bool) -> None:
        if b"\\" in text:  # wrapped base64 in a JSON string has its line ends escaped
            text = text.replace(b"\\n", b"\n")
        base64_text = self._base64_sieve.feed(text, last)
        if not base64_text and not last:
            return
        hex_text = self._hex_sieve.feed(base64_text, last)  # hex is within base64's alphabet
        self._hex_scanner.feed(hex_text, last)
        if self._hex_sieve.all_clean:  # it was all hex, so it is not base64
            base64_text = b""
        self._base64_scanner.feed(base64_text, last)


class _EncodedScanner:
    """Scans what an encoded text holds, with one stream for each alignment."""

    def __init__(self, encoding: Encoding, scan: FileScan, layer: int) -> None:
        self._decoder = Decoder(encoding)
        self._scan = scan
        self._layer = layer
        self._streams: list[Stream] = []

    def feed(self, text: bytes, last: bool) -> None:
        for alignment, data in enumerate(self._decoder.feed(text, last)):
            if alignment == len(self._streams):
                self._streams.append(Stream(self._scan, self._layer + 1))
            stream = self._streams[alignment]
            stream.feed(data)
            if last:
                stream.close()


class _Unpacker:
    """Follows a stream from one piece of compressed data to the next."""

    def __init__(self, scan: FileScan, layer: int) -> None:
        self._scan = scan
        self._layer = layer
        self._held = b""
        """The end of the last block, where a header may have been cut in two."""
        self._unfinished: _Inflater | None = None
        self.pickle_bytes_left = 0
        """How much further to look for a pickle's integers."""

    def feed(self, block: bytes, last: bool) -> bool:
        """Unpack a block. Return whether it was all compressed, and needs no other search."""
        data = self._held + block
        self._held = b""
        position = 0
        if self._unfinished is not None:
            unpacked_before = self._scan.unpacked_bytes
            position = self._follow(self._unfinished, data, start=0, last=last)
            if self._unfinished is not None:  # it may be in a header, which yields nothing
                return self._scan.unpacked_bytes - unpacked_before > len(block) / 2

        end = len(data) if last else len(data) - packing.HEADER_BYTES
        for match in packing.find_signatures(data, end):
            if match.position < position:  # within data that was just unpacked
                continue
            if isinstance(match.packing, FindingCode):
                self._scan.obstacles.add(match.packing)
                if match.packing is FindingCode.PICKLE:
                    self.pickle_bytes_left = _PICKLE_BYTES
            else:
                inflater = _Inflater(match.packing, self._scan, self._layer)
                position = self._follow(inflater, data, start=match.position, last=last)
        self._held = data[max(position, end) :]
        return False

    def _follow(self, inflater: "_Inflater", data: bytes, *, start: int, last: bool) -> int:
        """Feed the inflater, and return where the search for signatures goes on."""
        self._unfinished = None
        try:
            end = inflater.feed(data, start)
        except packing.ERRORS:
            inflater.close(intact=False)
            return start + 1
        if end is not None:
            inflater.close(intact=True)
            return end
        if last:
            inflater.close(intact=False)
        else:
            self._unfinished = inflater
        return len(data)


class _Inflater:
    """Decompresses one piece of data into a stream of its own."""

    def __init__(self, compression: packing.Compression, scan: FileScan, layer: int) -> None:
        scan.open_inflaters += 1
        self._scan = scan
        self._layer = layer
        self._signature_is_certain = compression.certain
        self._decompressor = compression.new_decompressor()
        self._bytes_to_skip = compression.skip
        self._bytes_read = 0
        self._stream: Stream | None = None

    def feed(self, data: bytes, start: int) -> int | None:
        """Decompress more, and return where the compressed data ends, if it does."""
        skipped = min(self._bytes_to_skip, len(data) - start)
        self._bytes_to_skip -= skipped
        for position in range(start + skipped, len(data), _INFLATE_BYTES):
            piece = data[position : position + _INFLATE_BYTES]
            self._bytes_read += len(piece)
            for output in packing.inflate(self._decompressor, piece, BLOCK):
                self._pass_on(output)
            if self._decompressor.eof:
                return position + len(piece) - len(self._decompressor.unused_data)
        return None

    def close(self, intact: bool) -> None:
        if self._stream is not None:
            self._stream.close()
        self._scan.open_inflaters -= 1
        was_compressed = self._signature_is_certain or self._bytes_read > _BEYOND_CHANCE_BYTES
        if was_compressed and not intact:
            self._scan.obstacles.add(FindingCode.DAMAGED)

    def _pass_on(self, output: bytes) -> None:
        if not output:
            return
        scan = self._scan
        scan.unpacked_bytes += len(output)
        scan.budget.unpacked_bytes -= len(output)
        if scan.budget.unpacked_bytes < 0 or scan.open_inflaters > MAX_INFLATERS:
            raise OverLimitError
        if self._stream is None:
            self._stream = Stream(scan, self._layer + 1)
        self._stream.feed(output)
