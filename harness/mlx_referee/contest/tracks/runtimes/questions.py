"""Questions: which ones a run asks, and calibrating them on the baseline."""

import dataclasses
import json
import random
from collections.abc import Collection, Sequence

from msgspec.structs import asdict, replace

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.rules import tolerance_key
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import Challenge, Plan
from mlx_referee.formats.documents import check_size
from mlx_referee.formats.golden import STEP_BYTES, TOP_LOGITS, Choice
from mlx_referee.formats.questions import (
    ANSWER_TOKENS,
    CalibratedQuestion,
    Question,
    QuestionSet,
    question_faults,
    questions_asked,
)
from mlx_referee.formats.types import Device
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.fidelity import near_ties
from mlx_referee.measure.logits import Reading
from mlx_referee.measure.runtime import (
    LOAD_WORK,
    PREFILL_TOKEN_WORK,
    Continuation,
    Turn,
    load_runtime,
)
from mlx_referee.measure.tokenizer import Tokenizer, open_tokenizer
from mlx_referee.stats import significant

REPLAYED_ANSWERS = 16
"""The baseline replays this many answers, drawn in secret after all have been given."""
_COUNTED_LIMITS = 4
"""A long prompt is counted up to this many times the limit, to say how far over it is."""
_RESPONSE_START = 200
"""The characters of an accepted response that settle its first token."""
_SECRET = random.SystemRandom()


def chosen_questions(questions: QuestionSet, plan: Plan, hidden: bool) -> QuestionSet:
    """Pick a run's questions. Hidden ones are shuffled, so that none is known by its place."""
    cases = _SECRET.sample(questions.cases, len(questions.cases)) if hidden else questions.cases
    return replace(questions, cases=tuple(cases[: plan.max_questions]))


def answers_to_replay(count: int) -> list[int]:
    """Draw the numbers of the answers that the baseline checks."""
    return _SECRET.sample(range(count), min(count, REPLAYED_ANSWERS))


def hidden_question_faults(challenge: Challenge, questions: QuestionSet | None) -> list[str]:
    rules, faults = challenge.semantic, []
    asked = questions_asked(questions, challenge.official.max_questions)
    if (asked or rules.required) and asked < rules.min_pass_count:
        faults.append(f"questions: a run asks {asked}, fewer than semantic.min_pass_count.")
    return faults + (
        question_faults(questions, challenge.workload.question_tokens) if questions else []
    )


def choice_of(top: Reading, fed: int) -> Choice:
    logits = tuple(significant(logit, 7) for logit in top.logits[:TOP_LOGITS])
    return Choice(expected=top.ids[0], fed=fed, top_ids=top.ids[:TOP_LOGITS], top_logits=logits)


def accepted_first_tokens(question: CalibratedQuestion, limit: float) -> Collection[int]:
    return question.supplied_first_tokens or near_ties(question.baseline_first_step, limit)


def greedy_answers(
    context: RunContext,
    engine: Engine,
    prompts: Sequence[Sequence[int]],
    stop: Collection[int],
    seed: str = "",
) -> list[Continuation]:
    """Have one fresh worker continue each prompt greedily. The stop token is left out."""
    costs = [len(prompt) * PREFILL_TOKEN_WORK + ANSWER_TOKENS for prompt in prompts]
    # The baseline is asked those that a candidate missed, so their number is not for the log.
    context.progress.stage(f"Asking the {engine.side} the questions", LOAD_WORK + sum(costs))
    continuations = []
    with load_runtime(context, engine, seed) as runtime:
        # A first call pays for compiling, which is no part of the time to first token.
        runtime.take(Turn([0], prefill=True, begins=True))
        for prompt, cost in zip(prompts, costs, strict=True):
            given = runtime.continue_greedily(prompt, ANSWER_TOKENS, stop)
            spoken = tuple(token for token in given.tokens if token not in stop)
            continuations.append(dataclasses.replace(given, tokens=spoken))
            context.progress.advance(cost)
        runtime.enforce_caps()
    return continuations


