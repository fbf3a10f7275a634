"""Draws a miniature's weights, for either library.

They are scaled so that a fault in the logic shows and rounding does not: every parameter matters,
attention is peaked, and each layer changes the residual stream without swamping it.
"""

import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mlx_referee.worker.miniatures.tables import first_match, rules

Floats = NDArray[np.float32]
Weights = dict[str, Floats]
PlainPass = Callable[[Weights, list[int]], Floats]

LOGIT_SPREAD = 2.4
EMBEDDING_SPREAD = 0.25
EXPERTS_OWN_SHARE = 0.35
PROBE_TOKENS = 32


@dataclass(frozen=True)
class WeightSlot:
    """A parameter of a model. A norm multiplies by `norm_offset` plus its weight."""

    name: str
    shape: tuple[int, ...]
    inputs: int
    is_embedding: bool = False
    norm_offset: float = 0.0


def draw_weights(
    slots: Sequence[WeightSlot], overrides: dict[str, list[float]], seed: int, run: PlainPass
) -> Weights:
    weights = {slot.name: _draw(slot, overrides, seed) for slot in slots}
    last = _last_slot(slots)
    if last is None:
        return weights
    tokens = [3 + (7 * place) % 29 for place in range(PROBE_TOKENS)]
    for _ in range(4):  # a softcap makes the spread less than proportional
        try:
            spread = float(run(weights, tokens).std(axis=-1).mean())
        except Exception:  # noqa: BLE001  # a plain pass that crashes is for the checks to report
            break
        if not 0 < spread < np.inf or abs(spread / LOGIT_SPREAD - 1) < 0.1:
            break
        # In coarse steps, so that another machine's rounding gives the same weights.
        factor = 2 ** (round(8 * np.log2(LOGIT_SPREAD / spread)) / 8)
        weights[last.name] = (weights[last.name] + last.norm_offset) * factor - last.norm_offset
    return weights


def _last_slot(slots: Sequence[WeightSlot]) -> WeightSlot | None:
    """Find a parameter to which the logits are proportional."""
    for role in ("head", "final_norm"):
        for slot in slots:
            if _has_role(slot, role):
                return slot
    return None


def _has_role(slot: WeightSlot, role: str) -> bool:
    return re.fullmatch(rules("roles")[role], slot.name) is not None


def _draw(slot: WeightSlot, overrides: dict[str, list[float]], seed: int) -> Floats:
    generator = np.random.default_rng([seed, zlib.crc32(slot.name.encode())])
    noise = generator.standard_normal(slot.shape, dtype=np.float32)
    named = first_match(overrides, slot.name) or first_match(rules("named_weights"), slot.name)
    if named is not None:
        mean = named[0]
        spread = named[1]
        return np.asarray(mean + spread * noise, dtype=np.float32)
    if slot.is_embedding:
        return EMBEDDING_SPREAD * noise
    if len(slot.shape) < 2 or _has_role(slot, "norm"):
        return _scale(slot, noise)
    if len(slot.shape) == 3 and _has_role(slot, "experts"):
        # Rounding sometimes picks another expert. Experts that are alike keep that from mattering.
        common = generator.standard_normal(slot.shape[1:], dtype=np.float32)
        noise = EXPERTS_OWN_SHARE * noise + (1 - EXPERTS_OWN_SHARE**2) ** 0.5 * common
    gain = first_match(rules("gains"), slot.name) or 1.0
    return np.asarray(noise * gain / slot.inputs**0.5, dtype=np.float32)


def _scale(slot: WeightSlot, noise: Floats) -> Floats:
    scale = np.clip(1 + 0.15 * noise, 0.5, 1.5)
    if _has_role(slot, "final_norm"):
        # With mixed signs, a tied embedding does not favour the token that it has just read.
        scale = np.where(np.arange(scale.shape[-1]) % 2, scale, -scale)
    else:
        scale = scale * (first_match(rules("norm_gains"), slot.name) or 1.0)
    return np.asarray(scale - slot.norm_offset, dtype=np.float32)
