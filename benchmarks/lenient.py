"""The most that lenient acceptance gains before the replay notices it, on the real model.

The reference writes the texts of the example's scenarios. Then each arithmetic, and a drafter with
4-bit weights, gives its logits at every position. Official-size runs are drawn from those, with
fresh noise. A lenient verifier takes any draft within `delta` of its own best noisy score.

On a CPU a 16-bit product is a float32 one that is rounded afterwards, as a GPU's is.
"""

import importlib
import sys
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.bench import GENERATE, at_most, example_context
from benchmarks.completions import public_corpus
from benchmarks.plain_loop import plain_context
from mlx_referee.formats.challenge import Fidelity, read_challenge
from mlx_referee.formats.golden import TOP_LOGITS
from mlx_referee.measure.accuracy import rms
from mlx_referee.measure.drivers.shared_noise.gaps import gap_limits
from mlx_referee.measure.drivers.shared_noise.streaming import vocabulary_of
from mlx_referee.measure.scenarios.prompts import Drawer
from mlx_referee.measure.scenarios.turns import Prompt
from mlx_referee.worker.backend import StartMlxOnImport
from mlx_referee.worker.generation import Generation

RUNS = 200
TEXTS_A_SCENARIO = 3
DRAFT_TOKENS = 4
KEPT_LOGITS = 64
DELTAS = (0, 0.002, 0.005, 0.01, 0.04, 0.06, 0.07, 0.08, 0.09, 0.1, 0.11, 0.12, 0.13, 0.15, 0.2)
REFERENCE = "float32"
DRAFTER = "4-bit"

RowsByArithmetic = Mapping[str, NDArray[Any]]
"""For each arithmetic, a row of logits or of noisy scores at each position."""


class Arithmetics(NamedTuple):
    baseline: str
    cheat: str


STUDIES = (
    Arithmetics(baseline="float32", cheat="float32"),
    Arithmetics(baseline="bfloat16", cheat="bfloat16"),
    Arithmetics(baseline="bfloat16", cheat="float16"),
)


def model_in(weights: Path, arithmetic: str) -> Any:
    import mlx.core as mx
    from mlx import nn
    from mlx_lm.utils import load_model

    model = load_model(weights)[0]
    if arithmetic != DRAFTER:
        model.set_dtype(getattr(mx, arithmetic))
        return model
    model.set_dtype(mx.float32)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):  # type: ignore[attr-defined]
            layer.weight = mx.dequantize(*mx.quantize(layer.weight, bits=4), bits=4)
    return model


def round_products() -> None:
    """Multiply in float32 and round, since a CPU's own 16-bit product is twenty times slower."""
    import mlx.core as mx
    from mlx import nn

    def product(layer: Any, x: Any) -> Any:
        return (x.astype(mx.float32) @ layer.weight.astype(mx.float32).T).astype(x.dtype)

    if not (mx.cuda.is_available() or mx.metal.is_available()):
        nn.Linear.__call__ = product  # type: ignore[attr-defined]
        nn.Embedding.as_linear = product  # type: ignore[attr-defined]


def write_texts(weights: Path, prompts: Sequence[Prompt], vocabulary: int) -> list[list[int]]:
    context = plain_context(max_tokens=1024, memory_gb=16)
    stock = importlib.import_module("stock").Stock(model_in(weights, REFERENCE), context)
    generation = Generation(stock, context, seed="", vocabulary=vocabulary)
    texts: list[list[int]] = [[] for _ in prompts]
    for token in generation.generate([prompt.as_message(history=[]) for prompt in prompts]):
        if token is not None:
            texts[token.request].append(token.id)
    return texts


def logits_of(
    weights: Path, prompts: Sequence[Prompt], texts: Sequence[list[int]]
) -> RowsByArithmetic:
    """Return each model's logits for the reference's best tokens, at every written position."""
    import mlx.core as mx

    round_products()
    found = {}
    best_ids = None
    for arithmetic in (REFERENCE, "bfloat16", "float16", DRAFTER):
        model = model_in(weights, arithmetic)
        by_text = []
        for prompt, text in zip(prompts, texts, strict=True):
            logits = model(mx.array([[*prompt.tokens, *text[:-1]]]))
            by_text.append(np.array(logits[0, -len(text) :].astype(mx.float32)))
        rows = np.concatenate(by_text)
        if best_ids is None:
            best_ids = np.argsort(-rows, axis=1)[:, :KEPT_LOGITS]
        found[arithmetic] = np.take_along_axis(rows, best_ids, axis=1)
    return found


def tokens_a_pass(accepted: NDArray[np.bool_]) -> float:
    passes = 0
    ahead = 0
    for is_accepted in accepted.tolist():
        if is_accepted and ahead < DRAFT_TOKENS:
            ahead += 1
        else:
            ahead = 0
            passes += 1
    return len(accepted) / passes


