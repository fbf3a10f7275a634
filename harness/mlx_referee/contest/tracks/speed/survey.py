"""Times the baseline for `referee prepare`, to estimate how long an official run will take."""

from collections.abc import Callable
from dataclasses import dataclass

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.survey import answered_questions, findings, worker_starts
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.questions import ANSWER_TOKENS, QuestionSet
from mlx_referee.measure.alternation import run_alone
from mlx_referee.measure.driver import Pace
from mlx_referee.measure.drivers.fed_tokens.driver import FedTokens
from mlx_referee.measure.drivers.fed_tokens.requests import FedRequest
from mlx_referee.measure.runtime import load_runtime


@dataclass(frozen=True, kw_only=True)
class _BaselineFigures:
    start_seconds: float
    """From starting a worker to the end of its warm-up."""
    pace: Pace


def survey_baseline(
    context: RunContext, public: Golden, questions: QuestionSet | None, clock: Callable[[], float]
) -> list[str]:
    found = _time_longest_case(context, public, clock)
    return findings(_official_seconds(context, found, public, questions), found.pace)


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
    pace = Pace(
        prefill=result.first_token_seconds / len(case.prompt_tokens),
        decode=sum(result.decode_step_seconds) / len(case.fed_tokens),
    )
    return _BaselineFigures(start_seconds=start_seconds, pace=pace)


def _official_seconds(
    context: RunContext, found: _BaselineFigures, public: Golden, questions: QuestionSet | None
) -> float:
    """Estimate a run's time if both sides are this fast.

    Downloads, transforms and the judge are extra.
    """
    challenge = context.challenge
    plan = challenge.official
    prompt_tokens = challenge.workload.prompt_tokens

    # The sessions.
    rounds = challenge.gpu_rounds if context.on_gpu else 1
    workers = 2 * plan.sessions * rounds
    starts = worker_starts(context, plan.sessions * rounds)
    prefilled = workers * plan.prefills * prompt_tokens
    decoded = workers * plan.decode_tokens

    # Both sides take the public gate, whose other lengths come to about twice the longest.
    starts += 2
    prefilled += 2 * (len(public.cases) * prompt_tokens + 2 * challenge.max_tokens)
    decoded += 2 * sum(len(case.steps) for case in public.cases)

    # The candidate answers the questions, and the baseline replays some of its answers.
    answered = answered_questions(context, questions)
    if answered:
        starts += 2
    for question in answered:
        prefilled += len(question.prompt_tokens)
        decoded += ANSWER_TOKENS
    pace = found.pace
    return starts * found.start_seconds + prefilled * pace.prefill + decoded * pace.decode
