"""Profiles one go at each scenario."""

from collections.abc import Sequence
from statistics import fmean

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.profile import ProfiledWork, ask_for_spans
from mlx_referee.formats.corpus import Corpus
from mlx_referee.measure.alternation import run_alone
from mlx_referee.measure.drivers.shared_noise.driver import SharedNoise
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.runtime import LoadedRuntime, load_runtime
from mlx_referee.measure.scenarios.prompts import Drawer, draw_session, tokenize_corpora
from mlx_referee.measure.scenarios.turns import Turn, TurnResult, completions_of, history_after
from mlx_referee.protocol import Span

SCENARIO = "Scenario "
TRACED_TOKENS = 128
"""A longer reply is cut to this, or its trace would be too large to open."""


def profile_scenarios(context: RunContext, candidate: Engine, public: Corpus) -> list[ProfiledWork]:
    scenarios = context.challenge.scenario
    (corpus,) = tokenize_corpora(context, public)
    session = draw_session(scenarios, corpus)
    driver = SharedNoise(context, context.reference)
    # The trace gets prompts of its own, since a runtime may have cached those that were timed.
    drawer = Drawer(corpus)
    profiled = []
    context.progress.stage("Profiling the submission")
    with load_runtime(context, candidate) as runtime:
        driver.prepare(runtime, session.noise_seed)
        run_alone(driver, runtime, session.warm_up)
        if context.on_gpu:
            run_alone(driver, runtime, session.rehearsal)
        for scenario in scenarios:
            times = _describe(run_alone(driver, runtime, drawer.draw(scenario)))
            spans = _trace_last_turn(driver, runtime, drawer.draw(scenario))
            profiled.append(ProfiledWork(name=SCENARIO + scenario.name, times=times, spans=spans))
    return profiled


def _describe(results: Sequence[TurnResult]) -> str:
    completions = completions_of(results)
    seconds = sum(result.seconds for result in results)
    prompt_tokens = sum(each.prompt_length for each in completions)
    output_tokens = sum(len(each.ids) for each in completions)
    first_token = fmean(each.arrivals[0] for each in completions)
    later_tokens = sum(each.arrivals[-1] - each.arrivals[0] for each in completions)
    between_tokens = later_tokens / (output_tokens - len(completions))
    return (
        f"{1e3 * seconds:,.0f} ms to read {prompt_tokens:,} tokens and write {output_tokens:,}:"
        f" first token {1e3 * first_token:,.1f}, between tokens {1e3 * between_tokens:,.1f}"
    )


def _trace_last_turn(
    driver: SharedNoise, runtime: LoadedRuntime, turns: Sequence[Turn]
) -> list[Span]:
    """A conversation's last turn shows what a runtime makes of the earlier ones."""
    earlier = run_alone(driver, runtime, turns[:-1])
    requests = []
    for stream, prompt in enumerate(turns[-1].shortened(TRACED_TOKENS).prompts):
        before = earlier[-1].completions[stream] if earlier else None
        requests.append(prompt.as_message(history_after(before)))
    return ask_for_spans(runtime, "trace_generation", requests=requests)
