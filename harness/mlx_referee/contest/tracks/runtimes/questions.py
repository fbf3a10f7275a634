"""Questions: which ones a run asks, and calibrating them on the baseline."""

import json
import random
from collections.abc import Collection, Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import asdict, replace

from mlx_referee.contest.tracks.context import RunContext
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
from mlx_referee.measure.driver import (
    Driver,
    ResultT,
    SessionPlan,
    TaskResult,
    TaskT,
    new_noise_seed,
)
from mlx_referee.measure.drivers.fed_tokens.driver import FedTokens
from mlx_referee.measure.drivers.fed_tokens.logits import Reading
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.fidelity import near_ties
from mlx_referee.measure.tokenizer import Tokenizer, open_tokenizer
from mlx_referee.measure.untimed import run_untimed, untimed_work
from mlx_referee.stats import significant

_COUNTED_LIMITS = 4
"""A long prompt is counted up to this many times the limit, to say how far over it is."""
_RESPONSE_START = 200
"""The characters of an accepted response that settle its first token."""
_SECRET = random.SystemRandom()


def chosen_questions(questions: QuestionSet, plan: Plan, hidden: bool) -> QuestionSet:
    """Pick a run's questions. Hidden ones are shuffled, so that none is known by its place."""
    cases = _SECRET.sample(questions.cases, len(questions.cases)) if hidden else questions.cases
    return replace(questions, cases=tuple(cases[: plan.max_questions]))


def hidden_question_faults(challenge: Challenge, questions: QuestionSet | None) -> list[str]:
    rules = challenge.semantic
    asked = questions_asked(questions, challenge.official.max_questions)
    faults = []
    if (asked or rules.required) and asked < rules.min_pass_count:
        faults.append(f"questions: a run asks {asked}, fewer than semantic.min_pass_count.")
    if questions:
        faults += question_faults(questions, challenge.workload.question_tokens)
    return faults


def choice_of(top: Reading, fed: int) -> Choice:
    logits = tuple(significant(logit, 7) for logit in top.logits[:TOP_LOGITS])
    return Choice(expected=top.ids[0], fed=fed, top_ids=top.ids[:TOP_LOGITS], top_logits=logits)


def accepted_first_tokens(question: CalibratedQuestion, limit: float) -> Collection[int]:
    return question.supplied_first_tokens or near_ties(question.baseline_first_step, limit)


def answer_plan(
    driver: Driver[TaskT, ResultT], prompts: Sequence[Sequence[int]], stop_tokens: Sequence[int]
) -> SessionPlan[TaskT]:
    """Plan a short greedy answer to each prompt."""
    return SessionPlan(
        tasks=[
            driver.greedy_task(f"question {number}", prompt, ANSWER_TOKENS, stop_tokens)
            for number, prompt in enumerate(prompts, start=1)
        ],
        # A first call pays for compiling, which is no part of the time to first token.
        warm_up=[driver.greedy_task("warm-up", [0], max_tokens=2, stop_tokens=())],
        noise_seed=new_noise_seed(),
    )


def ask(
    context: RunContext, driver: Driver[TaskT, ResultT], engine: Engine, plan: SessionPlan[TaskT]
) -> Sequence[ResultT]:
    # The baseline is asked those that a candidate missed, so their number is not for the log.
    context.progress.stage(f"Asking the {engine.side} the questions", untimed_work(plan))
    return run_untimed(context, driver, engine, plan).whole()


def tie_limit(context: RunContext, recorded_on: Device, measured: float) -> float:
    """Return how far a logit may move, where the public gate has `measured` that."""
    rules = context.challenge.fidelity
    limit = max(measured, rules.floor)
    if recorded_on != context.machine.device:
        # One of the two is a GPU, whose rounding this machine's gate may not show.
        return max(limit, rules.gpu_tolerance)
    return limit


def calibrate_questions(context: RunContext, questions: Sequence[Question]) -> QuestionSet:
    """Record the baseline's answers. Leave out, with a warning, a question that it would fail."""
    device = context.machine.device
    driver = FedTokens(context)
    context.progress.stage("Tokenizing the questions")
    with open_tokenizer(context) as tokenizer:
        fitting = _fitting(context, tokenizer, questions)
        stop_tokens = tokenizer.stop_tokens()
        plan = answer_plan(driver, [each.prompt for each in fitting], stop_tokens)
        answers = ask(context, driver, context.baseline, plan)
        texts = tokenizer.decode([spoken_tokens(each, stop_tokens) for each in answers])
        cases = []
        for (question, prompt), answer, text in zip(fitting, answers, texts, strict=True):
            first = answer.output_readings[0]
            cases.append(
                CalibratedQuestion(
                    **asdict(question),
                    prompt_tokens=tuple(prompt),
                    supplied_first_tokens=_supplied_first_tokens(question, tokenizer),
                    baseline_first_step=choice_of(first, fed=first.ids[0]),
                    baseline_answer=text.strip(),
                )
            )
    return QuestionSet(
        model_sha256=context.model_sha256,
        device=device,
        stop_tokens=tuple(stop_tokens),
        cases=_passable(context, cases, tie_limit(context, device, measured=0)),
    )


def spoken_tokens(answer: TaskResult, stop_tokens: Collection[int]) -> tuple[int, ...]:
    return tuple(takewhile(lambda token: token not in stop_tokens, answer.output_tokens))


class _Prompted(NamedTuple):
    question: Question
    prompt: list[int]


def _fitting(
    context: RunContext, tokenizer: Tokenizer, questions: Sequence[Question]
) -> list[_Prompted]:
    """Return the questions whose prompts are short enough."""
    limit = context.challenge.workload.question_tokens
    counted = _COUNTED_LIMITS * limit
    prompts = tokenizer.chat([question.prompt for question in questions], most=counted)
    fitting = []
    for question, prompt in zip(questions, prompts, strict=True):
        if len(prompt) <= limit:
            fitting.append(_Prompted(question, prompt))
        else:
            fix = "Raise workload.question_tokens to keep it."
            length = len(prompt) if len(prompt) <= counted else f"over {counted}"
            _leave_out(context, question, f"its prompt has {length} tokens. {fix}")
    sizes = [len(json.dumps([asdict(question), prompt])) for question, prompt in fitting]
    check_size(QuestionSet, sum(sizes) + 3 * STEP_BYTES * len(fitting))
    return fitting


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
