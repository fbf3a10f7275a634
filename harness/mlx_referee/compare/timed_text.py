"""Checks a sample of the text that was timed, on the reference.

A runtime.py reports its best logits, so its text is replayed. Other text has only to be likely.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from mlx_referee.completions import DeclinedError
from mlx_referee.formats.comparison import MAX_DETAIL, OVERALL, Check
from mlx_referee.formats.text import neutralise
from mlx_referee.formats.types import MAX_AMOUNT, Outcome, Side
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.drivers.completions.client import CompletionsClient
from mlx_referee.measure.drivers.completions.likelihood import TextReader, TextReading
from mlx_referee.measure.drivers.completions.top_token_reader import TOKENS_A_REPLY, TopTokenReader
from mlx_referee.measure.drivers.shared_noise.driver import SharedNoise
from mlx_referee.measure.drivers.shared_noise.judging import by_scenario
from mlx_referee.measure.drivers.shared_noise.streaming import vocabulary_of
from mlx_referee.measure.engine import Engine, blaming
from mlx_referee.measure.fidelity import Budget, Judgement, is_mixture
from mlx_referee.measure.reference import load_reference
from mlx_referee.measure.runtime import load_runtime
from mlx_referee.measure.scenarios.turns import Completion, TurnResult, completions_of
from mlx_referee.measure.tokenizer import open_tokenizer
from mlx_referee.stats import significant

GOES_TO_READ = 2
GOES_TO_REPLAY = 8
"""How many of each scenario's goes are in the sample."""
_REPLIES_A_GO = 2
"""A server reads a token a request, so it gets only the last replies of each go."""
_STEPS_A_REQUEST = 1.5
_TOKENIZER_SECONDS = 4
_UNREADABLE = "BASE takes only text, and would not find the same tokens in it."
_BASE_TOO = "BASE's own text is not what its plain pass makes likely, so it is no yardstick."


@dataclass(frozen=True)
class _Go:
    noise_seed: str
    baseline: list[TurnResult]
    candidate: list[TurnResult]


class TimedText:
    """All that both sides wrote."""

    def __init__(self) -> None:
        self._goes: defaultdict[str, list[_Go]] = defaultdict(list)

    def add(self, noise_seed: str, results: Mapping[Side, Sequence[TurnResult]]) -> None:
        for by_base, by_head in zip(results["baseline"], results["candidate"], strict=True):
            goes = self._goes[by_base.task.scenario]
            if by_base.task.number == 0:
                goes.append(_Go(noise_seed, [], []))
            goes[-1].baseline.append(by_base)
            goes[-1].candidate.append(by_head)

    def read(self, bench: Bench, reference: Engine, scenarios: Collection[str]) -> list[Check]:
        bench.progress.stage("Reading a sample of the timed text on the reference")
        with load_reference(bench, reference) as runtime:
            return self._read(TextReader(runtime, vocabulary_of(bench)).read, scenarios, None)

    def read_on_base(self, bench: Bench, base: Engine, scenarios: Collection[str]) -> list[Check]:
        """With a server there is no reference, so BASE's best tokens stand in for one."""
        bench.progress.stage("Reading a sample of the timed text on BASE")
        with open_tokenizer(bench) as tokenizer:
            special_tokens = tokenizer.special_tokens()
        with load_runtime(bench, base) as runtime, blaming(base):
            client = CompletionsClient(runtime.worker, bench.limits)
            reader = TopTokenReader(client, vocabulary_of(bench), special_tokens)
            try:
                return self._read(reader.read, scenarios, _REPLIES_A_GO)
            except DeclinedError as error:
                reason = f"BASE cannot read it, since {error}."
                names = [*scenarios, OVERALL]
                return [Check(name=name, outcome="skipped", reason=reason) for name in names]

    def _read(
        self,
        read: Callable[[Completion], TextReading],
        scenarios: Collection[str],
        replies_a_go: int | None,
    ) -> list[Check]:
        """Check these scenarios, and then their whole. BASE's text is read only if HEAD's fails."""
        samples = {name: self._sample(name, GOES_TO_READ) for name in scenarios}

        def reading_of(goes: Sequence[Sequence[TurnResult]]) -> TextReading:
            last = slice(-replies_a_go if replies_a_go else None, None)
            completions = [each for turns in goes for each in completions_of(turns)[last]]
            return TextReading.together([read(each) for each in completions])

        def check(name: str, of_head: TextReading, goes: Sequence[_Go]) -> Check:
            if not of_head.tokens:
                return Check(name=name, outcome="skipped", reason=_UNREADABLE)
            if of_head.fault and reading_of([go.baseline for go in goes]).fault:
                return Check(name=name, outcome="skipped", reason=_BASE_TOO)
            outcome: Outcome = "failed" if of_head.fault else "passed"
            return Check(name=name, outcome=outcome, tokens=of_head.tokens, reason=of_head.fault)

        readings = {
            name: reading_of([go.candidate for go in goes]) for name, goes in samples.items()
        }
        checks = [check(name, readings[name], samples[name]) for name in scenarios]
        counted = [each.name for each in checks if each.outcome != "skipped"] or scenarios
        whole = TextReading.together([readings[name] for name in counted])
        return [*checks, check(OVERALL, whole, [go for name in counted for go in samples[name]])]

    def replay(self, driver: SharedNoise, scenarios: Collection[str]) -> list[Check]:
        """Check these scenarios, and then their whole. Raises RunError if BASE fails its own."""
        replay = driver.collector()
        for name in scenarios:
            for go in self._sample(name, GOES_TO_REPLAY):
                replay.add(go.noise_seed, go.baseline, go.candidate)
        requests = replay.errors()
        rule = Budget(mixture=is_mixture(driver.bench))
        whole = driver.judge(rule, requests, hidden=False)
        checks = [
            _check(name, driver.judge_candidate(rule.for_a_part(), part, hidden=False))
            for name, part in by_scenario(requests).items()
        ]
        return [*checks, _check(OVERALL, whole)]

    def _sample(self, scenario: str, count: int) -> list[_Go]:
        """It has the last go, since a fault may show only in a worker that has run for a while."""
        *earlier, last = self._goes[scenario]
        return [*random.sample(earlier, min(count - 1, len(earlier))), last]


def seconds_on_a_server(scenarios: int, step_seconds: float) -> float:
    """Estimate what `read_on_base` takes beside its prompts."""
    requests = scenarios * GOES_TO_READ * _REPLIES_A_GO * TOKENS_A_REPLY
    return _TOKENIZER_SECONDS + requests * _STEPS_A_REQUEST * step_seconds


def _check(name: str, judgement: Judgement) -> Check:
    verdict = judgement.verdict
    failure = judgement.failure
    assert judgement.sampling is not None
    check = Check(
        name=name,
        outcome="failed" if failure else "passed",
        tokens=judgement.sampling.tokens,
        reason=neutralise(failure.detail, MAX_DETAIL) if failure else "",
    )
    if failure and verdict.error <= verdict.allowed_error:
        return check  # another limit than the mean's was broken, and the reason has its figures
    return replace(
        check,
        error=significant(min(verdict.error, MAX_AMOUNT), 3),
        base_error=significant(verdict.baseline_error, 3),
        allowed_error=significant(verdict.allowed_error, 3),
    )
