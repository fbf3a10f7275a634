"""The first-token gate: a candidate's answer has to begin as the baseline's may."""

from collections.abc import Callable, Sequence
from statistics import fmean, median
from typing import NamedTuple, TypeVar

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.questions import answers_to_replay
from mlx_referee.errors import Code, Exit, RunError
from mlx_referee.formats.private import Answer, Answers
from mlx_referee.formats.questions import CalibratedQuestion
from mlx_referee.formats.records import FirstTokenGate, Outcome
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.fidelity import near_ties
from mlx_referee.stats import significant

A = TypeVar("A")
SHOWN_FAILURES = 10


class Answered(NamedTuple):
    """What came of asking a run's questions."""

    record: FirstTokenGate
    answers: Answers
    failure: RunError | None


def judge_first_token(question: CalibratedQuestion, token: int, limit: float) -> Outcome:
    """Accept what the question accepts, and whatever nearly ties with the baseline's token.

    A question records only the best few tokens. If all of those tie, so may any other, and the
    outcome is "skipped". The check on the answer's logits then has to decide.
    """
    step = question.baseline_first_step
    tied = near_ties(step, limit)
    if token in tied or token in question.supplied_first_tokens:
        return "passed"
    return "skipped" if len(tied) == len(step.top_ids) else "failed"


def answers_to_check(
    cases: Sequence[CalibratedQuestion], first_tokens: Sequence[int], limit: float
) -> list[int]:
    """Draw the answers whose logits are checked, and add each whose first token is undecided."""
    undecided = [
        number
        for number, (case, token) in enumerate(zip(cases, first_tokens, strict=True))
        if judge_first_token(case, token, limit) == "skipped"
    ]
    return sorted({*answers_to_replay(len(cases)), *undecided})


def ask_the_candidate(
    context: RunContext,
    candidate: Engine,
    cases: Sequence[CalibratedQuestion],
    limit: float,
    ask: Callable[[Engine, Sequence[CalibratedQuestion]], list[A]],
    first_token: Callable[[A], int],
) -> tuple[list[A], list[CalibratedQuestion]]:
    """Return the candidate's answers, and the questions whose first token it missed.

    The baseline is asked whatever went wrong. A fault that it shares is not the candidate's.
    """

    def missed_of(asked: Sequence[CalibratedQuestion], given: list[A]) -> list[CalibratedQuestion]:
        return [
            case
            for case, answer in zip(asked, given, strict=True)
            if judge_first_token(case, first_token(answer), limit) == "failed"
        ]

    try:
        answers = ask(candidate, cases)
    except RunError as error:
        if error.exit is Exit.FAILED:  # a long question may be too much for the baseline as well
            ask(context.baseline, cases)
        raise
    missed = missed_of(cases, answers)
    if missed and (shared := missed_of(missed, ask(context.baseline, missed))):
        raise context.baseline.blame(missed_questions(shared))
    return answers, missed


def missed_questions(missed: Sequence[CalibratedQuestion]) -> RunError:
    lines = [
        f"Question {case.id}: the baseline answers {case.baseline_answer!r}" for case in missed
    ]
    return RunError(Code.FIRST_TOKEN, "\n".join(lines[:SHOWN_FAILURES]))


def question_records(
    cases: Sequence[CalibratedQuestion],
    spoken: Sequence[tuple[int, ...]],
    seconds: Sequence[float],
    missed: int,
) -> tuple[FirstTokenGate, Answers]:
    record = FirstTokenGate(
        case_count=len(cases),
        pass_count=len(cases) - missed,
        mean_seconds=significant(fmean(seconds), 2),
        p50_seconds=significant(median(seconds), 2),
        max_seconds=significant(max(seconds), 2),
    )
    answers = tuple(
        Answer(prompt=case.prompt, references=tuple(case.references), tokens=tokens)
        for case, tokens in zip(cases, spoken, strict=True)
    )
    return record, Answers(answers=answers)
