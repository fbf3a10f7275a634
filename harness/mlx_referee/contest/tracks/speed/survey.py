"""Tries the baseline for `referee prepare`: how fast it is, and how far its rounding goes."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.questions import REPLAYED_ANSWERS
from mlx_referee.contest.tracks.runtimes.rules import choose_schedule, tolerance_key
from mlx_referee.contest.tracks.track import Survey
from mlx_referee.formats.challenge import Fidelity
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.questions import ANSWER_TOKENS, QuestionSet
from mlx_referee.measure.comparison import compare
from mlx_referee.measure.runtime import load_runtime, turns_of
from mlx_referee.measure.sessions import warm_up_turns
from mlx_referee.stats import significant

HEADROOM = 4
"""The tolerance is at least this many times the baseline's own rounding."""


@dataclass(frozen=True, kw_only=True)
class _BaselineFigures:
    logit_error: float
    """The most that another chunking moved a top logit."""
    start_seconds: float
    """From starting a worker to the end of its warm-up."""
    prefill_seconds_per_token: float
    decode_seconds_per_token: float


def survey_baseline(
    context: RunContext, public: Golden, questions: QuestionSet | None, clock: Callable[[], float]
) -> Survey:
    found = _replay_longest_case(context, public, clock)
    minutes = math.ceil(_official_seconds(context, found, public, questions) / 60)
    estimate = (
        f"An official run should take about {minutes} min, at"
        f" {1 / found.prefill_seconds_per_token:,.0f} prefill and"
        f" {1 / found.decode_seconds_per_token:,.1f} decode tokens a second."
    )
    if context.challenge.fidelity.rule == "budget":
        return Survey(["`referee mutants` shows what the accuracy budget lets through.", estimate])
    key = tolerance_key(public.device, context.machine.device)
    tolerance = _tolerance(context, key, found.logit_error)
    rounding = (
        f"Another chunking moved a top logit by up to {found.logit_error:.2g}, so fidelity.{key} is"
        f" {tolerance:g}. `referee mutants` shows what that lets through."
    )
    return Survey([rounding, estimate], settings={"fidelity": {key: tolerance}})


def _tolerance(context: RunContext, key: str, logit_error: float) -> float:
    rules = context.challenge.fidelity
    tolerance = significant(max(HEADROOM * logit_error, Fidelity().tolerance), 2)
    if context.machine.device != "cpu" and logit_error == 0:
        tolerance = rules.gpu_tolerance  # this GPU showed no rounding to go by
    if (chosen := getattr(rules, key)) != getattr(Fidelity(), key):
        tolerance = max(tolerance, chosen)  # the organiser may have allowed lower precision
    return tolerance


def _replay_longest_case(
    context: RunContext, golden: Golden, clock: Callable[[], float]
) -> _BaselineFigures:
    """Replay a full case in smaller chunks, which sums in another order as an honest port does."""
    case = max(golden.cases, key=lambda case: len(case.steps))
    own_chunk = context.challenge.workload.chunk_tokens
    smaller_chunk = max(min(own_chunk, len(case.prompt_tokens)) * 3 // 4, 1)
    context.progress.stage("Measuring the baseline's speed and its rounding")
    began = clock()
    with load_runtime(context, context.baseline) as runtime:
        for turn in warm_up_turns(context, case):
            runtime.take(turn)
        start_seconds = clock() - began
        # Timed in the challenge's own chunks: a GPU compiles anew for each other size.
        for turn in turns_of(case.prompt_tokens, (), own_chunk):
            runtime.take(turn)
        prefill_seconds = runtime.elapsed
        readings = [runtime.take(turn) for turn in turns_of(case.prompt_tokens, (), smaller_chunk)]
        before_decode = runtime.elapsed
        readings += [runtime.take(turn) for turn in turns_of((), case.fed_tokens, smaller_chunk)]
        decode_seconds = runtime.elapsed - before_decode
    errors = compare(case, smaller_chunk, readings, readings).candidate["absolute"]
    return _BaselineFigures(
        logit_error=float(errors.max()),
        start_seconds=start_seconds,
        prefill_seconds_per_token=prefill_seconds / len(case.prompt_tokens),
        decode_seconds_per_token=decode_seconds / (len(case.steps) - 1),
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
    on_gpu = context.device != "cpu"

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
