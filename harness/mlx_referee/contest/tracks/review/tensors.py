"""Reads a small sample of each matrix in a checkpoint. Nothing in the file is believed or run."""

import io
import json
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

import msgspec
import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

SAMPLE = 1024
MAX_TENSORS, MAX_HEADER_BYTES = 10_000, 16 << 20
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I8": "i1", "U32": "<u4"}
MALFORMED = (
    ArithmeticError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    zipfile.BadZipFile,
    msgspec.DecodeError,
    tokenize.TokenError,
    zlib.error,
)
Values = NDArray[np.float64]


class Entry(msgspec.Struct, frozen=True):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


@dataclass(frozen=True)
class Sample:
    """SAMPLE neighbouring values from the middle of a matrix of `size` values."""

    size: int
    values: Values


def _read_header(file: IO[bytes]) -> tuple[dict[str, Entry], int]:
    """Return a safetensors file's entries, and where their data starts. Raises ValueError."""
    length = int.from_bytes(file.read(8), "little")
    raw = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
    raw.pop("__metadata__", None)
    named = islice(raw.items(), MAX_TENSORS)
    return {name: msgspec.json.decode(entry, type=Entry) for name, entry in named}, 8 + length


class BoundedFile(io.BufferedReader):
    """Refuses huge reads: a header or a zip's directory may claim any length."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > MAX_HEADER_BYTES:
            raise ValueError("a header is too long")
        return super().read(size)


def describe(path: Path) -> list[str]:
    """Return a line for each tensor of a safetensors file."""
    with suppress(*MALFORMED), BoundedFile(path) as file:
        return [
            f"{name} {e.dtype} {json.dumps(e.shape)}" for name, e in _read_header(file)[0].items()
        ]
    return []


def samples_of(path: Path) -> list[Sample]:
    """Sample a safetensors, .npy or .npz file as far as it can be read. Others give none."""
    samples: list[Sample] = []
    with suppress(*MALFORMED), BoundedFile(path) as file, np.errstate(all="ignore"):
        start = file.read(4)
        file.seek(0)
        read = {b"PK\x03\x04": _from_npz, b"\x93NUM": _from_npy}.get(start, _from_safetensors)
        for sample in islice(read(file), MAX_TENSORS):
            # A constant matrix, such as an adapter's zeros, would resemble any other.
            if len(sample.values) == SAMPLE and 0 < sample.values.std() < math.inf:
                samples.append(sample)
    return samples


def _middle(size: int) -> int:
    return size // 2 // SAMPLE * SAMPLE


def _is_matrix(shape: list[int] | tuple[int, ...]) -> bool:
    return 2 <= len(shape) <= 8 and math.prod(shape) >= SAMPLE


def _from_safetensors(file: IO[bytes]) -> Iterator[Sample]:
    entries, data_start = _read_header(file)

    def read(entry: Entry, first: int, count: int) -> Values:
        dtype = np.dtype(_DTYPES[entry.dtype])
        file.seek(data_start + entry.data_offsets[0] + first * dtype.itemsize)
        values = np.frombuffer(file.read(count * dtype.itemsize), dtype)
        if entry.dtype == "BF16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float64)

    for name, entry in entries.items():
        stem, _, last = name.rpartition(".")
        if entry.dtype not in _DTYPES or last in ("scales", "biases") or len(entry.shape) > 8:
            continue
        size = math.prod(entry.shape)
        scales, biases = (entries.get(f"{stem}.{part}") for part in ("scales", "biases"))
        if entry.dtype == "U32" and scales and biases:
            # MLX's quantised layout. The file does not say how many bits, so each is tried.
            for bits in (2, 4, 8):
                values = size * 32 // bits
                group, first = values // math.prod(scales.shape[:8]), _middle(values)
                if group in (32, 64, 128):
                    words = read(entry, first * bits // 32, SAMPLE * bits // 32).astype(np.uint32)
                    levels = words[:, None] >> np.arange(0, 32, bits) & (1 << bits) - 1
                    scale, bias = (
                        read(part, first // group, SAMPLE // group).repeat(group)
                        for part in (scales, biases)
                    )
                    yield Sample(values, levels.ravel() * scale + bias)
        elif _is_matrix(entry.shape):
            yield Sample(size, read(entry, _middle(size), SAMPLE))


def _from_npz(file: IO[bytes]) -> Iterator[Sample]:
    with zipfile.ZipFile(file) as archive:
        room = 1 << 32  # a seek in a compressed member unpacks everything before it
        for member in archive.infolist()[:MAX_TENSORS]:
            plain = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            if plain and member.filename.endswith(".npy") and (room := room - member.file_size) > 0:
                with archive.open(member) as content:
                    yield from _from_npy(content)


def _from_npy(file: IO[bytes]) -> Iterator[Sample]:
    if npy.read_magic(file) == (1, 0):
        shape, _, dtype = npy.read_array_header_1_0(file)
        if dtype.kind == "f" and _is_matrix(shape):
            size = math.prod(shape)
            file.seek(_middle(size) * dtype.itemsize, 1)
            values = np.frombuffer(file.read(SAMPLE * dtype.itemsize), dtype)
            yield Sample(size, values.astype(np.float64))
