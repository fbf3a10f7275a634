"""Loads each side as it will be timed, to see what it can do and how quick it is."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

import numpy as np

from mlx_referee.compare import workloads
from mlx_referee.compare.drawing import RequestDrawer
from mlx_referee.compare.load import sizing
from mlx_referee.compare.workloads import ScenarioWork, SidePace
from mlx_referee.completions import TIMED_MODEL, CompletionRequest, DeclinedError, EngineSetup
from mlx_referee.errors import Code, Exit, RunError, UsageError
from mlx_referee.formats.load import HIGHEST_RATE, LOAD
from mlx_referee.formats.types import Side
from mlx_referee.measure.alternation import run_alone
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.driver import TimingDriver, new_noise_seed
from mlx_referee.measure.drivers.completions.client import CompletionsClient, Reply
from mlx_referee.measure.drivers.completions.driver import DeclinedTurnError
from mlx_referee.measure.engine import Contenders, Engine, blaming
from mlx_referee.measure.runtime import LoadedRuntime, start_runtime
from mlx_referee.measure.scenarios.turns import Turn, TurnResult

T = TypeVar("T")
TurnDriver = TimingDriver[Turn, TurnResult]
SecondsForDepth = Callable[[float], float]
"""From the seconds that a worker takes to load, to those that the prompt of `deep` may take."""

_USUAL_LENGTHS = (48, 256, 2048)
_TRIAL_REPLY = 4
_SHORT_SECONDS = 0.15
"""So quick a prompt is mostly fixed costs, and says little about a longer one."""
_ATTENTION = 1.15
"""A longer prompt is taken to cost this much more for each token, until it has been tried."""


@dataclass(frozen=True, kw_only=True)
class Look:
    lacks: Sequence[str]
    pace: SidePace
    load_seconds: float
    context: int
    """The most tokens that it can take. That is fewer than was asked if a longer prompt crashed."""


@dataclass(frozen=True, kw_only=True)
class Trials:
    """What a look may ask of the sides."""

    crashes_in: Mapping[Side, Collection[str]]
    has_a_batch: bool
    has_load: bool
    has_long_prompts: bool
    context: int
    depth: SecondsForDepth


class _SideLook:
    """One side's worker, which is loaded when it is first needed."""

    def __init__(
        self, bench: Bench, driver: TurnDriver, engine: Engine, drawer: Callable[[], RequestDrawer]
    ) -> None:
        self._bench = bench.quiet()
        self._driver = driver
        self._engine = engine
        self._drawer = drawer
        self._closer = ExitStack()
        self._runtime: LoadedRuntime | None = None
        self._is_abandoned = False

    def compile_ahead(self) -> None:
        """Meet the kernels that the timing will need. A failure is left to be found again."""
        to_meet = [workloads.at_scale(kind, 1) for kind in ("chat", "long", "batch", "turns")]
        to_meet.append(workloads.at_scale("batch", 0))
        to_meet += [workloads.one_request("long", each, _TRIAL_REPLY) for each in _USUAL_LENGTHS]
        try:
            self._loaded()  # while the texts are tokenized
            for workload in to_meet:
                if workload.max_tokens <= self._bench.max_tokens:
                    with suppress(DeclinedTurnError):
                        self._run(self._drawer().opening(workload))
        except RunError:
            self.close()

    def take(self, trials: Trials) -> Look:
        runtime = self._loaded()
        lacks = self._lacks(trials)
        if self._is_base and {"begin", "step"} & set(lacks):
            raise UsageError(
                "BASE is the reference, so its runtime needs begin(tokens) and step(tokens),"
                " which return logits. Add them."
            )
        pace, context = self._pace(trials, trials.depth(runtime.load_seconds))
        if self._runtime:
            self._runtime.keep_kernels()
        return Look(lacks=lacks, pace=pace, load_seconds=runtime.load_seconds, context=context)

    def complete(self, request: CompletionRequest) -> Reply:
        client = CompletionsClient(self._loaded().worker, self._bench.limits)
        setup = EngineSetup(prefix_cache="memory" if self._engine.server else "none")
        with blaming(self._engine):
            try:
                return client.complete(TIMED_MODEL, setup, [request])[0]
            except DeclinedError as error:
                raise RunError(Code.CRASHED, f"It cannot do a request, since {error}.") from None

    @property
    def _is_base(self) -> bool:
        return self._engine.side == "baseline"

    def _lacks(self, trials: Trials) -> list[str]:
        """Name the kinds of scenario that the side says it cannot do, and the methods it lacks."""
        if self._bench.role == "submission":
            return [*self._loaded().ask("lacks", list[str]), LOAD]
        lacks = []
        crashes = "batch" in trials.crashes_in[self._engine.side]
        batch = workloads.at_scale("batch", 0)
        if trials.has_a_batch and not crashes and not self._can_run(batch, trials):
            lacks.append("batch")
        under_load = sizing.at_rate(HIGHEST_RATE, sizing.SIZES[-1])
        if trials.has_load and (crashes or not self._can_run(under_load, trials)):
            lacks.append(LOAD)
        return lacks

    def _can_run(self, batch: ScenarioWork, trials: Trials) -> bool:
        try:
            self._run(self._drawer().opening(batch))
        except DeclinedTurnError:
            return False
        except RunError as error:
            self._excuse(error, trials, "batch")
            return False
        return True

    def _pace(self, trials: Trials, seconds_for_depth: float) -> tuple[SidePace, int]:
        """Time longer and longer prompts while the next could be of use. Give the context too."""
        prefill_seconds: dict[int, float] = {}
        gaps: list[float] = []
        expected = 0.0
        context = trials.context
        lengths = _trial_lengths(context)[: None if trials.has_long_prompts else 2]
        for length, following in zip(lengths, [*lengths[1:], math.inf], strict=True):
            try:
                result = self._time_a_prompt(length, expected)
            except RunError as error:
                if not prefill_seconds:
                    raise
                self._excuse(error, trials, "long")
                context = max(prefill_seconds) + _TRIAL_REPLY
                break
            seconds = result.first_token_seconds
            prefill_seconds[length] = seconds
            gaps = gaps or np.diff(result.completions[0].arrivals).tolist()
            expected = seconds * _ATTENTION * following / length
            at_depth = seconds * max(following, workloads.DEPTHS[0]) / length
            is_too_short = seconds < _SHORT_SECONDS and length < _USUAL_LENGTHS[-1]
            if not is_too_short and at_depth > seconds_for_depth:
                break
        return SidePace(prefill_seconds, step_seconds=max(median(gaps), 1e-6)), context

    def _time_a_prompt(self, length: int, expected_seconds: float) -> TurnResult:
        """If it takes longer than was expected, it may have compiled, and is timed again."""
        name = "chat" if length == _USUAL_LENGTHS[0] else "long"
        trial = workloads.one_request(name, length, _TRIAL_REPLY)
        result = self._try(trial)
        return self._try(trial) if result.first_token_seconds > expected_seconds else result

    def _excuse(self, error: RunError, trials: Trials, kind: str) -> None:
        """Go on without what BASE crashes on, or what the checks have seen HEAD crash on."""
        is_known = error.exit is Exit.FAILED and kind in trials.crashes_in[self._engine.side]
        if not (is_known or error.code is Code.BASELINE_FAILED):
            raise error
        self.close()

    def abandon(self) -> None:
        """Have what it is doing raise RunError. Another thread may call this."""
        self._is_abandoned = True
        if runtime := self._runtime:
            runtime.worker.tree.abort()

    def close(self) -> None:
        self._runtime = None
        self._closer.close()

    def _try(self, workload: ScenarioWork) -> TurnResult:
        return self._run(self._drawer().go(workload))[0]

    def _run(self, turns: Sequence[Turn]) -> list[TurnResult]:
        return run_alone(self._driver, self._loaded(), turns)

    def _loaded(self) -> LoadedRuntime:
        if self._is_abandoned:
            raise RunError(Code.INTERRUPTED)
        if self._runtime is None:
            self._runtime = self._closer.enter_context(start_runtime(self._bench, self._engine))
            self._runtime.load()
            self._driver.prepare(self._runtime, new_noise_seed())
        return self._runtime


