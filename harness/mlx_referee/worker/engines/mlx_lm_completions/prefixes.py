"""Keeps what earlier requests computed, as mlx-lm's server and its saved caches do."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mlx_referee.completions import EngineSetup
from mlx_referee.worker.engines.mlx_lm_completions.library import all_taken, find, require

_MODEL_KEY = "model"
_METADATA = {"model": _MODEL_KEY}


class Reused(NamedTuple):
    """A cache, or None, and how many tokens of the prompt it holds."""

    cache: Any
    tokens: int


class LastPrompt:
    """Stands in for the prompt cache of later releases, as `mlx_lm.chat` goes on from one turn."""

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._cache: Any = None

    def fetch_nearest_cache(self, model: str, tokens: list[int]) -> tuple[Any, list[int]]:
        held = len(self._tokens)
        if tokens[:held] == self._tokens:
            return self._cache, tokens[held:]
        return None, tokens

    def insert_cache(self, model: str, tokens: list[int], cache: Any) -> None:
        self._tokens = tokens
        self._cache = cache


def prompt_cache_class() -> Any:
    return find("LRUPromptCache", "models.cache", "server") or LastPrompt


class Prefixes:
    def __init__(self, setup: EngineSetup, scratch: Path) -> None:
        self.is_kept = setup.prefix_cache != "none"
        self._file = scratch / "prompt.safetensors" if setup.prefix_cache == "file" else None
        store = prompt_cache_class() if setup.prefix_cache == "memory" else LastPrompt
        limits = all_taken(store, max_size=setup.cache_entries, max_bytes=setup.cache_bytes)
        self._store = store(**limits)

    def fetch(self, prompt: Sequence[int]) -> Reused:
        cache, rest = self._store.fetch_nearest_cache(_MODEL_KEY, list(prompt))
        if not (cache and rest):  # the loop needs a token to start from
            return Reused(None, 0)
        return Reused(cache, len(prompt) - len(rest))

    def keep(self, tokens: Sequence[int], cache: Any) -> None:
        if self._file:
            cache = self._saved_and_loaded(cache, self._file)
        if self.is_kept:
            self._store.insert_cache(_MODEL_KEY, list(tokens), cache)

    def _saved_and_loaded(self, cache: Any, file: Path) -> Any:
        save = require("save_prompt_cache", "models.cache")
        load = require("load_prompt_cache", "models.cache")
        file.unlink(missing_ok=True)  # arrays that were loaded from it may still be unread
        save(str(file), cache, dict(_METADATA))
        loaded, metadata = load(str(file), return_metadata=True)
        if metadata != _METADATA:
            raise ValueError(f"A cache saved with {_METADATA} was loaded with {metadata}.")
        return loaded
