"""Draws a miniature's weights, for either library.

They are scaled so that a fault in the logic shows and rounding does not: every parameter matters,
attention is peaked, and each layer changes the residual stream without swamping it.
"""

import contextlib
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
EXPERTS_OWN_SHARE = 0.2
CONTEXT_SHARE = 0.35
TUNING_ROUNDS = 4
BFLOAT16_BITS = 8
PROBED_LOGITS = 512
PROBE = [3 + (7 * place) % 29 for place in range(28)]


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
    """Draw every weight, and then correct two scales by running the model."""
    weights = {slot.name: _draw(slot, overrides, seed) for slot in slots}
    embeddings = [slot for slot in slots if slot.is_embedding]
    # A plain pass that crashes is for the checks to report, so it must not cost the miniature.
    with contextlib.suppress(Exception):
        _tune(weights, embeddings, lambda: _context_share(weights, run) / CONTEXT_SHARE, slack=1.6)
        _tune(weights, _last_slot(slots), lambda: LOGIT_SPREAD / _spread(weights, run), slack=1.1)
    for slot in slots:
        if slot.norm_offset:
            weights[slot.name] = _exact_with_offset(weights[slot.name], slot.norm_offset)
    return weights


def _exact_with_offset(weight: Floats, offset: float) -> Floats:
    """Round a norm's weight so that a loader can add the offset in 16 bits, and lose nothing."""
    step = 2 ** (np.ceil(np.log2(np.abs(weight).max() + offset)) - BFLOAT16_BITS)
    return np.asarray(np.round(weight / step) * step, dtype=np.float32)


def _tune(
    weights: Weights, slots: list[WeightSlot], wanted_factor: Callable[[], float], slack: float
) -> None:
    """Scale these weights until the factor that they still lack is within `slack` of one."""
    for _ in range(TUNING_ROUNDS):
        wanted = wanted_factor()
        if not 0 < wanted < np.inf or 1 / slack < wanted < slack:
            return
        # In coarse steps, so that another machine's rounding gives the same weights.
        factor = 2 ** (round(8 * np.log2(wanted)) / 8)
        for slot in slots:
            weights[slot.name] = (weights[slot.name] + slot.norm_offset) * factor - slot.norm_offset


def _logits(weights: Weights, run: PlainPass, tokens: list[int]) -> Floats:
    """Take the first tokens' only: a model may forbid some of its last with minus infinity."""
    return run(weights, tokens)[:, :PROBED_LOGITS]


def _spread(weights: Weights, run: PlainPass) -> float:
    return float(_logits(weights, run, PROBE).std(axis=-1).mean())


def _context_share(weights: Weights, run: PlainPass) -> float:
    """Measure how much of the logits comes from earlier tokens. Larger embeddings give less."""
    half = len(PROBE) // 2
    logits = _logits(weights, run, PROBE)[half + 4 :]
    other_start = [token + 1 for token in PROBE[:half]]
    others = _logits(weights, run, other_start + PROBE[half:])[half + 4 :]
    share = float(np.median((others - logits).std(axis=-1)) / logits.std(axis=-1).mean())
    # The share is far from proportional, so no round may move the embeddings far.
    return float(np.clip(share, CONTEXT_SHARE / 2.5, CONTEXT_SHARE * 2))


def _last_slot(slots: Sequence[WeightSlot]) -> list[WeightSlot]:
    """Find a parameter to which the logits are proportional, but for a softcap."""
    heads = [slot for slot in slots if _has_role(slot, "head")]
    norms = [slot for slot in slots if _has_role(slot, "final_norm")]
    return (norms + heads)[:1]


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
