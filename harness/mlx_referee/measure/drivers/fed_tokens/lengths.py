"""Draws requests at the lengths where runtimes go wrong, afresh for each run."""

import random
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

from mlx_referee.formats.golden import Case
from mlx_referee.formats.settings import CONTEXT_SETTINGS
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.drivers.fed_tokens.requests import FedRequest

CACHE_STEP = 256
"""mlx-lm's cache grows by this many tokens at a time."""
DECODE_STEPS = 3
_SECRET = random.SystemRandom()


class DrawnLength(NamedTuple):
    prompt_tokens: int
    fed_tokens: int


def sliding_window(bench: Bench) -> int | None:
    if bench.model_setting("use_sliding_window") == 0:
        return None
    return bench.model_setting("sliding_window", "sliding_window_size", "attention_chunk_size")


def reach(bench: Bench) -> int:
    """Return the most tokens that a runtime is ever fed. The last one that it gives is not."""
    context = bench.model_setting(*CONTEXT_SETTINGS)
    return min(bench.max_tokens, context or bench.max_tokens) - 1


def draw_lengths(bench: Bench) -> list[DrawnLength]:
    """Return them shortest first: one token, two odd ones, those around each edge, the most."""
    most = reach(bench)
    one_chunk = min(bench.chunk_tokens, most)
    three_chunks = min(3 * bench.chunk_tokens, most)
    lengths = {1, _odd_between(2, one_chunk), _odd_between(one_chunk, three_chunks)}
    for edge in (bench.chunk_tokens, CACHE_STEP, sliding_window(bench)):
        if edge:
            lengths |= {edge - 1, edge + 1}
    fed_after = {n: min(DECODE_STEPS, most - n) for n in lengths if 0 < n < most}
    longest = max(most - _SECRET.randint(DECODE_STEPS, 3 * DECODE_STEPS), 1)
    fed_after[longest] = most - longest
    return [DrawnLength(length, fed_after[length]) for length in sorted(fed_after)]


def _odd_between(low: int, high: int) -> int:
    return _SECRET.randrange(low, max(high, low + 1)) | 1


def draw_requests(bench: Bench, cases: Sequence[Case]) -> list[FedRequest]:
    """Cut a request for each length from the cases' own text, each from a random place in it."""
    # A first token that all cases share is the model's BOS, without which some models are erratic.
    first = cases[0].tokens[:1] if len({case.tokens[0] for case in cases}) == 1 else ()
    text = [token for case in cases for token in case.tokens[len(first) :]]
    requests = []
    for length, fed in draw_lengths(bench):
        start = _SECRET.randrange(len(text))
        tokens = (*first, *islice(cycle(text), start, start + length + fed - len(first)))
        requests.append(FedRequest(f"length-{length}", tokens[:length], tokens[length:]))
    return requests
