"""Turns a side's options into what `generate` takes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mlx_referee.completions import DRAFT_MODEL, LOAD_OPTIONS, EngineSetup, speculates

_OF_THE_ASSISTANT = (
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "assistant_confidence_threshold",
)
_WITH_A_CACHE_OF_THEIR_OWN = ("cache_implementation", "use_cache", "prefill_chunk_size")


def generate_options(setup: EngineSetup, load_drafter: Callable[[str], Any]) -> dict[str, Any]:
    options = {name: value for name, value in setup.options.items() if name not in LOAD_OPTIONS}
    if folder := options.pop(DRAFT_MODEL, None):
        assistant = load_drafter(folder)
        for name in _OF_THE_ASSISTANT:  # it reads these from its own config, and may change them
            setattr(assistant.generation_config, name, options.get(name))
        options["assistant_model"] = assistant
    return options


def can_reuse_a_cache(setup: EngineSetup) -> bool:
    """Assisted generation gives other logits if it is handed a cache that holds a prefix."""
    has_its_own = not setup.options.keys().isdisjoint(_WITH_A_CACHE_OF_THEIR_OWN)
    return not (has_its_own or speculates(setup.options))


@contextmanager
def counting_passes(model: Any, setup: EngineSetup) -> Iterator[list[int]]:
    """Note how many tokens the model is fed at each call, if the setup asks for that."""
    passes: list[int] = []
    if not setup.counts_passes:
        yield passes
        return

    def note(module: Any, arguments: Any, keywords: dict[str, Any]) -> None:
        passes.append(keywords["input_ids"].shape[-1])

    with model.register_forward_pre_hook(note, with_kwargs=True):
        yield passes
