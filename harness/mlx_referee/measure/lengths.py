"""Draws requests at the lengths where runtimes go wrong, afresh for each run."""

import random
from collections.abc import Sequence
from itertools import cycle, islice

from mlx_referee.formats.golden import Case
from mlx_referee.formats.settings import CONTEXT_SETTINGS
from mlx_referee.measure.engine import Bench
from mlx_referee.measure.runtime import Script

CACHE_STEP = 256
"""mlx-lm's cache grows by this many tokens at a time."""
DECODE_STEPS = 3
_SECRET = random.SystemRandom()


def sliding_window(bench: Bench) -> int | None:
    if bench.model_setting("use_sliding_window") == 0:
        return None
    return bench.model_setting("sliding_window", "sliding_window_size", "attention_chunk_size")


def reach(bench: Bench) -> int:
    """Return the most tokens that a runtime is ever fed. The last one that it gives is not."""
    context = bench.model_setting(*CONTEXT_SETTINGS)
    return min(bench.max_tokens, context or bench.max_tokens) - 1


def draw_lengths(bench: Bench) -> list[tuple[int, int]]:
    """Return prompt lengths, shortest first, each with the number of tokens to feed after it."""
    most, chunk = reach(bench), bench.chunk_tokens
    edges = [edge for edge in (chunk, CACHE_STEP, sliding_window(bench)) if edge]
    short, long = min(chunk, most), min(3 * chunk, most)
    odd = [
        _SECRET.randrange(low, max(high, low + 1)) | 1 for low, high in ((2, short), (short, long))
    ]
    lengths = {1, *odd, *(edge + side for edge in edges for side in (-1, 1))}
    steps = {n: min(DECODE_STEPS, most - n) for n in lengths if 0 < n < most}
    longest = max(most - _SECRET.randint(DECODE_STEPS, 3 * DECODE_STEPS), 1)
    return sorted({**steps, longest: most - longest}.items())


def draw_scripts(bench: Bench, cases: Sequence[Case]) -> list[Script]:
    """Cut a request for each length from the cases' own text, each from a random place in it."""
    # A first token that all cases share is the model's BOS, without which some models are erratic.
    first = cases[0].tokens[:1] if len({case.tokens[0] for case in cases}) == 1 else ()
    text = [token for case in cases for token in case.tokens[len(first) :]]
    scripts = []
    for length, steps in draw_lengths(bench):
        start = _SECRET.randrange(len(text))
        tokens = (*first, *islice(cycle(text), start, start + length + steps - len(first)))
        scripts.append(Script(f"length-{length}", tokens[:length], tokens[length:]))
    return scripts
