"""`referee golden`: record what the baseline does, or upgrade an mlxfast golden."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mlx_referee.contest.checkpoint import challenge_checkpoint
from mlx_referee.contest.commands.baseline import baseline_context
from mlx_referee.contest.commands.options import RecordOptions
from mlx_referee.contest.commands.public_texts import keep_texts, without_shared
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.tracks.context import AnyGolden, RunContext
from mlx_referee.contest.tracks.runtimes.questions import calibrate_questions
from mlx_referee.contest.tracks.speed.golden import import_golden
from mlx_referee.contest.tracks.track import RecordingPlan
from mlx_referee.errors import DocumentError, UsageError
from mlx_referee.formats.challenge import (
    PUBLIC_GOLDEN,
    PUBLIC_QUESTIONS,
    Challenge,
    read_challenge_to_run,
)
from mlx_referee.formats.documents import encode_checked, read_document, write_document
from mlx_referee.formats.golden import MlxfastGolden
from mlx_referee.formats.question_files import read_questions
from mlx_referee.formats.questions import Question, QuestionSet
from mlx_referee.models.checkpoints import Checkpoint
from mlx_referee.progress import Progress
from mlx_referee.storage.files import write_atomically

FULL_CASES = 2


@dataclass(frozen=True)
class Material:
    """The named files, read before any model is fetched so that a mistake shows at once."""

    options: RecordOptions
    texts: Mapping[str, str]
    old: MlxfastGolden | None
    question_file: Path | None
    questions: Sequence[Question]


def make(source: Path, options: RecordOptions, progress: Progress) -> None:
    challenge = read_challenge_to_run(source)
    material = read_material(challenge, source, options)
    if not (track_of(challenge).traits.recorded or material.questions):
        progress.note("This track has no golden, and there are no questions to calibrate.")
        return
    checkpoint = challenge_checkpoint(challenge.model, source, progress)
    if material.old and (fault := _misfit(challenge, checkpoint, material.old)):
        raise DocumentError(options.upgrade, fault)
    with baseline_context(challenge, source, progress, checkpoint) as context:
        record(context, source, material)


def read_material(challenge: Challenge, source: Path, options: RecordOptions) -> Material:
    """Read the texts, and the public questions too unless the golden goes elsewhere."""
    track, questions = track_of(challenge), options.questions
    if not track_of(challenge).traits.timed and (options.upgrade or questions):
        raise UsageError("--upgrade and --questions: the draft track has no use for them.")
    if not track.traits.recorded and (options.texts or options.upgrade or options.out):
        raise UsageError(
            f"This track has no golden. Put your texts in {track.traits.public_texts}, and use"
            " `referee golden` only to calibrate questions."
        )
    cuts_prompts = track.traits.timed and track.traits.recorded and not options.upgrade
    if not cuts_prompts and (options.cases is not None or options.seed is not None):
        raise UsageError(
            "--cases and --seed: apply only to a golden that the speed track makes from texts."
            " Leave them out."
        )
    if options.encoding and not (options.texts or questions):
        raise UsageError("--encoding: applies to the files of --texts and --questions. Name one.")
    old = read_document(MlxfastGolden, options.upgrade) if options.upgrade else None
    texts: Mapping[str, str] = {}
    if options.texts:
        texts = track.traits.read_texts(options.texts, options.encoding)
    elif track.traits.recorded and not old:
        texts = track.traits.read_texts([source / track.traits.public_texts], None)
    asked: Sequence[Question] = ()
    if questions:
        asked = read_questions(questions, options.encoding, options.answers_from).cases
    elif track.traits.timed and not options.out and (source / PUBLIC_QUESTIONS).exists():
        asked = read_questions(questions := source / PUBLIC_QUESTIONS).cases
    return Material(options, texts, old, questions, asked)


def record(
    context: RunContext, source: Path, material: Material, golden: AnyGolden | None = None
) -> None:
    """Record a golden, unless one is given, and calibrate the questions."""
    options, asked, kept = material.options, material.questions, source / PUBLIC_QUESTIONS
    if material.old:
        golden = import_golden(context, material.old)
    elif golden is None:
        track = track_of(context.challenge)
        texts = without_shared(material.texts) if track.traits.timed else material.texts
        cases = options.cases or FULL_CASES
        golden = track.record(context, RecordingPlan(texts, cases, cases, options.seed or 0))
    calibrated = calibrate_questions(context, asked) if asked else None
    if calibrated and material.question_file == kept and len(calibrated.cases) < len(asked):
        write_atomically(before := kept.with_suffix(".before.json"), kept.read_bytes())
        context.progress.note(f"The questions that were left out are still in {before.name}.")
    if calibrated:
        encode_checked(calibrated)  # so that both files are written, or neither
    if recorded := track_of(context.challenge).traits.recorded:
        write_document(options.out or source / PUBLIC_GOLDEN, golden)
    if calibrated:
        write_document(kept, calibrated)
    if options.texts and material.texts and not options.out:
        _keep(context, source, material.texts)
    if recorded:
        context.progress.note(f"Recorded {contents(golden, calibrated)}.")
    elif calibrated:
        context.progress.note(f"Calibrated {len(calibrated.cases)} questions.")


def _keep(context: RunContext, source: Path, texts: Mapping[str, str]) -> None:
    """Make these the public texts, so that the next golden is from them too."""
    traits = track_of(context.challenge).traits
    place = source / traits.public_texts
    with suppress(UsageError):
        if list(traits.read_texts([place], None).items()) == list(texts.items()):
            return
    before = keep_texts(texts, place)
    moved = f" The earlier ones are in {before.name}." if before else ""
    context.progress.note(f"The texts are kept in {traits.public_texts}. Commit them too.{moved}")


def contents(golden: AnyGolden, questions: QuestionSet | None) -> str:
    return golden.describe() + (f", and {len(questions.cases)} questions" if questions else "")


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
