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
        return _describe(ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL), ""), True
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
        aliases.write(alias_library(addresses, like.read(64)))
        aliases.flush()
        ctypes.CDLL(aliases.name, ctypes.RTLD_GLOBAL)
    if any(_address(ctypes.CDLL(None), name) != addresses[name] for name in FUNCTIONS):
        raise OSError("another BLAS was loaded first")
    return _describe(library, "scipy_")


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


def _describe(library: ctypes.CDLL, prefix: str) -> str:
    config = getattr(library, f"{prefix}openblas_get_config")
    kernel = getattr(library, f"{prefix}openblas_get_corename")
    config.restype = kernel.restype = ctypes.c_char_p
    return " ".join([*config().decode().split()[:2], kernel().decode()])


# What follows builds a shared library that only gives new names to addresses in this process. It
# holds no code, just absolute symbols, so it needs no compiler and suits any 64-bit little-endian
# processor. glibc has honoured such symbols since 2.28; MLX needs 2.35.
_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_DYNAMIC = struct.Struct("<12Q")

_ET_DYN = 3
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_READ_WRITE = 6
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 4, 5, 6, 10, 11
_GLOBAL_FUNCTION, _SHN_ABS = 0x12, 0xFFF1
_LARGEST_PAGE = 1 << 16


def alias_library(addresses: Mapping[str, int], like: bytes) -> bytes:
    """Build the library of aliases. `like` is the ELF header of any library for this processor."""
    names, symbols = b"\0", bytes(_SYMBOL.size)
    for name, address in addresses.items():
        symbols += _SYMBOL.pack(len(names), _GLOBAL_FUNCTION, 0, _SHN_ABS, address, 0)
        names += name.encode() + b"\0"
    # A hash table with one bucket: it starts at the last symbol and chains down to the first.
    last = len(addresses)
    table = struct.pack(f"<{last + 4}I", 1, last + 1, last, 0, *range(last))

    dynamic_at = _HEADER.size + 3 * _SEGMENT.size
    symbols_at = dynamic_at + _DYNAMIC.size
    table_at = symbols_at + len(symbols)
    names_at = table_at + len(table)
    size = names_at + len(names)

    identity, _, machine, version, _, _, _, flags, *_ = _HEADER.unpack(like)
    header = _HEADER.pack(
        identity, _ET_DYN, machine, version, 0, _HEADER.size, 0, flags,
        _HEADER.size, _SEGMENT.size, 3, 0, 0, 0,
    )  # fmt: skip
    segments = (
        _segment(_PT_LOAD, 0, size, _LARGEST_PAGE)
        + _segment(_PT_DYNAMIC, dynamic_at, _DYNAMIC.size, 8)
        + _segment(_PT_GNU_STACK, 0, 0, 16)  # without it the loader asks for an executable stack
    )
    dynamic = _DYNAMIC.pack(
        _DT_HASH, table_at, _DT_STRTAB, names_at, _DT_SYMTAB, symbols_at,
        _DT_STRSZ, len(names), _DT_SYMENT, _SYMBOL.size, 0, 0,
    )  # fmt: skip
    return header + segments + dynamic + symbols + table + names


def _segment(kind: int, start: int, size: int, alignment: int) -> bytes:
    return _SEGMENT.pack(kind, _READ_WRITE, start, start, start, size, size, alignment)
