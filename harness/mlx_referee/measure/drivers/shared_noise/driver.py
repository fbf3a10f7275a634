"""The driver that shares its noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np
from msgspec import structs

from mlx_referee.errors import Code, RunError
from mlx_referee.formats.timings import ScenarioRun, WorkerRun
from mlx_referee.measure.accuracy import RequestErrors
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.diagnosis import diagnose
from mlx_referee.measure.driver import Pace, SideResults
from mlx_referee.measure.drivers.shared_noise.judging import (
    baseline_fault,
    judge_samples,
    naming_the_sampler,
)
from mlx_referee.measure.drivers.shared_noise.replay import TextReplay
from mlx_referee.measure.drivers.shared_noise.streaming import (
    RunningTurn,
    give_noise,
    vocabulary_of,
)
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.fidelity import Budget, Fault, Judgement
from mlx_referee.measure.runtime import LoadedRuntime
from mlx_referee.measure.scenarios.latency import reader_pace
from mlx_referee.measure.scenarios.turns import Prompt, Turn, TurnResult, completions_of
from mlx_referee.stats import significant

QUESTIONS = "questions"
"""The scenario that greedy tasks belong to."""
_INSTANT = 1e-6


@dataclass(frozen=True)
class SharedNoise:
    bench: Bench
    reference: Engine

    @cached_property
    def vocabulary(self) -> int:
        return vocabulary_of(self.bench)

    def prepare(self, runtime: LoadedRuntime, noise_seed: str) -> None:
        give_noise(runtime, noise_seed, self.vocabulary)

    def begin(
        self, runtime: LoadedRuntime, task: Turn, earlier: Sequence[TurnResult]
    ) -> RunningTurn:
        before = earlier[-1] if task.number else None
        return RunningTurn(runtime, task, before, self.vocabulary)

    def greedy_task(
        self, name: str, prompt: Sequence[int], max_tokens: int, stop_tokens: Sequence[int]
    ) -> Turn:
        """A side writes all of `max_tokens`, even past a stop token."""
        return Turn(QUESTIONS, [Prompt(prompt, temperature=0.0, offsets=[0] * max_tokens)])

    def pace(self, results: Sequence[TurnResult]) -> Pace:
        """Go by the first request."""
        completion = results[0].completions[0]
        return Pace(
            prefill=float(completion.arrivals[0]) / completion.prompt_length,
            decode=float(np.median(np.diff(completion.arrivals))),
        )

    def with_parts(
        self, run: WorkerRun, side: SideResults[TurnResult], baseline: SideResults[TurnResult]
    ) -> WorkerRun:
        names = sorted({result.task.scenario for result in side.timed})
        scenarios = tuple(_scenario_run(name, side, baseline) for name in names)
        return structs.replace(run, scenarios=scenarios)

    def check_form(self, result: TurnResult, trusted: TurnResult) -> None:
        """Every token's form was checked as its turn ended."""

    def collector(self) -> TextReplay:
        return TextReplay(self.bench, self.reference)

    def judge(self, rule: Budget, requests: Sequence[RequestErrors], hidden: bool) -> Judgement:
        baseline = [each.of_the_baseline() for each in requests]
        if fault := baseline_fault(rule, baseline):
            raise self._explain(baseline, fault, hidden).blamed_on(Code.BASELINE_FAILED)
        return self.judge_candidate(rule, requests, hidden)

    def judge_candidate(
        self, rule: Budget, requests: Sequence[RequestErrors], hidden: bool
    ) -> Judgement:
        """Judge the candidate alone, for a baseline that has passed already."""
        verdict, sampling = judge_samples(rule, requests)
        failure = self._explain(requests, verdict.fault, hidden) if verdict.fault else None
        return Judgement(verdict, failure, sampling)

    def _explain(self, requests: Sequence[RequestErrors], fault: Fault, hidden: bool) -> RunError:
        if hidden:
            return RunError(fault.code)
        return diagnose(self.bench, requests, naming_the_sampler(requests, fault))


def _scenario_run(
    name: str, side: SideResults[TurnResult], baseline: SideResults[TurnResult]
) -> ScenarioRun:
    results = [each for each in side.timed if each.task.scenario == name]
    baseline_results = [each for each in baseline.timed if each.task.scenario == name]
    arrivals = [each.arrivals for each in completions_of(results)]
    baseline_arrivals = [each.arrivals for each in completions_of(baseline_results)]
    paces = [reader_pace(*pair) for pair in zip(arrivals, baseline_arrivals, strict=True)]
    gaps = np.concatenate([np.diff(times) for times in arrivals])
    peak_bytes = max(side.card_bytes, *(result.peak_bytes for result in results))
    return ScenarioRun(
        name=name,
        requests=len(arrivals),
        output_tokens=sum(len(times) for times in arrivals),
        seconds=sum(result.seconds for result in results),
        first_token_seconds=float(np.median([times[0] for times in arrivals])),
        between_tokens_p50_seconds=float(np.quantile(gaps, 0.5)),
        between_tokens_p99_seconds=max(float(np.quantile(gaps, 0.99)), _INSTANT),
        reader_pace_seconds=fmean(paces),
        longest_gap_seconds=float(gaps.max()),
        peak_ram_gb=significant(peak_bytes / 1e9, 3),
    )
