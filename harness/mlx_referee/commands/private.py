"""`referee private`: build, check and upload the hidden bundle, then pin it."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tomlkit

from mlx_referee.commands.baseline import baseline_arena
from mlx_referee.commands.golden import contents
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import (
    FILE_NAME,
    PUBLIC_GOLDEN,
    PUBLIC_QUESTIONS,
    PUBLIC_TEXTS,
    Challenge,
    read_challenge,
)
from mlx_referee.formats.corpus import read_texts
from mlx_referee.formats.documents import encode
from mlx_referee.formats.golden import read_golden
from mlx_referee.formats.private import Bundle, bundle_name
from mlx_referee.formats.question_files import read_questions
from mlx_referee.formats.questions import Question
from mlx_referee.formats.text import read_text
from mlx_referee.jobs.hidden import check_bundle, parse_bundle, pinned_digest
from mlx_referee.progress import Progress
from mlx_referee.services.models import get_checkpoint
from mlx_referee.services.store import FolderStore, Store, fetch_bundle, open_store
from mlx_referee.storage.atomic import write_atomically
from mlx_referee.tracks import track_of
from mlx_referee.tracks.speed.calibration import calibrate_questions
from mlx_referee.tracks.speed.runtime import fed_tokens
from mlx_referee.tracks.tokenizer import open_tokenizer
from mlx_referee.tracks.track import GoldenOrder

SHARED_WORDS = 20
"""A hidden text that shares this many words in a row with a public one is not hidden."""


def build(
    source: Path,
    location: str,
    texts: Sequence[Path],
    questions_file: Path | None,
    cases: int | None,
    progress: Progress,
) -> None:
    """The pin changes last, so a failure at any point leaves the challenge on its old bundle."""
    challenge, corpus = read_challenge(source), read_texts(texts)
    questions = read_questions(questions_file).cases if questions_file else ()
    plan = challenge.official
    if cases is not None and cases < plan.sessions:
        raise UsageError(f"--cases {cases}: {plan.sessions} sessions need {plan.sessions} or more.")
    _refuse_published(source, corpus, questions)
    store = _reachable_store(location, source)

    checkpoint = get_checkpoint(challenge.model, source, progress)
    order = GoldenOrder(
        corpus, cases or 2 * plan.sessions, min_prompts=plan.sessions * plan.prefills
    )
    with baseline_arena(challenge, source, checkpoint, progress) as arena:
        golden = track_of(challenge).make_golden(arena, checkpoint.sha256, order)
        with open_tokenizer(arena) as tokenizer:
            spelled = tokenizer.decode([[*c.prompt_tokens, *fed_tokens(c)] for c in golden.cases])
        calibrated = calibrate_questions(arena, checkpoint.sha256, questions) if questions else None
    if calibrated is None:
        progress.warn("Without --questions, official runs skip the first-token and semantic gates.")

    content = encode(Bundle(golden=golden, texts=tuple(spelled), questions=calibrated))
    if len(content) > Bundle.MAX_BYTES:
        raise UsageError(f"The bundle is over {Bundle.MAX_BYTES:,} bytes. Use fewer cases.")
    check_bundle(challenge, parse_bundle(content), checkpoint.sha256)
    progress.stage("Storing the bundle")
    digest = hashlib.sha256(content).hexdigest()
    store.put(bundle_name(digest), content)
    _describe(challenge, store, digest, checkpoint.sha256, progress)
    _pin(source / FILE_NAME, digest)
    progress.note(f"{FILE_NAME} now pins it. Commit that change.")


def check(source: Path, location: str, progress: Progress) -> None:
    challenge = read_challenge(source)
    model = read_golden(source / PUBLIC_GOLDEN).model_sha256
    _describe(challenge, open_store(location), pinned_digest(challenge, source), model, progress)


def _describe(
    challenge: Challenge, store: Store, digest: str, model: str, progress: Progress
) -> None:
    """Reads the bundle back as a run would."""
    bundle = parse_bundle(fetch_bundle(store, digest))
    check_bundle(challenge, bundle, model)
    progress.note(f"Bundle {digest} is intact, with {contents(bundle.golden, bundle.questions)}.")


def _reachable_store(location: str, source: Path) -> Store:
    """Fails now rather than after minutes of recording."""
    store = open_store(location)
    if isinstance(store, FolderStore) and store.folder.resolve().is_relative_to(source.resolve()):
        raise UsageError(
            f"{location}: is inside the challenge, which is public. Name a folder outside."
        )
    store.reach()
    return store


def _refuse_published(source: Path, corpus: dict[str, str], questions: Sequence[Question]) -> None:
    published = read_texts([source / PUBLIC_TEXTS]) if (source / PUBLIC_TEXTS).is_dir() else {}
    known = {run for text in published.values() for run in _word_runs(text)}
    for name, text in corpus.items():
        if not known.isdisjoint(_word_runs(text)):
            raise UsageError(f"The text {name!a} overlaps {PUBLIC_TEXTS}. Use unpublished texts.")
    if (source / PUBLIC_QUESTIONS).exists():
        public = {question.prompt for question in read_questions(source / PUBLIC_QUESTIONS).cases}
        if repeated := [question.id for question in questions if question.prompt in public]:
            raise UsageError(f"Question {repeated[0]!a} is also in {PUBLIC_QUESTIONS}. Remove it.")


def _word_runs(text: str) -> Iterator[tuple[str, ...]]:
    words = text.split()
    return zip(*(words[offset:] for offset in range(SHARED_WORDS)), strict=False)


def _pin(path: Path, digest: str) -> None:
    settings: Any = tomlkit.parse(read_text(path, Challenge.MAX_BYTES))
    settings.setdefault("private", tomlkit.table())["sha256"] = digest
    write_atomically(path, tomlkit.dumps(settings).encode())
