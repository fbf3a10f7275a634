"""Reads a generate challenge's texts, and checks that they are enough for its scenarios."""

from pathlib import Path

from mlx_referee.contest.tracks.runtimes.questions import hidden_question_faults
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import (
    PUBLIC_CONVERSATIONS,
    PUBLIC_GOLDEN,
    PUBLIC_TEXTS,
    Challenge,
)
from mlx_referee.formats.corpus import Corpus, read_material
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.private import CorpusBundle
from mlx_referee.formats.scenarios import Scenario

BYTES_A_TOKEN = 4
"""Roughly. Texts are checked with no model at hand, and a run that exhausts them starts over."""


def read_corpus(path: Path) -> Corpus:
    """Read a run's own copy at `path`, or in a challenge, the public texts that lie beside it."""
    if not path.match(PUBLIC_GOLDEN):
        return read_document(Corpus, path)
    source = path.parents[1]
    places = [source / PUBLIC_TEXTS, source / PUBLIC_CONVERSATIONS]
    found = [place for place in places if place.exists()]
    if not found:
        raise UsageError(
            f"{source / PUBLIC_TEXTS}: not found. Put texts there, or add {PUBLIC_CONVERSATIONS}."
        )
    return Corpus.of(read_material(found))


def data_faults(challenge: Challenge, public: Corpus, bundle: CorpusBundle | None) -> list[str]:
    """Public text must fill the longest prompt. Hidden text must last for a whole session."""
    if bundle is None:
        longest = max(max(scenario.shape.prompt_tokens) for scenario in challenge.scenario)
        return _shortage_faults(public, longest, "the longest prompt")
    scenarios = challenge.scenarios_for("official", on_gpu=challenge.worker.device != "cpu")
    needed = sum(_most_prompt_tokens(scenario) for scenario in scenarios)
    faults = _shortage_faults(bundle.corpus, needed, "a session")
    if not set(public.texts).isdisjoint(bundle.corpus.texts):
        faults.append("texts: a hidden text is also public.")
    if not set(public.conversations).isdisjoint(bundle.corpus.conversations):
        faults.append("conversations: a hidden conversation is also public.")
    return faults + hidden_question_faults(challenge, bundle.questions)


def _most_prompt_tokens(scenario: Scenario) -> int:
    """Return the most text that a scenario can take in one session."""
    shape = scenario.shape
    prompts = scenario.repeats * max(shape.concurrency) * max(shape.turns)
    return prompts * max(shape.prompt_tokens)


def _shortage_faults(corpus: Corpus, needed: int, purpose: str) -> list[str]:
    tokens = sum(len(text.encode()) for text in corpus.prose) // BYTES_A_TOKEN
    if tokens >= needed:
        return []
    return [f"texts: hold about {tokens:,} tokens, and {purpose} takes {needed:,}. Add more."]