def tie_limit(context: RunContext, recorded_on: Device, measured: float) -> float:
    """Return how far a logit may move. Under a budget, the public gate has `measured` that."""
    rules = context.challenge.fidelity
    tolerance = float(getattr(rules, tolerance_key(recorded_on, context.machine.device)))
    if rules.rule == "tolerance":
        return tolerance
    # Questions that a GPU recorded hold its rounding, which this machine's gate may not show.
    return max(measured, rules.floor, tolerance if recorded_on != context.machine.device else 0)


def calibrate_questions(context: RunContext, questions: Sequence[Question]) -> QuestionSet:
    """Record the baseline's answers. Leave out, with a warning, a question that it would fail."""
    limit, device = context.challenge.workload.question_tokens, context.machine.device
    context.progress.stage("Tokenizing the questions")
    with open_tokenizer(context) as tokenizer:
        fitting = []
        counted = _COUNTED_LIMITS * limit
        prompts = tokenizer.chat([question.prompt for question in questions], most=counted)
        for question, prompt in zip(questions, prompts, strict=True):
            if len(prompt) <= limit:
                fitting.append((question, prompt))
            else:
                fix = "Raise workload.question_tokens to keep it."
                length = len(prompt) if len(prompt) <= counted else f"over {counted}"
                _leave_out(context, question, f"its prompt has {length} tokens. {fix}")
        sizes = (len(json.dumps([asdict(q), prompt])) + 3 * STEP_BYTES for q, prompt in fitting)
        check_size(QuestionSet, sum(sizes))
        stop = tokenizer.stop_tokens()
        given = greedy_answers(context, context.baseline, [prompt for _, prompt in fitting], stop)
        texts = tokenizer.decode([continuation.tokens for continuation in given])
        cases = [
            CalibratedQuestion(
                **asdict(question),
                prompt_tokens=tuple(prompt),
                supplied_first_tokens=_supplied_first_tokens(question, tokenizer),
                baseline_first_step=choice_of(continuation.first, continuation.first.ids[0]),
                baseline_answer=text.strip(),
            )
            for (question, prompt), continuation, text in zip(fitting, given, texts, strict=True)
        ]
    kept = _passable(context, cases, tie_limit(context, device, 0))
    return QuestionSet(
        model_sha256=context.model_sha256, device=device, stop_tokens=tuple(stop), cases=kept
    )


def _supplied_first_tokens(question: Question, tokenizer: Tokenizer) -> tuple[int, ...]:
    """Return the first tokens of the accepted sequences, or else of the accepted responses."""
    sequences: Sequence[Sequence[int]] = question.accepted_token_sequences
    if not sequences and question.accepted_responses:
        responses = [text[:_RESPONSE_START] for text in question.accepted_responses]
        spaced = [s for s in tokenizer.encode([f" {text}" for text in responses]) if s]
        # Where the space is a token by itself, it would accept any answer at all.
        starts = tokenizer.decode([sequence[:1] for sequence in spaced])
        spaced = [sequence for sequence, start in zip(spaced, starts, strict=True) if start.strip()]
        sequences = [*tokenizer.encode(responses), *spaced]
    return tuple(sorted({sequence[0] for sequence in sequences if sequence}))


def _passable(
    context: RunContext, cases: Sequence[CalibratedQuestion], limit: float
) -> tuple[CalibratedQuestion, ...]:
    kept = []
    for case in cases:
        if case.baseline_first_step.expected in accepted_first_tokens(case, limit):
            kept.append(case)
        else:
            fix = "Remove its accepted answers to have them calibrated."
            _leave_out(context, case, f"the baseline would fail it. {fix}")
    if not kept:
        raise UsageError("No question is left. The warnings above say why, and what to change.")
    if set.intersection(*(set(accepted_first_tokens(case, limit)) for case in kept)):
        context.progress.warn(
            "Always answering with one constant token would pass the first-token gate."
            " Add questions whose answers start in other ways."
        )
    return tuple(kept)


def _leave_out(context: RunContext, question: Question, reason: str) -> None:
    context.progress.warn(f"Question {question.id!a} is left out: {reason}")
