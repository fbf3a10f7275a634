"""The question gates on the generate track, where a question is one more request."""

import secrets
from collections.abc import Sequence
from itertools import takewhile

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.generate.gate import GateResult
from mlx_referee.contest.tracks.runtimes.first_token import (
    Answered,
    answers_to_check,
    ask_the_candidate,
    missed_questions,
    question_records,
)
from mlx_referee.contest.tracks.runtimes.questions import tie_limit
from mlx_referee.contest.tracks.runtimes.rules import budget_rule
from mlx_referee.errors import RunError
from mlx_referee.formats.questions import ANSWER_TOKENS, CalibratedQuestion, QuestionSet
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.generation import Texts, Written, write
from mlx_referee.measure.prompts import Exchange, Programme, Prompt
from mlx_referee.measure.replay import check_replay, replay


def run_question_gate(
    context: RunContext, candidate: Engine, questions: QuestionSet, gate: GateResult, hidden: bool
) -> Answered:
    """Check the candidate's first tokens, and then replay some of its answers."""
    cases, seed = questions.cases, secrets.token_hex(16)
    limit = tie_limit(context, questions.device, gate.logit_limit)

    def ask(engine: Engine, asked: Sequence[CalibratedQuestion]) -> list[Written]:
        prompts = [Prompt(case.prompt_tokens, 0.0, [0] * ANSWER_TOKENS) for case in asked]
        exchanges = [Exchange("questions", [[prompt]]) for prompt in prompts]
        warm_up = [Exchange("questions", [[Prompt([0], 0.0, [0, 0])]])]
        return write(context, engine, Programme(seed, warm_up, exchanges))

    given, missed = ask_the_candidate(
        context, candidate, cases, limit, ask, lambda each: each.ids[0]
    )
    if missed:
        failure: RunError | None = missed_questions(missed)
    else:
        again = answers_to_check(cases, [each.ids[0] for each in given], limit)
        right = ask(context.baseline, [cases[n] for n in again])
        pairs = replay(context, context.baseline, [Texts(seed, right, [given[n] for n in again])])
        # The public gate's replay comes along because it shows what the baseline's own error is.
        _, failure = check_replay(context, budget_rule(context), [*pairs, *gate.pairs], hidden)
    spoken = [tuple(takewhile(lambda t: t not in questions.stop_tokens, a.ids)) for a in given]
    seconds = [float(answer.seconds[0]) for answer in given]
    return Answered(*question_records(cases, spoken, seconds, len(missed)), failure)
