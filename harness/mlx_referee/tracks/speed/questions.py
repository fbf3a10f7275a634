"""The first-token gate. The request that gives the first token goes on to give the answer."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import fmean, median

from mlx_referee.errors import Code, Exit, RunError
from mlx_referee.formats.private import Answer, Answers
from mlx_referee.formats.questions import ANSWER_TOKENS, CalibratedQuestion, QuestionSet
from mlx_referee.formats.records import FirstTokenGate
from mlx_referee.stats import significant
from mlx_referee.tracks.runtime import (
    LOAD_WORK,
    PREFILL_TOKEN_WORK,
    Continuation,
    Turn,
    load_runtime,
)
from mlx_referee.tracks.speed.fidelity import near_ties, tolerance_for
from mlx_referee.tracks.track import Arena, Contender, blaming

SHOWN_FAILURES = 10


def accepted_first_tokens(question: CalibratedQuestion, tolerance: float) -> Collection[int]:
    return question.supplied_first_tokens or near_ties(question.baseline_first_step, tolerance)


def generate(
    arena: Arena, contender: Contender, prompts: Sequence[Sequence[int]], stop: Collection[int]
) -> list[Continuation]:
    """Each prompt's free, greedy continuation, less its stop token, from one fresh worker."""
    costs = [len(prompt) * PREFILL_TOKEN_WORK + ANSWER_TOKENS for prompt in prompts]
    arena.progress.stage(
        f"Asking the {contender.side} {len(prompts)} questions", LOAD_WORK + sum(costs)
    )
    continuations = []
    with load_runtime(arena, contender) as runtime:
        # A first call pays for compiling, which is no part of the time to first token.
        runtime.take(Turn([0], prefill=True, begins=True))
        for prompt, cost in zip(prompts, costs, strict=True):
            given = runtime.continue_greedily(prompt, ANSWER_TOKENS, stop)
            spoken = tuple(token for token in given.tokens if token not in stop)
            continuations.append(replace(given, tokens=spoken))
            arena.progress.advance(cost)
        runtime.enforce_caps()
    return continuations


def run_question_gate(
    arena: Arena, candidate: Contender, questions: QuestionSet
) -> tuple[FirstTokenGate, Answers, RunError | None]:
    tolerance = tolerance_for(arena.challenge, questions.device, arena.machine.device)

    def ask(
        contender: Contender, cases: Sequence[CalibratedQuestion]
    ) -> tuple[list[Continuation], list[CalibratedQuestion]]:
        prompts = [case.prompt_tokens for case in cases]
        given = generate(arena, contender, prompts, questions.stop_tokens)
        return given, [
            case
            for case, continuation in zip(cases, given, strict=True)
            if continuation.first.ids[0] not in accepted_first_tokens(case, tolerance)
        ]

    try:
        given, missed = ask(candidate, questions.cases)
    except RunError as error:
        if error.exit is Exit.FAILED:  # a long question may be too much for the baseline as well
            ask(arena.baseline, questions.cases)
        raise
    if missed and (shared := ask(arena.baseline, missed)[1]):
        with blaming(arena.baseline):
            raise _failure(shared)

    seconds = [continuation.first_token_seconds for continuation in given]
    gate = FirstTokenGate(
        case_count=len(given),
        pass_count=len(given) - len(missed),
        mean_seconds=significant(fmean(seconds), 2),
        p50_seconds=significant(median(seconds), 2),
        max_seconds=significant(max(seconds), 2),
    )
    answers = tuple(
        Answer(prompt=case.prompt, references=tuple(case.references), tokens=continuation.tokens)
        for case, continuation in zip(questions.cases, given, strict=True)
    )
    return gate, Answers(answers=answers), _failure(missed) if missed else None


def _failure(missed: Sequence[CalibratedQuestion]) -> RunError:
    lines = [
        f"Question {case.id}: the baseline answers {case.baseline_answer!r}" for case in missed
    ]
    return RunError(Code.FIRST_TOKEN, "\n".join(lines[:SHOWN_FAILURES]))