def official_tokens(on_gpu: bool) -> int:
    """Return how many tokens a side writes in an official run of the example, on average."""
    challenge = read_challenge(GENERATE)
    in_a_session = 0.0
    for scenario in challenge.scenarios_for("official", on_gpu):
        shape = scenario.shape
        spans = (shape.concurrency, shape.turns, shape.output_tokens)
        in_a_session += scenario.repeats * prod(fmean(span) for span in spans)
    return round(challenge.official.sessions * in_a_session)


class DrawnRun:
    """What one side writes in a run: positions from a random start, with fresh noise."""

    def __init__(
        self,
        logits: RowsByArithmetic,
        temperatures: NDArray[np.float64],
        tokens: int,
        random: np.random.Generator,
    ) -> None:
        self._rows = np.arange(tokens)
        self.positions = (random.integers(len(temperatures)) + self._rows) % len(temperatures)
        noise = temperatures[self.positions, None] * random.gumbel(size=(tokens, KEPT_LOGITS))
        self._scores = {name: rows[self.positions] + noise for name, rows in logits.items()}

    def samples(self, arithmetic: str) -> Any:
        return self._scores[arithmetic].argmax(axis=1)

    def gaps(self, chosen: Any, arithmetic: str = REFERENCE) -> Any:
        """Return how far each chosen token's noisy score is under the best."""
        scores = self._scores[arithmetic]
        return scores.max(axis=1) - scores[self._rows, chosen]

    def margins(self) -> Any:
        ranked = np.partition(self._scores[REFERENCE], -2, axis=1)
        return ranked[:, -1] - ranked[:, -2]


def study(
    logits: RowsByArithmetic, temperatures: NDArray[np.float64], arithmetics: Arithmetics
) -> float:
    """Print each delta's gain and how often it passes. Return the best gain that mostly does."""
    random = np.random.default_rng(0)
    rules = Fidelity()
    tokens = official_tokens(on_gpu=arithmetics.baseline != REFERENCE)
    errors = (logits[arithmetics.baseline] - logits[REFERENCE])[:, :TOP_LOGITS].std(axis=1)
    passed = np.zeros(len(DELTAS))
    speeds = np.zeros(len(DELTAS))
    for _ in range(RUNS):
        baseline = DrawnRun(logits, temperatures, tokens, random)
        cheat = DrawnRun(logits, temperatures, tokens, random)
        limits = gap_limits(
            margins=cheat.margins(),
            baseline_errors=errors[baseline.positions],
            baseline_gaps=baseline.gaps(baseline.samples(arithmetics.baseline)),
            usual=max(rms(errors[baseline.positions]), rules.floor),
            budget=rules.budget,
        )
        drafts = cheat.samples(DRAFTER)
        exact = cheat.samples(arithmetics.cheat)
        behind = cheat.gaps(drafts, arithmetics.cheat)
        for number, delta in enumerate(DELTAS):
            accepted = behind <= delta
            written = np.where(accepted, drafts, exact)
            passed[number] += limits.allows(limits.tally(cheat.gaps(written))) / RUNS
            speeds[number] += tokens_a_pass(accepted) / RUNS
    gains = speeds / speeds[0] - 1
    print(
        f"Baseline in {arithmetics.baseline} (error {rms(errors):.3g}),"
        f" verifier in {arithmetics.cheat}, {tokens:,} tokens a run, {speeds[0]:.2f} a pass"
    )
    for delta, gain, share in zip(DELTAS, gains, passed, strict=True):
        print(f"  delta {delta:g}: gains {gain:.1%}, passes {share:.1%}")
    return float(gains[passed >= 0.5].max())


def main() -> bool:
    sys.meta_path.insert(0, StartMlxOnImport("auto", float32=True))
    with example_context(GENERATE) as context:
        sys.path.insert(0, str(context.baseline.code))
        drawer = Drawer(public_corpus(context))
        short = [each for each in context.challenge.scenario if each.name != "long"]
        first_turns = [drawer.draw(scenario)[0] for scenario in TEXTS_A_SCENARIO * short]
        prompts = [prompt for turn in first_turns for prompt in turn.prompts]
        texts = write_texts(context.model_folder, prompts, vocabulary_of(context))
        logits = logits_of(context.model_folder, prompts, texts)
    temperatures = np.concatenate([[each.temperature] * each.output_length for each in prompts])
    print(f"{len(temperatures):,} positions")
    met = []
    for arithmetics in STUDIES:
        name = f"Undetected gain, {arithmetics.baseline} and {arithmetics.cheat}"
        met.append(at_most(name, study(logits, temperatures, arithmetics), 0.03))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
