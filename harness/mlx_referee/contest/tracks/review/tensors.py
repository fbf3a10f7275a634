"""Reads the header of a stranger's safetensors file. Nothing in the file is believed or run."""

import io
import json
import tokenize
import zipfile
import zlib
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

import msgspec

MAX_TENSORS = 10_000
MAX_HEADER_BYTES = 16 << 20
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
"""What reading a malformed checkpoint or archive may raise."""
_LENGTH_BYTES = 8


class StoredTensor(msgspec.Struct, frozen=True):
    """What a safetensors header says about one tensor."""

    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


@dataclass(frozen=True)
class SafetensorsHeader:
    """The tensors' offsets count from `data_start`."""

    tensors: dict[str, StoredTensor]
    data_start: int


class BoundedFile(io.BufferedReader):
    """Refuses huge reads: a header or a zip's directory may claim any length."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > MAX_HEADER_BYTES:
            raise ValueError("a header is too long")
        return super().read(size)


def read_header(file: IO[bytes]) -> SafetensorsHeader:
    """Read up to MAX_TENSORS tensors' descriptions. Raises one of MALFORMED."""
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    undecoded = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
    undecoded.pop("__metadata__", None)
    tensors = {
        name: msgspec.json.decode(raw, type=StoredTensor)
        for name, raw in islice(undecoded.items(), MAX_TENSORS)
    }
    return SafetensorsHeader(tensors=tensors, data_start=_LENGTH_BYTES + length)


def describe(path: Path) -> list[str]:
    """Return a line for each tensor of a safetensors file. Any other file gives none."""
    with suppress(*MALFORMED), BoundedFile(path) as file:
        return [
            f"{name} {tensor.dtype} {json.dumps(tensor.shape)}"
            for name, tensor in read_header(file).tensors.items()
        ]
    return []
