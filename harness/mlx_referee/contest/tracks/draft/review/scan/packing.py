"""Recognises packed data by its signature, wherever in a stream it starts.

So one rule opens a gzip file, a zip's members, a tar of either, and zlib hidden behind a tensor,
with no archive library, no seeking and nothing written to disk.
"""

import bz2
import lzma
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from mlx_referee.formats.review import FindingCode

HEADER_BYTES = 32
ERRORS = (zlib.error, lzma.LZMAError, OSError)
_XZ_MEMORY_BYTES = 70 << 20
_ZIP_HEADER = struct.Struct("<6xHH16xHH")
_ZIP_ENCRYPTED_FLAG = 1


class Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


@dataclass(frozen=True)
class Compression:
    """Compressed data starts `skip` bytes on. Unless `certain`, the signature may be chance."""

    new_decompressor: Callable[[], Decompressor]
    skip: int = 0
    certain: bool = True


class SignatureMatch(NamedTuple):
    position: int
    packing: Compression | FindingCode
    """How to open the data, or why it cannot be opened."""


@dataclass(frozen=True)
class _Signature:
    """Two bytes that are found quickly, and a pattern for the bytes after them."""

    start: bytes
    rest: bytes
    packing: Compression | FindingCode | None
    """None is for a zip's member, whose header says how it is packed."""


_GZIP = Compression(partial(zlib.decompressobj, wbits=16 + zlib.MAX_WBITS))
_BZIP2 = Compression(bz2.BZ2Decompressor)
_XZ = Compression(partial(lzma.LZMADecompressor, memlimit=_XZ_MEMORY_BYTES))
_ZLIB = Compression(zlib.decompressobj, certain=False)
_UNFRAMED_PICKLE = rb"(?:[\]}]q\x00[(KMJX\]}]|c[a-z_.]{4})"
_FRAMED_PICKLE = rb"\x95...\x00{5}[\]}(\x8c\x8fKM]"
_ZSTD_FRAME = rb"\x2f\xfd(?:[\x20\x24\x60\x64\xa0\xa4]|[\x00\x04\x80\x84][\x48-\x88])"
_LZ4_FRAME = rb"\x4d\x18[\x40-\x7f][\x40\x50\x60\x70]"

# Each is long enough to be rare in a gigabyte of noise, apart from zlib's.
_SIGNATURES = (
    _Signature(b"PK", rb"\x03\x04[\x0a-\x3f]\x00..[\x00-\x63]\x00", packing=None),
    _Signature(b"\x1f\x8b", rb"\x08[\x00-\x1f]....[\x00\x02\x04][\x00-\x13\xff]", _GZIP),
    _Signature(b"BZ", rb"h[1-9]1AY&SY", _BZIP2),
    _Signature(b"\xfd7", rb"zXZ\x00", _XZ),
    _Signature(b"x\x01", b"", _ZLIB),
    _Signature(b"x\x5e", b"", _ZLIB),
    _Signature(b"x\x9c", b"", _ZLIB),
    _Signature(b"x\xda", b"", _ZLIB),
    _Signature(b"\x80\x02", _UNFRAMED_PICKLE, FindingCode.PICKLE),
    _Signature(b"\x80\x03", _UNFRAMED_PICKLE, FindingCode.PICKLE),
    _Signature(b"\x80\x04", _FRAMED_PICKLE, FindingCode.PICKLE),
    _Signature(b"\x80\x05", _FRAMED_PICKLE, FindingCode.PICKLE),
    _Signature(b"\x28\xb5", _ZSTD_FRAME, FindingCode.UNKNOWN_PACKING),
    _Signature(b"\x04\x22", _LZ4_FRAME, FindingCode.UNKNOWN_PACKING),
    _Signature(b"7z", rb"\xbc\xaf\x27\x1c", FindingCode.UNKNOWN_PACKING),
    _Signature(b"Ra", rb"r!\x1a\x07", FindingCode.UNKNOWN_PACKING),  # RAR
    _Signature(b"PA", rb"R1\x15[\x00\x04\x06]\x15", FindingCode.UNKNOWN_PACKING),  # Parquet
    _Signature(b"\x89P", rb"NG\r\n\x1a\n", FindingCode.UNKNOWN_PACKING),  # PNG
)
_REST_BY_START = {each.start: re.compile(each.rest, re.DOTALL) for each in _SIGNATURES}
_PACKING_BY_START = {each.start: each.packing for each in _SIGNATURES}
_IS_START = np.zeros(1 << 16, np.bool_)
_IS_START[np.frombuffer(b"".join(_REST_BY_START), np.uint16)] = True


def find_signatures(data: bytes, end: int) -> Iterator[SignatureMatch]:
    """Yield the packed data that starts before `end`, in order."""
    if data.isascii() and b"\0" not in data:
        return
    pair_at_each_byte = np.ndarray(
        shape=(len(data) - 1,), dtype=np.uint16, buffer=data, strides=(1,)
    )
    for position in np.flatnonzero(_IS_START.take(pair_at_each_byte)).tolist():
        if position >= end:
            return
        start = data[position : position + 2]
        if not _REST_BY_START[start].match(data, position + 2):
            continue
        packing = _PACKING_BY_START[start]
        if packing is None:
            packing = _packing_of_zip_member(data[position : position + HEADER_BYTES])
        if packing is not None:
            yield SignatureMatch(position, packing)


def _packing_of_zip_member(header: bytes) -> Compression | FindingCode | None:
    """Return None for a member that is stored as it is, or that has a signature of its own."""
    padded = header.ljust(HEADER_BYTES, b"\0")
    flags, method, name_bytes, extra_bytes = _ZIP_HEADER.unpack_from(padded)
    if flags & _ZIP_ENCRYPTED_FLAG:
        return FindingCode.ENCRYPTED
    if method == zipfile.ZIP_DEFLATED:
        raw_deflate = partial(zlib.decompressobj, wbits=-zlib.MAX_WBITS)
        return Compression(raw_deflate, skip=_ZIP_HEADER.size + name_bytes + extra_bytes)
    if method in (zipfile.ZIP_STORED, zipfile.ZIP_BZIP2):
        return None
    return FindingCode.UNKNOWN_PACKING


def inflate(decompressor: Decompressor, data: bytes, size: int) -> Iterator[bytes]:
    """Decompress in pieces of at most `size`, however well the data is compressed."""
    while True:
        piece = decompressor.decompress(data, size)
        yield piece
        data = getattr(decompressor, "unconsumed_tail", b"")  # only zlib hands input back
        needs_input = not data and len(piece) < size
        if decompressor.eof or needs_input:
            return
