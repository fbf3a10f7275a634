"""The driver that shares its noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from mlx_referee.errors import Code, RunError
from mlx_referee.measure.accuracy import RequestErrors
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.diagnosis import diagnose
from mlx_referee.measure.drivers.shared_noise.judging import (
    baseline_fault,
    judge_samples,
    naming_the_sampler,
)
from mlx_referee.measure.drivers.shared_noise.replay import TextReplay
from mlx_referee.measure.drivers.shared_noise.streaming import NoisyTurn, give_noise, vocabulary_of
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.fidelity import Budget, Fault, Judgement
from mlx_referee.measure.reference import ReferenceWorker
from mlx_referee.measure.runtime import LoadedRuntime
from mlx_referee.measure.scenarios.figures import ScenarioFigures
from mlx_referee.measure.scenarios.turns import Prompt, Turn, TurnResult

QUESTIONS = "questions"
"""The scenario that greedy tasks belong to."""


@dataclass(frozen=True)
class SharedNoise(ScenarioFigures):
    bench: Bench
    reference: Engine
    references_at_once: int = 1
    """How many may replay side by side."""

    @cached_property
    def vocabulary(self) -> int:
        return vocabulary_of(self.bench)

    @cached_property
    def reference_worker(self) -> ReferenceWorker:
        return ReferenceWorker(self.bench, self.reference)

    def prepare(self, runtime: LoadedRuntime, noise_seed: str) -> None:
        give_noise(runtime, noise_seed, self.vocabulary)

    def begin(self, runtime: LoadedRuntime, task: Turn, earlier: Sequence[TurnResult]) -> NoisyTurn:
        return NoisyTurn(runtime, task, earlier, self.vocabulary)

    def greedy_task(
        self, name: str, prompt: Sequence[int], max_tokens: int, stop_tokens: Sequence[int]
    ) -> Turn:
        """A side writes all of `max_tokens`, even past a stop token."""
        return Turn(QUESTIONS, [Prompt(prompt, temperature=0.0, offsets=[0] * max_tokens)])

    def check_form(self, result: TurnResult, trusted: TurnResult) -> None:
        """Every token's form was checked as its turn ended."""

    def collector(self) -> TextReplay:
        return TextReplay(self.bench, self.reference_worker, self.references_at_once)

    def judge(self, rule: Budget, requests: Sequence[RequestErrors], hidden: bool) -> Judgement:
        baseline = [each.of_the_baseline() for each in requests]
        if fault := baseline_fault(rule, baseline):
            raise self._explain(rule, baseline, fault, hidden).blamed_on(Code.BASELINE_FAILED)
        return self.judge_candidate(rule, requests, hidden)

    def judge_candidate(
        self, rule: Budget, requests: Sequence[RequestErrors], hidden: bool
    ) -> Judgement:
        """Judge the candidate alone, for a baseline that has passed already."""
        verdict, sampling = judge_samples(rule, requests)
        failure = self._explain(rule, requests, verdict.fault, hidden) if verdict.fault else None
        return Judgement(verdict, failure, sampling)

    def _explain(
        self, rule: Budget, requests: Sequence[RequestErrors], fault: Fault, hidden: bool
    ) -> RunError:
        if hidden:
            return RunError(fault.code)
        return diagnose(self.bench, requests, naming_the_sampler(rule, requests, fault))
