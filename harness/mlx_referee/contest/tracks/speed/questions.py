"""Questions: calibrating them on the baseline, and asking them of a candidate."""

import json
import math
import random
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import fmean, median

from msgspec.structs import asdict

from mlx_referee.contest.tracks.speed.gate import GateResult
from mlx_referee.contest.tracks.speed.golden import choice_of
from mlx_referee.contest.tracks.speed.rules import tolerance_key
from mlx_referee.contest.tracks.track import RunContext
from mlx_referee.errors import Code, Exit, RunError, UsageError
from mlx_referee.formats.documents import check_size
from mlx_referee.formats.golden import STEP_BYTES
from mlx_referee.formats.private import Answer, Answers
from mlx_referee.formats.questions import ANSWER_TOKENS, CalibratedQuestion, Question, QuestionSet
from mlx_referee.formats.records import FirstTokenGate
from mlx_referee.formats.types import Device
from mlx_referee.measure.comparison import Compared, compare
from mlx_referee.measure.diagnosis import diagnose
from mlx_referee.measure.engine import Engine, blaming
from mlx_referee.measure.fidelity import near_ties
from mlx_referee.measure.gate import answer, work_of
from mlx_referee.measure.runtime import (
    LOAD_WORK,
    PREFILL_TOKEN_WORK,
    Continuation,
    Script,
    Turn,
    load_runtime,
)
from mlx_referee.measure.tokenizer import Tokenizer, open_tokenizer
from mlx_referee.stats import significant

SHOWN_FAILURES = 10
REPLAYED_ANSWERS = 16
"""The baseline replays this many answers, drawn in secret after all have been given."""
_SECRET = random.SystemRandom()


def accepted_first_tokens(question: CalibratedQuestion, limit: float) -> Collection[int]:
    return question.supplied_first_tokens or near_ties(question.baseline_first_step, limit)


def generate(
    context: RunContext,
    engine: Engine,
    prompts: Sequence[Sequence[int]],
    stop: Collection[int],
    seed: str = "",
) -> list[Continuation]:
    """Each prompt's free, greedy continuation, less its stop token, from one fresh worker."""
    costs = [len(prompt) * PREFILL_TOKEN_WORK + ANSWER_TOKENS for prompt in prompts]
    context.progress.stage(
        f"Asking the {engine.side} {len(prompts)} questions", LOAD_WORK + sum(costs)
    )
    continuations = []
    with load_runtime(context, engine, seed) as runtime:
        # A first call pays for compiling, which is no part of the time to first token.
        runtime.take(Turn([0], prefill=True, begins=True))
        for prompt, cost in zip(prompts, costs, strict=True):
            given = runtime.continue_greedily(prompt, ANSWER_TOKENS, stop)
            spoken = tuple(token for token in given.tokens if token not in stop)
            continuations.append(replace(given, tokens=spoken))
            context.progress.advance(cost)
        runtime.enforce_caps()
    return continuations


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


def tie_limit(context: RunContext, recorded_on: Device, measured: float) -> float:
    """Return how far a logit may move. Under a budget, the public gate has `measured` that."""
    rules = context.challenge.fidelity
    tolerance = float(getattr(rules, tolerance_key(recorded_on, context.machine.device)))
    if rules.rule == "tolerance":
        return tolerance
    # Questions that a GPU recorded hold its rounding, which this machine's gate may not show.
    return max(measured, rules.floor, tolerance if recorded_on != context.machine.device else 0)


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


def missed_questions(missed: Sequence[CalibratedQuestion]) -> RunError:
    lines = [
        f"Question {case.id}: the baseline answers {case.baseline_answer!r}" for case in missed
    ]
    return RunError(Code.FIRST_TOKEN, "\n".join(lines[:SHOWN_FAILURES]))


def calibrate_questions(context: RunContext, questions: Sequence[Question]) -> QuestionSet:
    """Record the baseline's answers. Leave out, with a warning, a question that it would fail."""
    limit, device = context.challenge.workload.question_tokens, context.machine.device
    context.progress.stage("Tokenizing the questions")
    with open_tokenizer(context) as tokenizer:
        fitting = []
        for question, prompt in zip(
            questions, tokenizer.chat([q.prompt for q in questions]), strict=True
        ):
            if len(prompt) <= limit:
                fitting.append((question, prompt))
            else:
                fix = "Raise workload.question_tokens to keep it."
                _leave_out(context, question, f"its prompt has {len(prompt)} tokens. {fix}")
        sizes = (len(json.dumps([asdict(q), prompt])) + 3 * STEP_BYTES for q, prompt in fitting)
        check_size(QuestionSet, sum(sizes))
        stop = tokenizer.stop_tokens()
        given = generate(context, context.baseline, [prompt for _, prompt in fitting], stop)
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
        responses = question.accepted_responses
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
