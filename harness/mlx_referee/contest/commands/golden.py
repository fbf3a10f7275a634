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
from mlx_referee.contest.tracks.track import CASES_AND_SEED, RecordingPlan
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


@dataclass(frozen=True, kw_only=True)
class GoldenInputs:
    """The named files, read before any model is fetched so that a mistake shows at once."""

    options: RecordOptions
    texts: Mapping[str, str] | None
    """What to record a golden from, if one is to be recorded from texts."""
    mlxfast_golden: MlxfastGolden | None
    question_file: Path | None
    questions: Sequence[Question]

    @property
    def give_a_golden(self) -> bool:
        return self.texts is not None or self.mlxfast_golden is not None


def make(source: Path, options: RecordOptions, progress: Progress) -> None:
    challenge = read_challenge_to_run(source)
    inputs = read_inputs(challenge, source, options)
    if not inputs.give_a_golden and not inputs.questions:
        progress.note("This track has no golden, and there are no questions to calibrate.")
        return
    checkpoint = challenge_checkpoint(challenge.model, source, progress)
    if inputs.mlxfast_golden:
        fault = _mlxfast_fault(challenge, checkpoint, inputs.mlxfast_golden)
        if fault:
            raise DocumentError(options.upgrade, fault)
    with baseline_context(challenge, source, progress, checkpoint) as context:
        record(context, source, inputs)


def read_inputs(challenge: Challenge, source: Path, options: RecordOptions) -> GoldenInputs:
    """Read the texts, and the public questions too unless the golden goes elsewhere."""
    _check_flags(challenge, options)
    track = track_of(challenge)
    mlxfast_golden = None
    if options.upgrade:
        mlxfast_golden = read_document(MlxfastGolden, options.upgrade)

    texts = None
    if options.texts:
        texts = track.read_texts(options.texts, options.encoding)
    elif mlxfast_golden is None:
        texts = track.texts_for_golden(source)

    question_file = options.questions
    questions: Sequence[Question] = ()
    if question_file:
        questions = read_questions(question_file, options.encoding, options.answers_from).cases
    elif not options.out:
        question_file = track.public_question_file(source)
        if question_file:
            questions = read_questions(question_file).cases
    return GoldenInputs(
        options=options,
        texts=texts,
        mlxfast_golden=mlxfast_golden,
        question_file=question_file,
        questions=questions,
    )


def _check_flags(challenge: Challenge, options: RecordOptions) -> None:
    given = {
        "--texts": bool(options.texts),
        "--upgrade": options.upgrade is not None,
        "--questions": options.questions is not None,
        "--out": options.out is not None,
        "--cases": options.cases is not None,
        "--seed": options.seed is not None,
    }
    track_of(challenge).check_flags("golden", given)
    if given["--upgrade"] and (given["--cases"] or given["--seed"]):
        raise UsageError(CASES_AND_SEED.message)
    if options.encoding and not (given["--texts"] or given["--questions"]):
        raise UsageError("--encoding: applies to the files of --texts and --questions. Name one.")


def record(
    context: RunContext, source: Path, inputs: GoldenInputs, golden: AnyGolden | None = None
) -> AnyGolden | None:
    """Record a golden, unless one is given, and calibrate the questions. Return the golden."""
    options = inputs.options
    if golden is None:
        golden = _record_golden(context, inputs)
    questions = _calibrate(context, source, inputs)

    if questions:
        encode_checked(questions)  # so that both files are written, or neither
    if golden:
        write_document(options.out or source / PUBLIC_GOLDEN, golden)
    if questions:
        write_document(source / PUBLIC_QUESTIONS, questions)
    if options.texts and inputs.texts and not options.out:
        _make_texts_public(context, source, inputs.texts)

    if golden:
        context.progress.note(f"Recorded {contents(golden, questions)}.")
    elif questions:
        context.progress.note(f"Calibrated {len(questions.cases)} questions.")
    return golden


def _record_golden(context: RunContext, inputs: GoldenInputs) -> AnyGolden | None:
    if inputs.mlxfast_golden:
        return import_golden(context, inputs.mlxfast_golden)
    if inputs.texts is None:
        return None
    track = track_of(context.challenge)
    texts = track.split_texts(inputs.texts)
    cases = inputs.options.cases or FULL_CASES
    plan = RecordingPlan(
        texts={**without_shared(texts.prose), **texts.conversations},
        cases=cases,
        min_prompts=cases,
        seed=inputs.options.seed or 0,
    )
    golden: AnyGolden = track.record(context, plan)
    return golden


def _calibrate(context: RunContext, source: Path, inputs: GoldenInputs) -> QuestionSet | None:
    """Calibrate the questions. If the challenge's own file would lose some, keep a copy of it."""
    if not inputs.questions:
        return None
    calibrated = calibrate_questions(context, inputs.questions)
    public_file = source / PUBLIC_QUESTIONS
    if inputs.question_file == public_file and len(calibrated.cases) < len(inputs.questions):
        copy = public_file.with_suffix(".before.json")
        write_atomically(copy, public_file.read_bytes())
        context.progress.note(f"The questions that were left out are still in {copy.name}.")
    return calibrated


def _make_texts_public(context: RunContext, source: Path, texts: Mapping[str, str]) -> None:
    """Make these the public texts, so that the next golden is from them too."""
    track = track_of(context.challenge)
    place = source / track.public_texts
    with suppress(UsageError):
        public = track.read_texts([place], None)
        if list(public.items()) == list(texts.items()):
            return
    note = f"The texts are kept in {track.public_texts}. Commit them too."
    if earlier := keep_texts(texts, place):
        note += f" The earlier ones are in {earlier.name}."
    context.progress.note(note)


def contents(golden: AnyGolden, questions: QuestionSet | None) -> str:
    if questions:
        return f"{golden.describe()}, and {len(questions.cases)} questions"
    return golden.describe()


def _mlxfast_fault(
    challenge: Challenge, checkpoint: Checkpoint, golden: MlxfastGolden
) -> str | None:
    """Say why an mlxfast golden does not suit the challenge, if it does not."""
    vocabulary = checkpoint.setting("vocab_size")
    seen = set()
    for number, case in enumerate(golden.cases):
        key = f"cases[{number}]"
        length = len(case.prompt_tokens)
        if length != challenge.workload.prompt_tokens:
            return f"{key}.prompt_tokens: has {length} tokens. Set workload.prompt_tokens to that."
        if case.prompt_tokens in seen:
            return f"{key}.prompt_tokens: repeats an earlier case's prompt. Remove the case."
        if vocabulary and max(case.prompt_tokens + case.expected_tokens) >= vocabulary:
            return f"{key}: has a token beyond the vocabulary. Check that it is for this model."
        seen.add(case.prompt_tokens)
    longest = max(len(case.expected_tokens) for case in golden.cases)
    if longest != challenge.golden_steps:
        return f"cases: the longest has {longest} steps. Make that the largest decode_tokens."
    return None
