"""Times the baseline for `referee prepare`, to estimate how long an official run will take."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.question_gate import REPLAYED_ANSWERS
from mlx_referee.contest.tracks.runtimes.rules import choose_schedule
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.questions import ANSWER_TOKENS, QuestionSet
from mlx_referee.measure.alternation import run_alone
from mlx_referee.measure.drivers.fed_tokens.driver import FedTokens
from mlx_referee.measure.drivers.fed_tokens.requests import FedRequest
from mlx_referee.measure.runtime import load_runtime


@dataclass(frozen=True, kw_only=True)
class _BaselineFigures:
    start_seconds: float
    """From starting a worker to the end of its warm-up."""
    prefill_seconds_per_token: float
    decode_seconds_per_token: float


def survey_baseline(
    context: RunContext, public: Golden, questions: QuestionSet | None, clock: Callable[[], float]
) -> list[str]:
    found = _time_longest_case(context, public, clock)
    minutes = math.ceil(_official_seconds(context, found, public, questions) / 60)
    estimate = (
        f"An official run should take about {minutes} min, at"
        f" {1 / found.prefill_seconds_per_token:,.0f} prefill and"
        f" {1 / found.decode_seconds_per_token:,.1f} decode tokens a second."
    )
    return ["`referee mutants` shows what the accuracy budget lets through.", estimate]


def _time_longest_case(
    context: RunContext, golden: Golden, clock: Callable[[], float]
) -> _BaselineFigures:
    case = max(golden.cases, key=lambda case: len(case.steps))
    driver = FedTokens(context)
    context.progress.stage("Measuring the baseline's speed")
    began = clock()
    with load_runtime(context, context.baseline) as runtime:
        run_alone(driver, runtime, [FedRequest.warm_up(case)])
        start_seconds = clock() - began
        (result,) = run_alone(driver, runtime, [FedRequest.of(case)])
    return _BaselineFigures(
        start_seconds=start_seconds,
        prefill_seconds_per_token=result.first_token_seconds / len(case.prompt_tokens),
        decode_seconds_per_token=sum(result.decode_step_seconds) / len(case.fed_tokens),
    )


def _official_seconds(
    context: RunContext, found: _BaselineFigures, public: Golden, questions: QuestionSet | None
) -> float:
    """Estimate a run's time if both sides are this fast.

    Downloads, transforms and the judge are extra.
    """
    challenge = context.challenge
    plan = challenge.official
    prompt_tokens = challenge.workload.prompt_tokens
    on_gpu = context.on_gpu

    # The sessions.
    rounds = challenge.gpu_rounds if on_gpu else 1
    workers = 2 * plan.sessions * rounds
    starts = workers
    if on_gpu and choose_schedule(challenge, context.machine, official=True) == "interleaved":
        started_together = 2 + 2 * len(context.spare_cores)
        starts = math.ceil(workers / started_together)
    prefilled = workers * plan.prefills * prompt_tokens
    decoded = workers * plan.decode_tokens

    # Both sides take the public gate, whose other lengths come to about twice the longest.
    starts += 2
    prefilled += 2 * (len(public.cases) * prompt_tokens + 2 * challenge.max_tokens)
    decoded += 2 * sum(len(case.steps) for case in public.cases)

    # The candidate answers the questions, and the baseline replays some of its answers.
    asked = questions.cases[: plan.max_questions] if questions else ()
    if asked:
        starts += 2
        for question in (*asked, *asked[:REPLAYED_ANSWERS]):
            prefilled += len(question.prompt_tokens)
            decoded += ANSWER_TOKENS
    return (
        starts * found.start_seconds
        + prefilled * found.prefill_seconds_per_token
        + decoded * found.decode_seconds_per_token
    )