class FirstLook:
    """Both sides' workers. `close` must be called."""

    def __init__(
        self,
        bench: Bench,
        driver: TurnDriver,
        engines: Contenders,
        drawer: Callable[[], RequestDrawer],
        *,
        together: bool,
    ) -> None:
        self._together = together
        self._sides = {
            engine.side: _SideLook(bench, driver, engine, drawer)
            for engine in (engines.baseline, engines.candidate)
        }
        self._pool = ThreadPoolExecutor(len(self._sides))
        self._compiling: list[Future[None]] = []

    def compile_ahead(self) -> None:
        """Begin to meet the kernels that the timing will need, and return at once."""
        self._compiling = [self._pool.submit(side.compile_ahead) for side in self._sides.values()]

    def take(self, trials: Trials) -> dict[Side, Look]:
        for compiling in self._compiling:
            compiling.result()
        return self._on_both(lambda side: side.take(trials))

    def complete(self, request: CompletionRequest) -> dict[Side, Reply]:
        return self._on_both(lambda side: side.complete(request))

    def _on_both(self, work: Callable[[_SideLook], T]) -> dict[Side, T]:
        """If both sides fail, the failure is BASE's."""

        def alone(side: _SideLook) -> T:
            with closing(side):
                return work(side)

        sides = self._sides.values()
        results = self._pool.map(work, sides) if self._together else map(alone, sides)
        return dict(zip(self._sides, results, strict=True))

    def close(self) -> None:
        for side in self._sides.values():
            side.abandon()
        self._pool.shutdown()
        for side in self._sides.values():
            side.close()


def _trial_lengths(context: int) -> list[int]:
    lengths = [*_USUAL_LENGTHS, *map(workloads.deep_prompt_tokens, workloads.DEPTHS)]
    return [each for each in lengths if each + _TRIAL_REPLY <= context] or [max(context // 2, 1)]
