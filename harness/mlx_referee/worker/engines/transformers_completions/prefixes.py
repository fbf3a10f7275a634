"""Keeps the caches that `generate` returns, and hands it a copy of the one that fits best."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from mlx_referee.worker.engines.transformers_completions.library import (
    empty_cache,
    has_a_window,
    has_only_attention,
)


class HeldPrefix(NamedTuple):
    """A cache, or None, and the tokens that it holds."""

    cache: Any
    tokens: Sequence[int]
    shortest: int = 0
    """The least that it can be cropped to."""


class HeldPrefixes:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._held: list[HeldPrefix] = []

    def fetch(self, prompt: Sequence[int]) -> HeldPrefix:
        wanted = prompt[:-1]  # the loop needs a token to start from
        best = max(self._held, key=lambda held: _usable(held, wanted), default=None)
        length = _usable(best, wanted) if best else 0
        if best is None or length == 0:
            return HeldPrefix(self._new_cache(), [])
        cache = copy.deepcopy(best.cache)
        if length == len(best.tokens):
            return best._replace(cache=cache)
        cache.crop(length - len(best.tokens))
        # Cropping also drops whatever lies before a window.
        shortest = length if has_a_window(cache) else 0
        return HeldPrefix(cache, wanted[:length], shortest)

    def keep(self, fetched: HeldPrefix, tokens: Sequence[int], cache: Any) -> None:
        """`cache` is what became of the one that was fetched."""
        shortest = fetched.shortest if self._can_be_cropped(cache) else len(tokens)
        self._held.append(HeldPrefix(cache, tokens, shortest))

    def _new_cache(self) -> Any:
        """Return None if `generate` may make its own. A window must be told to keep its past."""
        if not has_only_attention(self._model):
            return None
        cache = empty_cache(self._model)
        if not (has_a_window(cache) and hasattr(cache, "activate_past_recording")):
            return None
        cache.activate_past_recording()
        return cache

    def _can_be_cropped(self, cache: Any) -> bool:
        if not has_only_attention(self._model):
            return False
        return hasattr(cache, "activate_past_recording") or not has_a_window(cache)


def _usable(held: HeldPrefix, wanted: Sequence[int]) -> int:
    """Count the wanted tokens that this cache can stand for."""
    shared = 0
    for token, wanted_token in zip(held.tokens, wanted, strict=False):
        if token != wanted_token:
            break
        shared += 1
    return shared if shared >= held.shortest else 0
