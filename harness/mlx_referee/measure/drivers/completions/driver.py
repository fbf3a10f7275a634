"""The driver that times an engine's own loop and sampler. It asks for no log-probabilities."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

import numpy as np

from mlx_referee.completions import (
    TIMED_MODEL,
    CompletionRequest,
    Declined,
    Ending,
    EngineSetup,
    Piece,
    SamplerSettings,
)
from mlx_referee.errors import Code, RunError
from mlx_referee.measure.driver import Stint
from mlx_referee.measure.engine import blaming
from mlx_referee.measure.runtime import LoadedRuntime
from mlx_referee.measure.scenarios.figures import ScenarioFigures
from mlx_referee.measure.scenarios.turns import Completion, Turn, TurnResult, history_after

_EVENTS: Any = list[Piece | Ending | Declined]


class DeclinedTurnError(RunError):
    """An engine says that it lacks what a turn needs."""


@dataclass(frozen=True)
class OwnLoop(ScenarioFigures):
    """Its workers must have the role "completions"."""

    vocabulary: int

    def prepare(self, runtime: LoadedRuntime, noise_seed: str) -> None:
        """With one seed, both sides tend to write the same text, and so to use the same experts."""
        runtime.ask("seed", type(None), seed=int(noise_seed[:8], 16))

    def begin(
        self, runtime: LoadedRuntime, task: Turn, earlier: Sequence[TurnResult]
    ) -> "RunningRequests":
        before = earlier[-1] if task.number else None
        return RunningRequests(runtime, task, before, self.vocabulary)


class RunningRequests:
    """One turn on one worker."""

    def __init__(
        self, runtime: LoadedRuntime, turn: Turn, before: TurnResult | None, vocabulary: int
    ) -> None:
        """`before` is the turn that this one goes on from."""
        self._runtime = runtime
        self._turn = turn
        self._vocabulary = vocabulary
        self._before: Sequence[Completion | None] = [None] * len(turn.prompts)
        if before is not None:
            self._before = before.completions
        self._unsent = [
            CompletionRequest(
                tokens=(*history_after(last), *prompt.tokens),
                max_tokens=prompt.output_length,
                sampling=SamplerSettings(temperature=prompt.temperature),
            )
            for prompt, last in zip(turn.prompts, self._before, strict=True)
        ]
        self._ids: list[list[int]] = [[] for _ in turn.prompts]
        self._arrivals: list[list[float]] = [[] for _ in turn.prompts]
        self._declined: Declined | None = None
        self.busy = True
        runtime.restart_peak_memory()
        runtime.clock.restart()

    def run(self, stint: Stint) -> float:
        worker = self._runtime.worker
        with self._runtime.clock.on_clock() as deadline:
            if self._unsent:
                setup = self._setup()
                worker.send(
                    "complete", deadline, name=TIMED_MODEL, setup=setup, requests=self._unsent
                )
                self._unsent = []
            end = monotonic() + stint.seconds
            while self.busy and monotonic() < end:
                if end <= deadline and not worker.has_reply(end):
                    break
                self._take(worker.receive(_EVENTS, deadline))
        return 0.0 if self.busy else self._turn.work

    def finish(self) -> TurnResult:
        runtime = self._runtime
        if self._declined:
            error = self._error(Code.CRASHED, f"it cannot do this, since {self._declined.reason}.")
            blamed = runtime.engine.blame(error)
            raise DeclinedTurnError(blamed.code, blamed.detail)
        runtime.clock.charge_out_of_turn()
        peak_bytes = runtime.peak_memory_bytes()
        with blaming(runtime.engine):
            completions = [self._completion(stream) for stream in range(len(self._ids))]
        return TurnResult(
            task=self._turn,
            completions=completions,
            seconds=runtime.clock.elapsed,
            peak_bytes=peak_bytes,
        )

    def _setup(self) -> EngineSetup | None:
        """A new setup empties the engine's cache, so only a later turn can find anything there."""
        turn = self._turn
        if turn.number:
            return None
        prefix_cache: Any = "memory" if turn.is_continued else "none"
        return EngineSetup(batched=len(turn.prompts) > 1, prefix_cache=prefix_cache, is_timed=True)

    def _take(self, events: Sequence[Piece | Ending | Declined]) -> None:
        """No events at all end the turn."""
        now = self._runtime.clock.now()
        self.busy = bool(events)
        for event in events:
            if isinstance(event, Declined):
                self._declined = event
            elif isinstance(event, Piece):
                self._add(event, now)

    def _add(self, piece: Piece, seconds: float) -> None:
        if not 0 <= piece.request < len(self._ids):
            raise self._error(Code.INVALID_TOKEN, f"there is no request {piece.request}.")
        if len(self._ids[piece.request]) == self._turn.prompts[piece.request].output_length:
            raise self._error(Code.INVALID_TOKEN, f"request {piece.request} runs past its length.")
        if not 0 <= piece.token < self._vocabulary:
            raise self._error(Code.INVALID_TOKEN, "an id is outside the vocabulary.")
        self._ids[piece.request].append(piece.token)
        self._arrivals[piece.request].append(seconds)

    def _completion(self, stream: int) -> Completion:
        """A shorter reply must never look like a faster one."""
        ids = self._ids[stream]
        wanted = self._turn.prompts[stream].output_length
        if len(ids) < wanted:
            counts = f"{len(ids)} of its {wanted} tokens"
            raise self._error(Code.STOPPED_SHORT, f"request {stream} got {counts}.")
        return Completion(
            turn=self._turn,
            stream=stream,
            before=self._before[stream],
            ids=array("i", ids),
            arrivals=np.array(self._arrivals[stream]),
        )

    def _error(self, code: Code, detail: str) -> RunError:
        return RunError(code, f"{self._turn.label}: {detail}")
