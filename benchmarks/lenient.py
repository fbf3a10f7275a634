"""The most that lenient acceptance gains before the replay notices it, on the real model.

The reference writes the texts of the example's scenarios. Then each arithmetic, and a drafter with
4-bit weights, gives its logits at every position. Official-size runs are drawn from those, with
fresh noise. A lenient verifier takes any draft within `delta` of its own best noisy score.

On a CPU a 16-bit product is a float32 one that is rounded afterwards, as a GPU's is.
"""

import importlib
import sys
import tempfile
from collections.abc import Sequence
from math import prod
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.bench import at_most
from benchmarks.generate import EXAMPLE, example_context
from mlx_referee import Context
from mlx_referee.contest.tracks.generate.corpus import read_corpus
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, Fidelity, read_challenge
from mlx_referee.measure.accuracy import rms
from mlx_referee.measure.drivers.shared_noise.gaps import gap_limits
from mlx_referee.measure.drivers.shared_noise.prompts import (
    Drawer,
    Prompt,
    tokenize_corpora,
    vocabulary_of,
)
from mlx_referee.worker.backend import StartMlxOnImport
from mlx_referee.worker.generation import Generation

RUNS, DEPTH, CANDIDATES = 200, 4, 64
DELTAS = (0, 0.002, 0.005, 0.01, 0.04, 0.06, 0.07, 0.08, 0.09, 0.1, 0.11, 0.12, 0.13, 0.15, 0.2)


def model_in(weights: Path, kind: str) -> Any:
    import mlx.core as mx
    from mlx import nn
    from mlx_lm.utils import load_model

    model = load_model(weights)[0]
    model.set_dtype(mx.float32 if kind == "4-bit" else getattr(mx, kind))
    for layer in model.modules():
        if kind == "4-bit" and isinstance(layer, nn.Linear):  # type: ignore[attr-defined]
            layer.weight = mx.dequantize(*mx.quantize(layer.weight, bits=4), bits=4)
    return model


def round_products() -> None:
    """A CPU's own 16-bit product is twenty times slower."""
    import mlx.core as mx
    from mlx import nn

    def product(layer: Any, x: Any) -> Any:
        return (x.astype(mx.float32) @ layer.weight.astype(mx.float32).T).astype(x.dtype)

    if not (mx.cuda.is_available() or mx.metal.is_available()):
        nn.Linear.__call__ = nn.Embedding.as_linear = product  # type: ignore[attr-defined]


def logits_of(weights: Path, prompts: Sequence[Prompt], vocabulary: int) -> dict[str, Any]:
    """Return each model's logits for the reference's best tokens, at every written position."""
    import mlx.core as mx

    context = Context(16 * 10**9, 1024, 128, Path(tempfile.gettempdir()))
    stock = importlib.import_module("stock").Stock(model_in(weights, "float32"), context)
    texts: list[list[int]] = [[] for _ in prompts]
    orders = [prompt.order([]) for prompt in prompts]
    for token in filter(None, Generation(stock, context, "", vocabulary).generate(orders)):
        texts[token.request].append(token.id)
    round_products()
    found, best = {}, None
    for kind in ("float32", "bfloat16", "float16", "4-bit"):
        model = model_in(weights, kind)
        rows = np.concatenate(
            [
                np.array(
                    model(mx.array([[*p.tokens, *text[:-1]]]))[0, -len(text) :].astype(mx.float32)
                )
                for p, text in zip(prompts, texts, strict=True)
            ]
        )
        best = np.argsort(-rows, axis=1)[:, :CANDIDATES] if best is None else best
        found[kind] = np.take_along_axis(rows, best, axis=1)
    return found


def tokens_a_pass(accepted: Any) -> float:
    passes = ahead = 0
    for right in accepted.tolist():
        ahead = ahead + 1 if right and ahead < DEPTH else 0
        passes += ahead == 0
    return len(accepted) / passes


def official_tokens(on_gpu: bool) -> int:
    """How many tokens a side writes in an official run of the example, on average."""
    rules = read_challenge(EXAMPLE)
    session = 0.0
    for each in rules.scenarios_for("official", on_gpu):
        ranges = (each.shape.concurrency, each.shape.turns, each.shape.output_tokens)
        session += each.repeats * prod(map(fmean, ranges))
    return round(rules.official.sessions * session)


def study(logits: dict[str, Any], temperatures: Any, baseline: str, cheat: str) -> float:
    """Print each delta's gain and how often it passes. Return the best gain that mostly does."""
    random, rules = np.random.default_rng(0), Fidelity()
    errors = (logits[baseline] - logits["float32"])[:, :8].std(axis=1)
    passed, speeds = np.zeros(len(DELTAS)), np.zeros(len(DELTAS))
    each = np.arange(official_tokens(on_gpu=baseline != "float32"))

    def draw() -> tuple[Any, dict[str, Any]]:
        at = (random.integers(len(errors)) + each) % len(errors)
        noise = temperatures[at, None] * random.gumbel(size=(len(each), CANDIDATES))
        return at, {kind: rows[at] + noise for kind, rows in logits.items()}

    def gaps(scores: dict[str, Any], chosen: Any) -> Any:
        return scores["float32"].max(axis=1) - scores["float32"][each, chosen]

    for _ in range(RUNS):
        (at, theirs), (_, scores) = draw(), draw()
        second, first = np.partition(scores["float32"], -2, axis=1)[:, -2:].T
        own = gaps(theirs, theirs[baseline].argmax(axis=1))
        limits = gap_limits(
            first - second, errors[at], own, max(rms(errors[at]), rules.floor), rules.budget
        )
        draft, exact = (scores[kind].argmax(axis=1) for kind in ("4-bit", cheat))
        behind = scores[cheat][each, exact] - scores[cheat][each, draft]
        for number, delta in enumerate(DELTAS):
            count, total = limits.tally(gaps(scores, np.where(behind <= delta, draft, exact)))
            passed[number] += (count <= limits.count and total <= limits.total) / RUNS
            speeds[number] += tokens_a_pass(behind <= delta) / RUNS
    gains = speeds / speeds[0] - 1
    print(
        f"Baseline in {baseline} (error {rms(errors):.3g}), verifier in {cheat},"
        f" {len(each):,} tokens a run, {speeds[0]:.2f} a pass"
    )
    for delta, gain, share in zip(DELTAS, gains, passed, strict=True):
        print(f"  delta {delta:g}: gains {gain:.1%}, passes {share:.1%}")
    return float(gains[passed >= 0.5].max())


def main() -> bool:
    sys.meta_path.insert(0, StartMlxOnImport("auto", float32=True))
    with example_context() as context:
        sys.path.insert(0, str(context.baseline.code))
        drawer = Drawer(tokenize_corpora(context, read_corpus(EXAMPLE / PUBLIC_GOLDEN))[0])
        short = [each for each in context.challenge.scenario if each.name != "long"]
        prompts = [p for each in 3 * short for p in drawer.exchange(each).turns[0]]
        logits = logits_of(context.reference, prompts, vocabulary_of(context))
    temperatures = np.concatenate([[p.temperature] * len(p.offsets) for p in prompts])
    print(f"{len(temperatures):,} positions")
    cases = (("float32", "float32"), ("bfloat16", "bfloat16"), ("bfloat16", "float16"))
    gains = [study(logits, temperatures, *case) for case in cases]
    met = [
        at_most(f"Undetected gain, {' and '.join(case)}", gain, 0.03)
        for case, gain in zip(cases, gains, strict=True)
    ]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
