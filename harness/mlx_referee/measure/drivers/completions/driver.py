"""The driver that times an engine's own loop and sampler. It asks for no log-probabilities."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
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
from mlx_referee.measure.driver import WHOLE_TASK, Stint
from mlx_referee.measure.runtime import LoadedRuntime
from mlx_referee.measure.scenarios.figures import ScenarioFigures
from mlx_referee.measure.scenarios.running import RunningTurn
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
        return RunningRequests(runtime, task, earlier, self.vocabulary)


class RunningRequests(RunningTurn):
    def __init__(
        self, runtime: LoadedRuntime, turn: Turn, earlier: Sequence[TurnResult], vocabulary: int
    ) -> None:
        super().__init__(runtime, turn, earlier)
        self._vocabulary = vocabulary
        self._due_seconds = turn.due_seconds or [0.0] * len(turn.prompts)
        self._requests = [
            CompletionRequest(
                tokens=(*history_after(last), *prompt.tokens),
                max_tokens=prompt.output_length,
                sampling=SamplerSettings(temperature=prompt.temperature),
                due_seconds=due,
            )
            for prompt, last, due in zip(turn.prompts, self._before, self._due_seconds, strict=True)
        ]
        self._ids: list[list[int]] = [[] for _ in turn.prompts]
        self._arrivals: list[list[float]] = [[] for _ in turn.prompts]
        self._declined: Declined | None = None
        self._schedule_began = 0.0
        self._restart_clock_and_peak()

    def run(self, stint: Stint) -> float:
        """Requests would fall due while the side is frozen, so a schedule runs whole."""
        return super().run(WHOLE_TASK if self._turn.due_seconds else stint)

    def finish(self) -> TurnResult:
        if self._declined:
            error = self._error(Code.CRASHED, f"it cannot do this, since {self._declined.reason}.")
            blamed = self._runtime.engine.blame(error)
            raise DeclinedTurnError(blamed.code, blamed.detail)
        return super().finish()

    def _send(self, deadline: float) -> None:
        if self._turn.due_seconds:
            self._schedule_began = self._runtime.clock.now()
        self._runtime.worker.send(
            "complete", deadline, name=TIMED_MODEL, setup=self._setup(), requests=self._requests
        )

    def _setup(self) -> EngineSetup | None:
        """A new setup empties the engine's cache, so only a later turn can find anything there."""
        turn = self._turn
        if turn.number:
            return None
        prefix_cache: Any = "memory" if turn.is_continued else "none"
        return EngineSetup(batched=len(turn.prompts) > 1, prefix_cache=prefix_cache, is_timed=True)

    def _receive(self, deadline: float) -> None:
        """No events at all end the turn."""
        events = self._runtime.worker.receive(_EVENTS, deadline)
        now = self._runtime.clock.now() - self._schedule_began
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
        if seconds < self._due_seconds[piece.request]:
            raise self._error(Code.INVALID_TOKEN, f"request {piece.request} is not due yet.")
        self._ids[piece.request].append(piece.token)
        self._arrivals[piece.request].append(seconds - self._due_seconds[piece.request])

    def _completions(self) -> list[Completion]:
        return [self._completion(stream) for stream in range(len(self._ids))]

    def _completion(self, stream: int) -> Completion:
        ids = self._ids[stream]
        self._require_full_length(stream, len(ids))
        return Completion(
            turn=self._turn,
            stream=stream,
            before=self._before[stream],
            ids=array("i", ids),
            arrivals=np.array(self._arrivals[stream]),
        )
