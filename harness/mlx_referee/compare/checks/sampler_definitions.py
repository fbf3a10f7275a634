"""Our own answer for every sampler, penalty and bias: its definition, in NumPy. Pure."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from mlx_referee.completions import EngineTraits, SamplerSettings

Scores = NDArray[np.float64]


def softmax(scores: Scores) -> Scores:
    weights: Scores = np.exp(scores - scores.max())
    return weights / np.sum(weights)


def penalised(
    logits: Scores, history: Sequence[int], settings: SamplerSettings, traits: EngineTraits
) -> Scores:
    """Apply the biases and penalties. `history` has the prompt, and all that was written."""

    def counts(context_size: int | None) -> NDArray[np.intp]:
        size = context_size or traits.penalty_context or len(history)
        return np.bincount(history[-size:], minlength=len(logits))

    scores = logits.copy()
    for name in traits.sampler_order:
        match name:
            case "logit_bias":
                for token, bias in settings.logit_bias:
                    scores[token] += bias
            case "repetition_penalty":
                penalty = settings.repetition_penalty
                lowered = np.where(scores < 0, scores * penalty, scores / penalty)
                scores = np.where(counts(settings.repetition_context_size), lowered, scores)
            case "presence_penalty":
                scores -= settings.presence_penalty * (counts(settings.presence_context_size) > 0)
            case "frequency_penalty":
                scores -= settings.frequency_penalty * counts(settings.frequency_context_size)
            case "no_repeat_ngram_size":
                scores[_ngram_endings(history, settings.no_repeat_ngram_size)] = -np.inf
            case "suppress_tokens":
                scores[list(settings.suppress_tokens)] = -np.inf
    return scores


def probabilities(scores: Scores, settings: SamplerSettings, traits: EngineTraits) -> Scores:
    """Return each token's chance, after the filters and the temperature."""
    if settings.temperature == 0:
        return np.asarray(np.eye(len(scores))[scores.argmax()])
    given = settings.given()
    steps = [name for name in traits.sampler_order if name in given]
    with_xtc = _filtered(scores, settings, steps)
    without_xtc = _filtered(scores, settings, [name for name in steps if name != "xtc_probability"])
    return settings.xtc_probability * with_xtc + (1 - settings.xtc_probability) * without_xtc


def _filtered(scores: Scores, settings: SamplerSettings, steps: Sequence[str]) -> Scores:
    for name in steps:
        if name == "temperature":
            scores = scores / settings.temperature
        elif name in _FILTERS:
            scores = np.where(_FILTERS[name](softmax(scores), settings), scores, -np.inf)
    return softmax(scores)


def _ngram_endings(history: Sequence[int], size: int) -> list[int]:
    """List the tokens that would repeat a run of so many tokens."""
    if size == 0:
        return []
    opening = list(history[len(history) - size + 1 :])
    runs = (list(history[start : start + size]) for start in range(len(history) - size + 1))
    return [run[-1] for run in runs if run[:-1] == opening]


def _among_the_best(chances: Scores, count: int) -> NDArray[np.bool_]:
    return np.isin(np.arange(len(chances)), np.argsort(-chances)[:count])


def _until_the_mass(chances: Scores, order: NDArray[np.intp], mass: float) -> NDArray[np.bool_]:
    """Keep the fewest tokens, in this order, whose chances reach the mass."""
    before = np.cumsum(chances[order]) - chances[order]
    return np.isin(np.arange(len(chances)), order[before < mass])


def _surprises(chances: Scores) -> Scores:
    return -np.log(np.maximum(chances, 1e-300))


def _top_k(chances: Scores, settings: SamplerSettings) -> NDArray[np.bool_]:
    return _among_the_best(chances, settings.top_k)


def _top_p(chances: Scores, settings: SamplerSettings) -> NDArray[np.bool_]:
    return _until_the_mass(chances, np.argsort(-chances), settings.top_p)


def _min_p(chances: Scores, settings: SamplerSettings) -> NDArray[np.bool_]:
    likely = chances >= settings.min_p * float(chances.max())
    return likely | _among_the_best(chances, settings.min_tokens_to_keep)


def _typical(chances: Scores, settings: SamplerSettings) -> NDArray[np.bool_]:
    entropy = chances @ _surprises(chances)
    order = np.argsort(np.abs(_surprises(chances) - entropy))
    return _until_the_mass(chances, order, settings.typical_p)


def _epsilon(chances: Scores, settings: SamplerSettings) -> NDArray[np.bool_]:
    return (chances >= settings.epsilon_cutoff) | _among_the_best(chances, 1)


def _eta(chances: Scores, settings: SamplerSettings) -> NDArray[np.bool_]:
    entropy = chances @ _surprises(chances)
    cutoff = min(settings.eta_cutoff, float(settings.eta_cutoff**0.5 * np.exp(-entropy)))
    return (chances >= cutoff) | _among_the_best(chances, 1)


def _xtc(chances: Scores, settings: SamplerSettings) -> NDArray[np.bool_]:
    """Of the tokens over the threshold, keep only the least likely, and the special ones."""
    least_over = float(chances[chances > settings.xtc_threshold].min(initial=1.0))
    return (chances <= least_over) | np.isin(np.arange(len(chances)), settings.xtc_special_tokens)


_FILTERS: dict[str, Callable[[Scores, SamplerSettings], NDArray[np.bool_]]] = {
    "top_k": _top_k,
    "top_p": _top_p,
    "min_p": _min_p,
    "typical_p": _typical,
    "epsilon_cutoff": _epsilon,
    "eta_cutoff": _eta,
    "xtc_probability": _xtc,
}
