"""The question gates on the speed track, a token at a time."""

import math
from collections.abc import Sequence

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.first_token import (
    Answered,
    answers_to_check,
    ask_the_candidate,
    judge_first_token,
    missed_questions,
    question_records,
)
from mlx_referee.contest.tracks.runtimes.questions import greedy_answers, tie_limit
from mlx_referee.contest.tracks.speed.gate import GateResult
from mlx_referee.errors import Code, RunError
from mlx_referee.formats.questions import CalibratedQuestion, QuestionSet
from mlx_referee.measure.comparison import Compared, compare
from mlx_referee.measure.diagnosis import diagnose
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.gate import answer, work_of
from mlx_referee.measure.runtime import Continuation, Script


def run_question_gate(
    context: RunContext, candidate: Engine, questions: QuestionSet, gate: GateResult
) -> Answered:
    limit = tie_limit(context, questions.device, gate.record.tolerance)

    def ask(engine: Engine, cases: Sequence[CalibratedQuestion]) -> list[Continuation]:
        prompts = [case.prompt_tokens for case in cases]
        return greedy_answers(context, engine, prompts, questions.stop_tokens, gate.rule.seed)

    given, missed = ask_the_candidate(
        context, candidate, questions.cases, limit, ask, lambda each: each.first.ids[0]
    )
    seconds = [continuation.first_token_seconds for continuation in given]
    spoken = [continuation.tokens for continuation in given]
    failure = (
        missed_questions(missed) if missed else _check_answers(context, questions, given, gate)
    )
    return Answered(*question_records(questions.cases, spoken, seconds, len(missed)), failure)


def first_token_failure(
    context: RunContext, questions: QuestionSet, compared: Sequence[Compared], gate: GateResult
) -> RunError | None:
    """Apply the first-token gate to questions that were asked along with the public gate."""
    limit = tie_limit(context, questions.device, gate.record.tolerance)
    missed = []
    for case, replies in zip(questions.cases, compared, strict=False):
        first = replies.candidate[replies.steps == 0][0]
        baseline_missed = judge_first_token(case, first["expected"], limit) == "failed"
        if judge_first_token(case, first["chosen"], limit) == "failed" and not baseline_missed:
            missed.append(case)
    return missed_questions(missed) if missed else None


def _check_answers(
    context: RunContext, questions: QuestionSet, given: Sequence[Continuation], gate: GateResult
) -> RunError | None:
    """Hold the logits of the answers to the baseline's, when it is fed the same tokens."""
    if any(reading.size != gate.vocabulary for each in given for reading in each.readings):
        return RunError(Code.INVALID_LOGITS, f"A reply does not have {gate.vocabulary:,} logits.")
    limit = tie_limit(context, questions.device, gate.record.tolerance)
    numbers = answers_to_check(questions.cases, [each.first.ids[0] for each in given], limit)
    chosen = [(questions.cases[number], given[number]) for number in numbers]
    scripts = []
    for case, each in chosen:
        chunks = math.ceil(len(case.prompt_tokens) / context.chunk_tokens)
        fed = tuple(reading.ids[0] for reading in each.readings[chunks - 1 : -1])
        scripts.append(Script(f"question {case.id}", case.prompt_tokens, fed))
    context.progress.stage("Checking the answers against the baseline", work_of(context, scripts))
    right = answer(context, context.baseline, scripts, gate.rule.seed).whole()
    rows = zip(scripts, right, chosen, strict=True)
    compared = [
        compare(s, context.chunk_tokens, ours, each.readings) for s, ours, (_, each) in rows
    ]
    # The golden's cases come along because they show what the baseline's own error is.
    compared += [each for each in gate.compared if each.request.steps]
    fault = gate.rule.judge(compared).fault
    return diagnose(context, compared, fault) if fault else None
