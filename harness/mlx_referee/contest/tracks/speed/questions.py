"""The question gates on the speed track, a token at a time."""

import math
import random
from collections.abc import Sequence

from mlx_referee.contest.tracks.runtimes.questions import (
    REPLAYED_ANSWERS,
    accepted_first_tokens,
    generate,
    missed_questions,
    question_records,
    tie_limit,
)
from mlx_referee.contest.tracks.speed.gate import GateResult
from mlx_referee.contest.tracks.track import RunContext
from mlx_referee.errors import Code, Exit, RunError
from mlx_referee.formats.private import Answers
from mlx_referee.formats.questions import CalibratedQuestion, QuestionSet
from mlx_referee.formats.records import FirstTokenGate
from mlx_referee.measure.comparison import Compared, compare
from mlx_referee.measure.diagnosis import diagnose
from mlx_referee.measure.engine import Engine, blaming
from mlx_referee.measure.gate import answer, work_of
from mlx_referee.measure.runtime import Continuation, Script

_SECRET = random.SystemRandom()


def run_question_gate(
    context: RunContext, candidate: Engine, questions: QuestionSet, gate: GateResult
) -> tuple[FirstTokenGate, Answers, RunError | None]:
    limit = tie_limit(context, questions.device, gate.record.tolerance)

    def ask(
        engine: Engine, cases: Sequence[CalibratedQuestion]
    ) -> tuple[list[Continuation], list[CalibratedQuestion]]:
        prompts = [case.prompt_tokens for case in cases]
        given = generate(context, engine, prompts, questions.stop_tokens, gate.rule.seed)
        return given, [
            case
            for case, continuation in zip(cases, given, strict=True)
            if continuation.first.ids[0] not in accepted_first_tokens(case, limit)
        ]

    try:
        given, missed = ask(candidate, questions.cases)
    except RunError as error:
        if error.exit is Exit.FAILED:  # a long question may be too much for the baseline as well
            ask(context.baseline, questions.cases)
        raise
    if missed and (shared := ask(context.baseline, missed)[1]):
        with blaming(context.baseline):
            raise missed_questions(shared)

    seconds = [continuation.first_token_seconds for continuation in given]
    spoken = [continuation.tokens for continuation in given]
    failure = (
        missed_questions(missed) if missed else _check_answers(context, questions, given, gate)
    )
    return *question_records(questions.cases, spoken, seconds, len(missed)), failure


def first_token_failure(
    context: RunContext, questions: QuestionSet, compared: Sequence[Compared], gate: GateResult
) -> RunError | None:
    """Apply the first-token gate to questions that were asked along with the public gate."""
    limit = tie_limit(context, questions.device, gate.record.tolerance)
    missed = []
    for case, replies in zip(questions.cases, compared, strict=False):
        first, accepted = (
            replies.candidate[replies.steps == 0][0],
            accepted_first_tokens(case, limit),
        )
        if first["expected"] in accepted and first["chosen"] not in accepted:
            missed.append(case)
    return missed_questions(missed) if missed else None


def _check_answers(
    context: RunContext, questions: QuestionSet, given: Sequence[Continuation], gate: GateResult
) -> RunError | None:
    """Hold the logits of the answers to the baseline's, when it is fed the same tokens."""
    if any(reading.size != gate.vocabulary for each in given for reading in each.readings):
        return RunError(Code.INVALID_LOGITS, f"A reply does not have {gate.vocabulary:,} logits.")
    pairs = list(zip(questions.cases, given, strict=True))
    chosen = _SECRET.sample(pairs, min(len(pairs), REPLAYED_ANSWERS))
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
