"""Makes questions ready for the gates: their prompts, accepted first tokens and references."""

from collections.abc import Sequence

from msgspec.structs import asdict

from mlx_referee.errors import UsageError
from mlx_referee.formats.questions import CalibratedQuestion, Question, QuestionSet
from mlx_referee.tracks.speed.fidelity import tolerance_for
from mlx_referee.tracks.speed.golden import golden_step
from mlx_referee.tracks.speed.questions import accepted_first_tokens, generate
from mlx_referee.tracks.tokenizer import Tokenizer, open_tokenizer
from mlx_referee.tracks.track import Arena


def calibrate_questions(arena: Arena, questions: Sequence[Question]) -> QuestionSet:
    """A question that the baseline could not pass is left out, and the organiser is told."""
    limit, device = arena.challenge.workload.question_tokens, arena.machine.device
    arena.progress.stage("Tokenizing the questions")
    with open_tokenizer(arena) as tokenizer:
        fitting = []
        for question, prompt in zip(
            questions, tokenizer.chat([q.prompt for q in questions]), strict=True
        ):
            if len(prompt) <= limit:
                fitting.append((question, prompt))
            else:
                fix = "Raise workload.question_tokens to keep it."
                _leave_out(arena, question, f"its prompt has {len(prompt)} tokens. {fix}")
        stop = tokenizer.stop_tokens()
        given = generate(arena, arena.baseline, [prompt for _, prompt in fitting], stop)
        texts = tokenizer.decode([continuation.tokens for continuation in given])
        cases = [
            CalibratedQuestion(
                **asdict(question),
                prompt_tokens=tuple(prompt),
                supplied_first_tokens=_supplied_first_tokens(question, tokenizer),
                baseline_first_step=golden_step(continuation.first, continuation.first.ids[0]),
                baseline_answer=text.strip(),
            )
            for (question, prompt), continuation, text in zip(fitting, given, texts, strict=True)
        ]
    kept = _passable(arena, cases, tolerance_for(arena.challenge, device, device))
    return QuestionSet(
        model_sha256=arena.model_sha256, device=device, stop_tokens=tuple(stop), cases=kept
    )


def _supplied_first_tokens(question: Question, tokenizer: Tokenizer) -> tuple[int, ...]:
    """Token sequences are exact. Failing those, a response may start with or without a space."""
    sequences: Sequence[Sequence[int]] = question.accepted_token_sequences
    if not sequences and question.accepted_responses:
        responses = question.accepted_responses
        spaced = [s for s in tokenizer.encode([f" {text}" for text in responses]) if s]
        # Where the space is a token by itself, it would accept any answer at all.
        starts = tokenizer.decode([sequence[:1] for sequence in spaced])
        spaced = [sequence for sequence, start in zip(spaced, starts, strict=True) if start.strip()]
        sequences = [*tokenizer.encode(responses), *spaced]
    return tuple(sorted({sequence[0] for sequence in sequences if sequence}))


def _passable(
    arena: Arena, cases: Sequence[CalibratedQuestion], tolerance: float
) -> tuple[CalibratedQuestion, ...]:
    kept = []
    for case in cases:
        if case.baseline_first_step.expected in accepted_first_tokens(case, tolerance):
            kept.append(case)
        else:
            fix = "Remove its accepted answers to have them calibrated."
            _leave_out(arena, case, f"the baseline would fail it. {fix}")
    if not kept:
        raise UsageError("No question is left. The warnings above say why, and what to change.")
    if set.intersection(*(set(accepted_first_tokens(case, tolerance)) for case in kept)):
        arena.progress.warn(
            "Always answering with one constant token would pass the first-token gate."
            " Add questions whose answers start in other ways."
        )
    return tuple(kept)


def _leave_out(arena: Arena, question: Question, reason: str) -> None:
    arena.progress.warn(f"Question {question.id!a} is left out: {reason}")
