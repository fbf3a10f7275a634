"""Puts a tuned BLAS under MLX on Linux, whose wheel bundles the slow reference one.

libmlx takes three `cblas_` functions from whichever library offers them first, so one that is
loaded globally before MLX wins. The scipy-openblas32 wheel has them, but with `scipy_` in front.
"""

import ctypes
import importlib.util
import os
import struct
import sys
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

FUNCTIONS = ("cblas_sgemm", "cblas_dgemm", "cblas_cgemm")


@cache
def load_tuned_blas() -> tuple[str, bool]:
    """Load the best BLAS, before MLX is imported. Return its name, and whether it is tuned."""
    if sys.platform == "darwin":
        return "Accelerate", True
    if os.environ.get("MLX_REFEREE_BLAS") == "reference":
        return "reference BLAS (MLX_REFEREE_BLAS asks for it)", False
    try:
        return _load_from_wheel(), True
    except (OSError, AttributeError) as error:
        cause = error
    try:
        system_library = ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
        return _describe(system_library, prefix=""), True
    except (OSError, AttributeError):
        return f"reference BLAS ({cause})", False


def _load_from_wheel() -> str:
    spec = importlib.util.find_spec("scipy_openblas32")
    if spec is None or spec.origin is None:
        raise OSError("scipy-openblas32 is not installed")
    path = Path(spec.origin).parent / "lib" / "libscipy_openblas.so"
    library = ctypes.CDLL(str(path))
    addresses = {name: _address(library, f"scipy_{name}") for name in FUNCTIONS}
    with path.open("rb") as like, tempfile.NamedTemporaryFile(suffix=".so") as aliases:
        aliases.write(alias_library(addresses, like.read(_HEADER.size)))
        aliases.flush()
        ctypes.CDLL(aliases.name, ctypes.RTLD_GLOBAL)
    if any(_address(ctypes.CDLL(None), name) != addresses[name] for name in FUNCTIONS):
        raise OSError("another BLAS was loaded first")
    return _describe(library, prefix="scipy_")


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


def _describe(library: ctypes.CDLL, prefix: str) -> str:
    config = getattr(library, f"{prefix}openblas_get_config")
    kernel = getattr(library, f"{prefix}openblas_get_corename")
    config.restype = ctypes.c_char_p
    kernel.restype = ctypes.c_char_p
    name_and_version = config().decode().split()[:2]
    return " ".join([*name_and_version, kernel().decode()])


# What follows builds a shared library that only gives new names to addresses in this process. It
# holds no code, just absolute symbols, so it needs no compiler and suits any 64-bit little-endian
# processor. glibc has honoured such symbols since 2.28; MLX needs 2.35.
_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_DYNAMIC_ENTRY = struct.Struct("<QQ")
_SEGMENTS = 3
_DYNAMIC_ENTRIES = 6

_ET_DYN = 3
_PT_LOAD = 1
_PT_DYNAMIC = 2
_PT_GNU_STACK = 0x6474E551
_READ_WRITE = 6
_DT_NULL = 0
_DT_HASH = 4
_DT_STRTAB = 5
_DT_SYMTAB = 6
_DT_STRSZ = 10
_DT_SYMENT = 11
_GLOBAL_FUNCTION = 0x12
_SHN_ABS = 0xFFF1
_LARGEST_PAGE = 1 << 16


class _ElfHeader(NamedTuple):
    identity: bytes
    kind: int
    machine: int
    version: int
    entry_point: int
    segments_at: int
    sections_at: int
    flags: int
    header_size: int
    segment_size: int
    segments: int
    section_size: int = 0
    sections: int = 0
    names_section: int = 0


def alias_library(addresses: Mapping[str, int], like: bytes) -> bytes:
    """Build the library of aliases. `like` is the ELF header of any library for this processor."""
    names = b"\0"
    symbols = bytes(_SYMBOL.size)
    for name, address in addresses.items():
        symbols += _absolute_symbol(name_at=len(names), address=address)
        names += name.encode() + b"\0"
    table = _hash_table(last_symbol=len(addresses))

    dynamic_at = _HEADER.size + _SEGMENTS * _SEGMENT.size
    dynamic_size = _DYNAMIC_ENTRIES * _DYNAMIC_ENTRY.size
    symbols_at = dynamic_at + dynamic_size
    table_at = symbols_at + len(symbols)
    names_at = table_at + len(table)
    size = names_at + len(names)

    segments = [
        _segment(_PT_LOAD, start=0, size=size, alignment=_LARGEST_PAGE),
        _segment(_PT_DYNAMIC, start=dynamic_at, size=dynamic_size, alignment=8),
        # Without this one, the loader asks for an executable stack.
        _segment(_PT_GNU_STACK, start=0, size=0, alignment=16),
    ]
    dynamic = [
        _DYNAMIC_ENTRY.pack(_DT_HASH, table_at),
        _DYNAMIC_ENTRY.pack(_DT_STRTAB, names_at),
        _DYNAMIC_ENTRY.pack(_DT_SYMTAB, symbols_at),
        _DYNAMIC_ENTRY.pack(_DT_STRSZ, len(names)),
        _DYNAMIC_ENTRY.pack(_DT_SYMENT, _SYMBOL.size),
        _DYNAMIC_ENTRY.pack(_DT_NULL, 0),
    ]
    return b"".join([_header(like), *segments, *dynamic, symbols, table, names])


def _header(like: bytes) -> bytes:
    example = _ElfHeader(*_HEADER.unpack(like))
    header = _ElfHeader(
        identity=example.identity,
        kind=_ET_DYN,
        machine=example.machine,
        version=example.version,
        entry_point=0,
        segments_at=_HEADER.size,
        sections_at=0,
        flags=example.flags,
        header_size=_HEADER.size,
        segment_size=_SEGMENT.size,
        segments=_SEGMENTS,
    )
    return _HEADER.pack(*header)


def _segment(kind: int, *, start: int, size: int, alignment: int) -> bytes:
    places = (start, start, start)  # in the file, in virtual memory and in physical memory
    sizes = (size, size)  # in the file and in memory
    fields = (kind, _READ_WRITE, *places, *sizes, alignment)
    return _SEGMENT.pack(*fields)


def _absolute_symbol(*, name_at: int, address: int) -> bytes:
    visibility = 0
    size = 0
    fields = (name_at, _GLOBAL_FUNCTION, visibility, _SHN_ABS, address, size)
    return _SYMBOL.pack(*fields)


def _hash_table(last_symbol: int) -> bytes:
    """Build a table with one bucket. It starts at the last symbol, and chains down to the first."""
    buckets = [last_symbol]
    chain = [0, *range(last_symbol)]
    words = [len(buckets), len(chain), *buckets, *chain]
    return struct.pack(f"<{len(words)}I", *words)
