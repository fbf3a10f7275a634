"""Describes the weights that a side holds, briefly enough to send and to compare."""

import math
import re
import zlib
from itertools import islice
from typing import Any

import numpy as np

from mlx_referee.layer_taps import TensorPrint, WeightsRequest
from mlx_referee.worker.layers.anatomy import Anatomy
from mlx_referee.worker.layers.frameworks import Framework
from mlx_referee.worker.layers.rows import bounded

_MOST_TENSORS = 200
"""A reply has a size limit."""
_VALUES_AT_ONCE = 1 << 22
_EMBEDDING = re.compile(r"emb|wte|wpe")


def tensor_prints(anatomy: Anatomy, request: WeightsRequest) -> list[TensorPrint]:
    weights = islice(_weights(anatomy, request).items(), _MOST_TENSORS)
    return [_print_of(anatomy.framework, name, weight) for name, weight in weights]


def _weights(anatomy: Anatomy, request: WeightsRequest) -> dict[str, Any]:
    framework = anatomy.framework
    if 0 < request.stage <= len(anatomy.layers):
        modules = dict(anatomy.layers[request.stage - 1].named_modules())
        return dict(framework.weights(modules[request.module]))
    if request.module:
        return dict(framework.weights(anatomy.outer_norms()[request.module]))
    # Libraries wrap a model in their own ways, so only the ends of these paths are alike.
    return {
        ".".join(path.split(".")[-2:]): weight
        for path, weight in framework.weights(anatomy.model)
        if anatomy.is_outside_the_layers(path) and (request.stage or _EMBEDDING.search(path))
    }


def _print_of(framework: Framework, name: str, weight: Any) -> TensorPrint:
    """Read it a piece at a time, since a layer's experts may be a good part of the memory."""
    flat = weight.reshape(-1)
    count = max(flat.shape[0], 1)
    checksum = 0
    total = 0.0
    squares = 0.0
    for start in range(0, flat.shape[0], _VALUES_AT_ONCE):
        piece = np.ascontiguousarray(framework.to_numpy(flat[start : start + _VALUES_AT_ONCE]))
        checksum = zlib.crc32(piece.data, checksum)
        values = bounded(piece.astype(np.float64))
        total += float(values.sum())
        squares += float(np.square(values).sum())
    mean = total / count
    return TensorPrint(
        name=name[:100],
        shape=tuple(weight.shape),
        checksum=checksum,
        mean=mean,
        spread=math.sqrt(max(squares / count - mean**2, 0)),
    )
