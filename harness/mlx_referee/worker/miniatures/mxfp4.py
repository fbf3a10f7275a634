"""Packs experts in MXFP4, as gpt-oss's checkpoints have them."""

import numpy as np
from numpy.typing import NDArray

from mlx_referee.worker.miniatures.weights import Floats

BLOCK = 32
MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=np.float32)
SIGN_BIT = 8
EXPONENT_BIAS = 127


def packed_in_mxfp4(name: str, experts: Floats) -> dict[str, NDArray[np.uint8]]:
    """Give the two tensors that stand for one of shape (experts, inputs, outputs)."""
    rows = experts.swapaxes(1, 2)
    blocks = rows.reshape(*rows.shape[:2], -1, BLOCK)
    exponents = np.ceil(np.log2(np.abs(blocks).max(axis=-1) / MAGNITUDES[-1]))
    scaled = np.abs(blocks) / 2 ** exponents[..., None]
    codes = np.abs(scaled[..., None] - MAGNITUDES).argmin(axis=-1) + SIGN_BIT * (blocks < 0)
    pairs = codes[..., ::2] | codes[..., 1::2] << 4
    return {
        f"{name}_blocks": np.ascontiguousarray(pairs, dtype=np.uint8),
        f"{name}_scales": np.ascontiguousarray(exponents + EXPONENT_BIAS, dtype=np.uint8),
    }
