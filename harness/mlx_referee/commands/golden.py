"""`referee golden`: record what the baseline does, or upgrade an mlxfast golden."""

from collections.abc import Sequence
from pathlib import Path

from mlx_referee.commands.baseline import baseline_arena
from mlx_referee.formats.challenge import (
    PUBLIC_GOLDEN,
    PUBLIC_QUESTIONS,
    PUBLIC_TEXTS,
    Challenge,
    read_challenge,
)
from mlx_referee.formats.corpus import read_texts
from mlx_referee.formats.documents import DocumentError, read_document, write_document
from mlx_referee.formats.golden import Golden, MlxfastGolden
from mlx_referee.formats.question_files import read_questions
from mlx_referee.formats.questions import QuestionSet
from mlx_referee.progress import Progress
from mlx_referee.services.models import Checkpoint, get_checkpoint
from mlx_referee.storage.atomic import write_atomically
from mlx_referee.tracks import track_of
from mlx_referee.tracks.speed.calibration import calibrate_questions
from mlx_referee.tracks.speed.golden import upgrade_golden
from mlx_referee.tracks.track import GoldenOrder

DEFAULT_CASES = 2


def make(
    source: Path,
    progress: Progress,
    *,
    texts: Sequence[Path] = (),
    upgrade: Path | None = None,
    questions: Path | None = None,
    out: Path | None = None,
    cases: int = DEFAULT_CASES,
    seed: int = 0,
) -> None:
    """Unless the golden goes elsewhere, the public questions are calibrated along with it."""
    challenge = read_challenge(source)
    old = read_document(MlxfastGolden, upgrade) if upgrade else None
    corpus = {} if old else read_texts(texts or [source / PUBLIC_TEXTS])
    if questions is None and out is None and (source / PUBLIC_QUESTIONS).exists():
        questions = source / PUBLIC_QUESTIONS
    asked = read_questions(questions).cases if questions else ()
    checkpoint = get_checkpoint(challenge.model, source, progress)
    if old and (fault := _misfit(challenge, checkpoint, old)):
        raise DocumentError(upgrade, fault)

    with baseline_arena(challenge, source, checkpoint, progress) as arena:
        if old:
            golden = upgrade_golden(arena, checkpoint.sha256, old)
        else:
            order = GoldenOrder(corpus, cases, min_prompts=cases, seed=seed)
            golden = track_of(challenge).make_golden(arena, checkpoint.sha256, order)
        calibrated = calibrate_questions(arena, checkpoint.sha256, asked) if asked else None
    if calibrated and questions == source / PUBLIC_QUESTIONS and len(calibrated.cases) < len(asked):
        kept = questions.with_suffix(".before.json")
        write_atomically(kept, questions.read_bytes())
        progress.note(f"The questions that were left out are still in {kept.name}.")
    write_document(out or source / PUBLIC_GOLDEN, golden)
    if calibrated:
        write_document(source / PUBLIC_QUESTIONS, calibrated)
    progress.note(f"Recorded {contents(golden, calibrated)}.")


def contents(golden: Golden, questions: QuestionSet | None) -> str:
    full = sum(len(case.steps) > 1 for case in golden.cases)
    asked = len(questions.cases) if questions else 0
    return f"{full} full and {len(golden.cases) - full} prefill-only cases, and {asked} questions"


def _misfit(challenge: Challenge, checkpoint: Checkpoint, old: MlxfastGolden) -> str | None:
    vocabulary, seen = checkpoint.setting("vocab_size"), set()
    for number, case in enumerate(old.cases):
        key, length = f"cases[{number}]", len(case.prompt_tokens)
        if length != challenge.workload.prompt_tokens:
            return f"{key}.prompt_tokens: has {length} tokens. Set workload.prompt_tokens to that."
        if case.prompt_tokens in seen:
            return f"{key}.prompt_tokens: repeats an earlier case's prompt. Remove the case."
        if vocabulary and max(case.prompt_tokens + case.expected_tokens) >= vocabulary:
            return f"{key}: has a token beyond the vocabulary. Check that it is for this model."
        seen.add(case.prompt_tokens)
    longest = max(len(case.expected_tokens) for case in old.cases)
    if longest != challenge.golden_steps:
        return f"cases: the longest has {longest} steps. Make that the largest decode_tokens."
    return None
