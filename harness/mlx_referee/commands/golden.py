"""`referee golden`: record what the baseline does, or upgrade an mlxfast golden."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlx_referee.commands.baseline import baseline_arena
from mlx_referee.errors import DocumentError, UsageError
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, PUBLIC_QUESTIONS, Challenge, read_challenge
from mlx_referee.formats.documents import read_document, write_document
from mlx_referee.formats.golden import MlxfastGolden
from mlx_referee.formats.question_files import read_questions
from mlx_referee.formats.questions import Question, QuestionSet
from mlx_referee.progress import Progress
from mlx_referee.services.models import Checkpoint, get_checkpoint
from mlx_referee.storage.atomic import write_atomically
from mlx_referee.tracks import track_of
from mlx_referee.tracks.speed.calibration import calibrate_questions
from mlx_referee.tracks.speed.golden import upgrade_golden
from mlx_referee.tracks.track import AnyGolden, Arena, GoldenOrder


@dataclass(frozen=True)
class Order:
    texts: Sequence[Path] = ()
    upgrade: Path | None = None
    questions: Path | None = None
    out: Path | None = None
    cases: int = 2
    seed: int = 0


@dataclass(frozen=True)
class Material:
    """The order's files, read before any model is fetched so that a mistake shows at once."""

    order: Order
    texts: Mapping[str, str]
    old: MlxfastGolden | None
    question_file: Path | None
    questions: Sequence[Question]


def make(source: Path, order: Order, progress: Progress) -> None:
    challenge = read_challenge(source)
    material = read_material(challenge, source, order)
    checkpoint = get_checkpoint(challenge.model, source, progress)
    if material.old and (fault := _misfit(challenge, checkpoint, material.old)):
        raise DocumentError(order.upgrade, fault)
    with baseline_arena(challenge, source, progress, checkpoint) as arena:
        record(arena, source, material)


def read_material(challenge: Challenge, source: Path, order: Order) -> Material:
    """Unless the golden goes elsewhere, the public questions are calibrated along with it."""
    track, questions = track_of(challenge), order.questions
    if challenge.track != "speed" and (order.upgrade or questions):
        raise UsageError("--upgrade and --questions are for the speed track. Leave them out.")
    old = read_document(MlxfastGolden, order.upgrade) if order.upgrade else None
    texts = {} if old else track.read_texts(order.texts or [source / track.public_texts])
    if challenge.track == "speed" and not order.out and (source / PUBLIC_QUESTIONS).exists():
        questions = questions or source / PUBLIC_QUESTIONS
    return Material(
        order, texts, old, questions, read_questions(questions).cases if questions else ()
    )


def record(arena: Arena, source: Path, material: Material) -> None:
    order, asked, kept = material.order, material.questions, source / PUBLIC_QUESTIONS
    if material.old:
        golden = upgrade_golden(arena, material.old)
    else:
        wanted = GoldenOrder(material.texts, order.cases, order.cases, order.seed)
        golden = track_of(arena.challenge).make_golden(arena, wanted)
    calibrated = calibrate_questions(arena, asked) if asked else None
    if calibrated and material.question_file == kept and len(calibrated.cases) < len(asked):
        write_atomically(before := kept.with_suffix(".before.json"), kept.read_bytes())
        arena.progress.note(f"The questions that were left out are still in {before.name}.")
    write_document(order.out or source / PUBLIC_GOLDEN, golden)
    if calibrated:
        write_document(kept, calibrated)
    arena.progress.note(f"Recorded {contents(arena.challenge, golden, calibrated)}.")


def contents(challenge: Challenge, golden: AnyGolden, questions: QuestionSet | None) -> str:
    asked = f", and {len(questions.cases)} questions" if questions else ""
    return track_of(challenge).describe(golden) + asked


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
