"""Reads the start of a GGUF file: its metadata, and what it says of its tensors.

The `gguf` package's reader believes every count in a file, and takes seconds over a vocabulary.
"""

import math
import struct
from collections import Counter
from dataclasses import dataclass
from typing import IO, Any, TypeVar

from mlx_referee.errors import UsageError
from mlx_referee.formats.text import LFS_POINTER

T = TypeVar("T")

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 128_000_000
MAX_ENTRIES = 65_536
"""Of the metadata, and of the list of tensors."""
MAX_VALUES = 8_000_000
"""In all of the metadata's lists together."""
_MAX_DIMENSIONS = 4
_VERSIONS = (2, 3)
_USUAL_ALIGNMENT = 32
_STRING = 8
_ARRAY = 9
_STRUCT_CODES = {
    0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d",
}  # fmt: skip
_CUT_SHORT = "is cut short. Download it again."


class GgufError(UsageError):
    """What is wrong with a file. The caller knows its name."""


def damaged(how: str) -> GgufError:
    return GgufError(f"is damaged: {how}. Download or convert it again.")


@dataclass(frozen=True)
class GgufMetadata:
    values: dict[str, Any]

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.values.get(key)
        if value is None or type(value) is kind:
            return value
        raise damaged(f"{key} has a value of the wrong type")

    def list_of(self, key: str, kind: type[T]) -> list[T]:
        values = self.get(key, list) or []
        if values and type(values[0]) is not kind:  # the format gives a list one type
            raise damaged(f"{key} has values of the wrong type")
        return values


@dataclass(frozen=True, kw_only=True)
class GgufHeader:
    metadata: GgufMetadata
    weights_by_type: Counter[str]
    tensor_bytes: int


def read_header(stream: IO[bytes], file_bytes: int) -> GgufHeader:
    """Raises GgufError unless a file of this size can hold all that the header lists."""
    reader = _HeaderReader(stream, file_bytes)
    _require_known_format(reader)
    tensor_count = reader.count("tensors")
    values = {}
    for _ in range(reader.count("settings")):
        key = reader.string()
        values[key] = reader.value()
    metadata = GgufMetadata(values)

    weights_by_type: Counter[str] = Counter()
    needed_bytes = 0
    for _ in range(tensor_count):
        reader.string()
        weights = math.prod(reader.shape())
        type_name, stored_bytes = _type_and_size(reader.integer(4), weights)
        weights_by_type[type_name] += weights
        needed_bytes = max(needed_bytes, reader.integer(8) + stored_bytes)

    alignment = metadata.get("general.alignment", int) or _USUAL_ALIGNMENT
    padding = -reader.position % abs(alignment)
    tensors_start = reader.position + padding
    tensor_bytes = max(file_bytes - tensors_start, 0)
    if tensor_bytes < needed_bytes:
        raise GgufError(
            f"has {file_bytes:,} of its {tensors_start + needed_bytes:,} bytes, so it {_CUT_SHORT}"
        )
    return GgufHeader(metadata=metadata, weights_by_type=weights_by_type, tensor_bytes=tensor_bytes)


def _require_known_format(reader: "_HeaderReader") -> None:
    magic = reader.take(len(MAGIC))
    if LFS_POINTER.startswith(magic):
        raise GgufError("is only a git LFS pointer. Run `git lfs pull` in its folder.")
    if magic != MAGIC:
        raise GgufError("is not a GGUF file. Download or convert it again.")
    if reader.integer(4) not in _VERSIONS:
        raise GgufError("is not little-endian GGUF of version 2 or 3. Convert the model again.")


def _type_and_size(type_number: int, weights: int) -> tuple[str, int]:
    """A server may know a type that is newer than the `gguf` package. It takes a bit at least."""
    import gguf  # it is slow to import, and most commands have no use for it

    if type_number not in gguf.GGML_QUANT_SIZES:
        return f"TYPE_{type_number}", weights // 8
    tensor_type = gguf.GGMLQuantizationType(type_number)
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
    return tensor_type.name, weights * block_bytes // block_weights


class _HeaderReader:
    """Holds every length to the file's size and to the limits, before it reads or allocates."""

    def __init__(self, stream: IO[bytes], file_bytes: int) -> None:
        self._stream = stream
        self._file_bytes = file_bytes
        self._values = 0
        self.position = 0

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > self._file_bytes:
            raise GgufError(_CUT_SHORT)
        if self.position > MAX_HEADER_BYTES:
            raise damaged(f"its header is over the limit of {MAX_HEADER_BYTES // 10**6} MB")
        content = self._stream.read(size)
        if len(content) < size:
            raise GgufError(_CUT_SHORT)
        return content

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, of_what: str) -> int:
        count = self.integer(8)
        if count > MAX_ENTRIES:
            raise damaged(f"it lists {count:,} {of_what}, and the limit is {MAX_ENTRIES:,}")
        return count

    def string(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def shape(self) -> list[int]:
        dimensions = self.integer(4)
        if dimensions > _MAX_DIMENSIONS:
            raise damaged(f"a tensor has {dimensions:,} dimensions")
        return [self.integer(8) for _ in range(dimensions)]

    def value(self) -> Any:
        value_type = self.integer(4)
        if value_type != _ARRAY:
            return self._several(value_type, 1)[0]
        item_type = self.integer(4)
        return self._several(item_type, self.integer(8))

    def _several(self, value_type: int, count: int) -> list[Any]:
        self._values += count
        if self._values > MAX_VALUES:
            raise damaged(f"its metadata is over the limit of {MAX_VALUES:,} values")
        if value_type == _STRING:
            return [self.string() for _ in range(count)]
        if value_type not in _STRUCT_CODES:
            raise damaged("its metadata has a value of an unknown type")
        layout = struct.Struct(f"<{count}{_STRUCT_CODES[value_type]}")
        return list(layout.unpack(self.take(layout.size)))
