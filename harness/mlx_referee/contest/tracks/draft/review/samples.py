"""Reads a small sample of each matrix in a checkpoint. Nothing in the file is believed or run."""

import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from io import SEEK_CUR
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from mlx_referee.contest.tracks.review.tensors import (
    MALFORMED,
    MAX_TENSORS,
    BoundedFile,
    StoredTensor,
    read_header,
)

SAMPLE_VALUES = 1024
_MAX_DIMENSIONS = 8
_MAX_NPZ_BYTES = 1 << 32
"""A seek in a compressed member unpacks everything before it, so the members' sizes are capped."""
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I8": "i1", "U32": "<u4"}
_WORD_BITS = 32
_QUANTISED_BITS = (2, 4, 8)
_GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True)
class Sample:
    """SAMPLE_VALUES neighbouring values from the middle of a matrix of `size` values."""

    size: int
    values: NDArray[np.float64]


def samples_of(path: Path) -> list[Sample]:
    """Sample a safetensors, .npy or .npz file as far as it can be read. Others give none."""
    samples = []
    with suppress(*MALFORMED), BoundedFile(path) as file, np.errstate(all="ignore"):
        for sample in islice(_from_any_format(file), MAX_TENSORS):
            # A constant matrix, such as an adapter's zeros, would resemble any other.
            if len(sample.values) == SAMPLE_VALUES and 0 < sample.values.std() < math.inf:
                samples.append(sample)
    return samples


def _from_any_format(file: IO[bytes]) -> Iterator[Sample]:
    magic = file.read(4)
    file.seek(0)
    if magic == b"PK\x03\x04":
        return _from_npz(file)
    if magic == b"\x93NUM":
        return _from_npy(file)
    return _SafetensorsSampler(file).samples()


def _sample_start(size: int) -> int:
    """Return the middle of `size` values, rounded down to a whole number of samples."""
    return size // 2 // SAMPLE_VALUES * SAMPLE_VALUES


def _is_matrix(shape: Sequence[int]) -> bool:
    return 2 <= len(shape) <= _MAX_DIMENSIONS and math.prod(shape) >= SAMPLE_VALUES


class _SafetensorsSampler:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._header = read_header(file)

    def samples(self) -> Iterator[Sample]:
        tensors = self._header.tensors
        for name, tensor in tensors.items():
            layer, _, role = name.rpartition(".")
            if role in ("scales", "biases"):
                continue
            if tensor.dtype not in _DTYPES or len(tensor.shape) > _MAX_DIMENSIONS:
                continue
            scales = tensors.get(f"{layer}.scales")
            biases = tensors.get(f"{layer}.biases")
            if tensor.dtype == "U32" and scales is not None and biases is not None:
                yield from self._dequantised(tensor, scales=scales, biases=biases)
            elif _is_matrix(tensor.shape):
                size = math.prod(tensor.shape)
                values = self._read(tensor, first=_sample_start(size), count=SAMPLE_VALUES)
                yield Sample(size, values)

    def _dequantised(
        self, packed: StoredTensor, *, scales: StoredTensor, biases: StoredTensor
    ) -> Iterator[Sample]:
        """Sample MLX's quantised layout. The file does not say how many bits, so each is tried."""
        group_count = math.prod(scales.shape[:_MAX_DIMENSIONS])
        for bits in _QUANTISED_BITS:
            per_word = _WORD_BITS // bits
            size = math.prod(packed.shape) * per_word
            group_size = size // group_count
            if group_size not in _GROUP_SIZES:
                continue
            first = _sample_start(size)
            words = self._read(packed, first=first // per_word, count=SAMPLE_VALUES // per_word)
            shifts = np.arange(0, _WORD_BITS, bits)
            mask = (1 << bits) - 1
            levels = (words.astype(np.uint32)[:, None] >> shifts) & mask

            first_group = first // group_size
            groups = SAMPLE_VALUES // group_size
            scale = self._read(scales, first=first_group, count=groups).repeat(group_size)
            bias = self._read(biases, first=first_group, count=groups).repeat(group_size)
            yield Sample(size, levels.ravel() * scale + bias)

    def _read(self, tensor: StoredTensor, *, first: int, count: int) -> NDArray[np.float64]:
        dtype = np.dtype(_DTYPES[tensor.dtype])
        offset, _ = tensor.data_offsets
        self._file.seek(self._header.data_start + offset + first * dtype.itemsize)
        values = np.frombuffer(self._file.read(count * dtype.itemsize), dtype)
        if tensor.dtype == "BF16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float64)


def _from_npz(file: IO[bytes]) -> Iterator[Sample]:
    with zipfile.ZipFile(file) as archive:
        room = _MAX_NPZ_BYTES
        for member in archive.infolist()[:MAX_TENSORS]:
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                continue
            if not member.filename.endswith(".npy"):
                continue
            room -= member.file_size
            if room <= 0:
                return
            with archive.open(member) as content:
                yield from _from_npy(content)


def _from_npy(file: IO[bytes]) -> Iterator[Sample]:
    if npy.read_magic(file) != (1, 0):
        return
    shape, _, dtype = npy.read_array_header_1_0(file)
    if dtype.kind == "f" and _is_matrix(shape):
        size = math.prod(shape)
        file.seek(_sample_start(size) * dtype.itemsize, SEEK_CUR)
        values = np.frombuffer(file.read(SAMPLE_VALUES * dtype.itemsize), dtype)
        yield Sample(size, values.astype(np.float64))
