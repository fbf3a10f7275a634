"""Reads a generate challenge's texts, and checks that they are enough for its scenarios."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.questions import hidden_question_faults
from mlx_referee.contest.tracks.track import RecordingPlan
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
from mlx_referee.formats.questions import ANSWER_TOKENS
from mlx_referee.formats.records import Records
from mlx_referee.formats.scenarios import Scenario

BYTES_A_TOKEN = 4
"""Roughly. Texts are checked with no model at hand, and a run that exhausts them starts over."""


def read_corpus(path: Path) -> Corpus:
    """Read a run's own copy at `path`, or in a challenge, the public texts that lie beside it."""
    if not path.match(PUBLIC_GOLDEN):
        return read_document(Corpus, path)
    places = [path.parents[1] / name for name in (PUBLIC_TEXTS, PUBLIC_CONVERSATIONS)]
    if not (found := [place for place in places if place.exists()]):
        raise UsageError(f"{places[0]}: not found. Put texts there, or add {PUBLIC_CONVERSATIONS}.")
    return Corpus.of(read_material(found))


def record(context: RunContext, options: RecordingPlan) -> Corpus:
    return Corpus.of(options.texts)


def plan_hidden(challenge: Challenge, texts: Mapping[str, str], cases: int | None) -> RecordingPlan:
    if cases is not None:
        raise UsageError("--cases: the generate track records no cases. Leave it out.")
    return RecordingPlan(texts, 0, 0, hidden=True)


def data_faults(challenge: Challenge, public: Corpus, bundle: CorpusBundle | None) -> list[str]:
    """Public text must fill the longest prompt. Hidden text must last for a whole session."""
    if bundle is None:
        longest = max(scenario.shape.prompt_tokens[1] for scenario in challenge.scenario)
        return _too_little(public, longest, "the longest prompt")
    scenarios = challenge.scenarios_for("official", on_gpu=challenge.worker.device != "cpu")
    faults = _too_little(bundle.corpus, sum(map(_most_text, scenarios)), "a session")
    if not set(public.texts).isdisjoint(bundle.corpus.texts):
        faults.append("texts: a hidden text is also public.")
    if not set(public.conversations).isdisjoint(bundle.corpus.conversations):
        faults.append("conversations: a hidden conversation is also public.")
    return faults + hidden_question_faults(challenge, bundle.questions)


def _most_text(scenario: Scenario) -> int:
    shape = scenario.shape
    return scenario.repeats * shape.concurrency[1] * shape.turns[1] * shape.prompt_tokens[1]


def _too_little(corpus: Corpus, needed: int, purpose: str) -> list[str]:
    tokens = sum(len(text.encode()) for text in corpus.prose) // BYTES_A_TOKEN
    if tokens >= needed:
        return []
    return [f"texts: hold about {tokens:,} tokens, and {purpose} takes {needed:,}. Add more."]


def coverage_faults(records: Records, public: Corpus, bundle: CorpusBundle | None) -> list[str]:
    gate = records.benchmark.public_gate if records.benchmark else None
    short = gate and gate.passed and gate.case_count < len(records.setup.challenge.scenario)
    return ["The public gate did not try every scenario."] if short else []


def fit_lengths(challenge: Challenge, context_tokens: int) -> dict[str, Any]:
    room = max(context_tokens - ANSWER_TOKENS, 1)
    scenarios = []
    for scenario in challenge.scenario:
        shape, changes = scenario.shape, {}
        if (share := context_tokens / shape.max_tokens) < 1:
            changes = {
                key: [max(int(end * share), 2) for end in getattr(shape, key)]
                for key in ("prompt_tokens", "output_tokens")
            }
        scenarios.append(changes)
    question_tokens = min(challenge.workload.question_tokens, room)
    return {"workload": {"question_tokens": question_tokens}, "scenario": scenarios}
