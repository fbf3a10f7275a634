"""Times the baseline on each scenario, to estimate how long an official run will take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from msgspec.structs import replace

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.generate.lengths import go_tokens
from mlx_referee.contest.tracks.runtimes.rules import keeps_reference_loaded
from mlx_referee.contest.tracks.runtimes.survey import answered_questions, findings, worker_starts
from mlx_referee.formats.corpus import Corpus
from mlx_referee.formats.questions import ANSWER_TOKENS, QuestionSet
from mlx_referee.formats.scenarios import Scenario
from mlx_referee.measure.alternation import run_alone
from mlx_referee.measure.driver import Pace
from mlx_referee.measure.drivers.shared_noise.driver import SharedNoise
from mlx_referee.measure.runtime import load_runtime
from mlx_referee.measure.scenarios.prompts import draw_session, tokenize_corpora
from mlx_referee.measure.scenarios.turns import TurnResult, completions_of


@dataclass(frozen=True, kw_only=True)
class _ScenarioTimes:
    start_seconds: float
    """From starting a worker to the end of its warm-up."""
    go_seconds: dict[str, float]
    """For an average go at each scenario."""
    pace: Pace


def survey_baseline(
    context: RunContext, public: Corpus, questions: QuestionSet | None, clock: Callable[[], float]
) -> list[str]:
    found = _time_scenarios(context, public, clock)
    return findings(_official_seconds(context, found, questions), found.pace)


def _time_scenarios(
    context: RunContext, public: Corpus, clock: Callable[[], float]
) -> _ScenarioTimes:
    scenarios = context.challenge.scenario
    (corpus,) = tokenize_corpora(context, public)
    session = draw_session([_middling(scenario) for scenario in scenarios], corpus)
    driver = SharedNoise(context, context.reference)
    context.progress.stage("Measuring the baseline's speed")
    began = clock()
    with load_runtime(context, context.baseline) as runtime:
        driver.prepare(runtime, session.noise_seed)
        run_alone(driver, runtime, session.warm_up)
        start_seconds = clock() - began
        if context.on_gpu:  # or the time to compile would count in every session
            run_alone(driver, runtime, session.rehearsal)
        results = run_alone(driver, runtime, session.tasks)

    go_seconds = {}
    for scenario in scenarios:
        own = [result for result in results if result.task.scenario == scenario.name]
        written = sum(len(completion.ids) for completion in completions_of(own))
        seconds = sum(result.seconds for result in own)
        go_seconds[scenario.name] = seconds * go_tokens(scenario).output / written
    return _ScenarioTimes(start_seconds=start_seconds, go_seconds=go_seconds, pace=_pace(results))


def _middling(scenario: Scenario) -> Scenario:
    """Return one go at the scenario, from the middle of its ranges."""
    shape = scenario.shape
    return replace(
        scenario,
        repeats=1,
        prompt_tokens=round(fmean(shape.prompt_tokens)),
        output_tokens=round(fmean(shape.output_tokens)),
        concurrency=round(fmean(shape.concurrency)),
        turns=round(fmean(shape.turns)),
    )


def _pace(results: Sequence[TurnResult]) -> Pace:
    """Go by the longest prompt and the longest reply, among the turns with the fewest streams."""
    fewest = min(len(result.completions) for result in results)
    completions = completions_of([each for each in results if len(each.completions) == fewest])
    read = max(completions, key=lambda completion: completion.prompt_length)
    written = max(completions, key=lambda completion: len(completion.ids))
    return Pace(
        prefill=float(read.arrivals[0]) / read.prompt_length,
        decode=float(written.arrivals[-1] - written.arrivals[0]) / (len(written.ids) - 1),
    )


def _official_seconds(
    context: RunContext, found: _ScenarioTimes, questions: QuestionSet | None
) -> float:
    """Estimate a run's time if both sides are this fast.

    Downloads, transforms, compiling and the judge are extra.
    """
    challenge = context.challenge
    sessions = challenge.official.sessions

    # Both sides do the sessions, and each scenario once more for the public gate.
    starts = worker_starts(context, sessions) + 2
    replays = 2
    generating = 0.0
    replayed_tokens = 0.0
    for scenario in challenge.scenarios_for("official", context.on_gpu):
        goes = sessions * scenario.repeats + 1
        tokens = go_tokens(scenario)
        generating += 2 * goes * found.go_seconds[scenario.name]
        replayed_tokens += goes * (tokens.prompt + tokens.output)

    answered = answered_questions(context, questions)
    if answered:
        starts += 2
        replays += 1
    for question in answered:
        prompt_tokens = len(question.prompt_tokens)
        generating += prompt_tokens * found.pace.prefill + ANSWER_TOKENS * found.pace.decode
        replayed_tokens += (prompt_tokens + ANSWER_TOKENS) / 2  # one replay serves two answers

    if context.on_gpu:  # in 16 bits the sides soon write different texts, and each is replayed
        replayed_tokens *= 2
    if not keeps_reference_loaded(context):
        starts += replays
    return starts * found.start_seconds + generating + replayed_tokens * found.pace.prefill
