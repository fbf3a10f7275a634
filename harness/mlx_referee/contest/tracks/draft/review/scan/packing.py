"""Recognises packed data by its signature, wherever in a stream it starts.

So one rule opens a gzip file, a zip's members, a tar of either, and zlib hidden behind a tensor,
with no archive library, no seeking and nothing written to disk.
"""

import bz2
import lzma
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mlx_referee.formats.review import FindingCode

HEADER_BYTES = 32
ERRORS = (zlib.error, lzma.LZMAError, OSError)
_XZ_MEMORY = 70 << 20
_ZIP_STORED, _ZIP_DEFLATED, _ZIP_BZIP2 = 0, 8, 12


class Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


@dataclass(frozen=True)
class Packed:
    """Compressed data starts `skip` bytes on. Unless `certain`, the signature may be chance."""

    open: Callable[[], Decompressor]
    skip: int = 0
    certain: bool = True


def _zip_member(header: bytes) -> Packed | FindingCode | None:
    flags, method, name, extra = struct.unpack_from("<6xHH16xHH", header)
    if flags & 1:
        return FindingCode.ENCRYPTED
    if method == _ZIP_DEFLATED:
        return Packed(lambda: zlib.decompressobj(-zlib.MAX_WBITS), skip=30 + name + extra)
    return None if method in (_ZIP_STORED, _ZIP_BZIP2) else FindingCode.UNKNOWN_PACKING


# Each is long enough to be rare in a gigabyte of noise, apart from zlib's.
_SIGNATURES: list[tuple[bytes, bytes, Packed | FindingCode | None]] = [
    (b"PK", rb"\x03\x04[\x0a-\x3f]\x00..[\x00-\x63]\x00", None),
    (
        b"\x1f\x8b",
        rb"\x08[\x00-\x1f]....[\x00\x02\x04][\x00-\x13\xff]",
        Packed(lambda: zlib.decompressobj(16 + zlib.MAX_WBITS)),
    ),
    (b"BZ", rb"h[1-9]1AY&SY", Packed(bz2.BZ2Decompressor)),
    (b"\xfd7", rb"zXZ\x00", Packed(lambda: lzma.LZMADecompressor(memlimit=_XZ_MEMORY))),
    *(
        (start, b"", Packed(zlib.decompressobj, certain=False))
        for start in (b"x\x01", b"x\x5e", b"x\x9c", b"x\xda")
    ),
    (b"\x80\x02", rb"(?:[\]}]q\x00[(KMJX\]}]|c[a-z_.]{4})", FindingCode.PICKLE),
    (b"\x80\x03", rb"(?:[\]}]q\x00[(KMJX\]}]|c[a-z_.]{4})", FindingCode.PICKLE),
    (b"\x80\x04", rb"\x95...\x00{5}[\]}(\x8c\x8fKM]", FindingCode.PICKLE),
    (b"\x80\x05", rb"\x95...\x00{5}[\]}(\x8c\x8fKM]", FindingCode.PICKLE),
    (
        b"\x28\xb5",  # zstd
        rb"\x2f\xfd(?:[\x20\x24\x60\x64\xa0\xa4]|[\x00\x04\x80\x84][\x48-\x88])",
        FindingCode.UNKNOWN_PACKING,
    ),
    (b"\x04\x22", rb"\x4d\x18[\x40-\x7f][\x40\x50\x60\x70]", FindingCode.UNKNOWN_PACKING),  # LZ4
    (b"7z", rb"\xbc\xaf\x27\x1c", FindingCode.UNKNOWN_PACKING),
    (b"Ra", rb"r!\x1a\x07", FindingCode.UNKNOWN_PACKING),
    (b"PA", rb"R1\x15[\x00\x04\x06]\x15", FindingCode.UNKNOWN_PACKING),  # Parquet
    (b"\x89P", rb"NG\r\n\x1a\n", FindingCode.UNKNOWN_PACKING),
]
_BY_START = {start: (re.compile(rest, re.DOTALL), what) for start, rest, what in _SIGNATURES}
_IS_START = np.zeros(1 << 16, np.bool_)
_IS_START[np.frombuffer(b"".join(_BY_START), np.uint16)] = True


def signatures(data: bytes, end: int) -> Iterator[tuple[int, Packed | FindingCode]]:
    """Yield packed data that starts before `end`. A FindingCode says why it cannot be opened."""
    if data.isascii() and b"\0" not in data:
        return
    pairs = np.ndarray((len(data) - 1,), np.uint16, data, strides=(1,))
    for position in np.flatnonzero(_IS_START.take(pairs)).tolist():
        rest, what = _BY_START[data[position : position + 2]]
        if position < end and rest.match(data, position + 2):
            header = data[position : position + HEADER_BYTES].ljust(HEADER_BYTES, b"\0")
            if what := what or _zip_member(header):
                yield position, what


def inflate(decompressor: Decompressor, data: bytes, size: int) -> Iterator[bytes]:
    """Decompress in pieces of at most `size`, however well the data is compressed."""
    while True:
        yield (piece := decompressor.decompress(data, size))
        data = getattr(decompressor, "unconsumed_tail", b"")  # only zlib hands input back
        if decompressor.eof or (not data and len(piece) < size):
            return
