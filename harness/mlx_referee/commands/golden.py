"""`referee golden`: record what the baseline does, or upgrade an mlxfast golden."""

from collections.abc import Sequence
from pathlib import Path

from mlx_referee.commands.baseline import baseline_arena
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, Challenge, read_challenge
from mlx_referee.formats.corpus import read_texts
from mlx_referee.formats.documents import DocumentError, read_document, write_document
from mlx_referee.formats.golden import Golden, MlxfastGolden
from mlx_referee.progress import Progress
from mlx_referee.services.models import Checkpoint, get_checkpoint
from mlx_referee.tracks import track_of
from mlx_referee.tracks.speed.golden import upgrade_golden

PUBLIC_TEXTS = "public/texts"
DEFAULT_CASES = 2


def make(
    source: Path,
    progress: Progress,
    texts: Sequence[Path] = (),
    out: Path | None = None,
    cases: int = DEFAULT_CASES,
    seed: int = 0,
) -> None:
    challenge = read_challenge(source)
    corpus = read_texts(texts or [source / PUBLIC_TEXTS])
    checkpoint = get_checkpoint(challenge.model, source, progress)
    with baseline_arena(challenge, source, checkpoint, progress) as arena:
        golden = track_of(challenge).make_golden(arena, checkpoint.sha256, corpus, cases, seed)
    _save(golden, out or source / PUBLIC_GOLDEN, progress)


def upgrade(source: Path, file: Path, out: Path | None, progress: Progress) -> None:
    challenge = read_challenge(source)
    old = read_document(MlxfastGolden, file)
    checkpoint = get_checkpoint(challenge.model, source, progress)
    if fault := _misfit(challenge, checkpoint, old):
        raise DocumentError(file, fault)
    with baseline_arena(challenge, source, checkpoint, progress) as arena:
        golden = upgrade_golden(arena, checkpoint.sha256, old)
    _save(golden, out or source / PUBLIC_GOLDEN, progress)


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


def _save(golden: Golden, path: Path, progress: Progress) -> None:
    write_document(path, golden)
    full = sum(len(case.steps) > 1 for case in golden.cases)
    progress.note(f"The golden has {full} full and {len(golden.cases) - full} prefill-only cases.")
