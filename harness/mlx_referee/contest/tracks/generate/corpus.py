"""Reads a generate challenge's texts, and checks that they are enough for its scenarios."""

import math
from collections.abc import Sequence
from pathlib import Path

from mlx_referee.contest.tracks.runtimes.questions import hidden_question_faults
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import (
    FILE_NAME,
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
        held = _prose_tokens(public)
        if held >= longest:
            return []
        return [f"hold about {held:,} tokens, and the longest prompt takes {longest:,}. Add more."]
    faults = []
    if shortage := _session_shortage(challenge, bundle.corpus):
        faults.append(f"texts: {shortage}")
    if not set(public.texts).isdisjoint(bundle.corpus.texts):
        faults.append("texts: a hidden text is also public.")
    if not set(public.conversations).isdisjoint(bundle.corpus.conversations):
        faults.append("conversations: a hidden conversation is also public.")
    return faults + hidden_question_faults(challenge, bundle.questions)


def require_a_sessions_text(challenge: Challenge, hidden: Corpus) -> None:
    """Refuse hidden texts that are too short, with each remedy that would work."""
    shortage = _session_shortage(challenge, hidden)
    if shortage is None:
        return
    remedy = "Name more with --texts."
    repeats = _prose_tokens(hidden) // _session_prompt_tokens(challenge.scenario)
    if repeats:
        remedy += (
            f' Or in {FILE_NAME}, set worker.device = "cpu" if no GPU will make official runs, or'
            f" else workload.gpu_repeats = {repeats}, which checks fewer tokens."
        )
    raise UsageError(f"The hidden texts {shortage} {remedy}")


def _session_shortage(challenge: Challenge, hidden: Corpus) -> str | None:
    """Finish a sentence about the hidden texts, if they would not last for an official session."""
    scenarios = challenge.scenarios_for("official", on_gpu=challenge.worker.device != "cpu")
    needed = _session_prompt_tokens(scenarios)
    held = _prose_tokens(hidden)
    if held >= needed:
        return None
    text = f"hold about {held:,} tokens, and an official session can take {needed:,}."
    on_cpu = _session_prompt_tokens(challenge.scenario)
    if needed > on_cpu:
        text += f" That assumes a GPU, where a session is {needed // on_cpu} times as long."
    if hidden.texts and hidden.conversations:
        text += " Conversations do not count beside prose."
    missing_kb = math.ceil((needed - held) * BYTES_A_TOKEN / 1000)
    return f"{text} They need about {missing_kb:,} kB more."


def _session_prompt_tokens(scenarios: Sequence[Scenario]) -> int:
    """Return the most text that one session can take."""
    tokens = 0
    for scenario in scenarios:
        shape = scenario.shape
        prompts = scenario.repeats * shape.concurrency.most * shape.turns.most
        tokens += prompts * shape.prompt_tokens.most
    return tokens


def _prose_tokens(corpus: Corpus) -> int:
    return sum(len(text.encode()) for text in corpus.prose) // BYTES_A_TOKEN
