"""A turn under way on one worker: its stints, its clock and its result, whatever the driver."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from time import monotonic

from mlx_referee.errors import Code, RunError
from mlx_referee.measure.driver import Stint
from mlx_referee.measure.engine import blaming
from mlx_referee.measure.runtime import LoadedRuntime
from mlx_referee.measure.scenarios.turns import Completion, Turn, TurnResult

_SHORTEST_STINT = 0.005


class RunningTurn(ABC):
    """A subclass makes its requests, and only then calls `_restart_clock_and_peak`."""

    def __init__(self, runtime: LoadedRuntime, turn: Turn, earlier: Sequence[TurnResult]) -> None:
        """A later turn of a conversation goes on from the last of `earlier`."""
        self._runtime = runtime
        self._turn = turn
        self._before: Sequence[Completion | None] = [None] * len(turn.prompts)
        if turn.number:
            self._before = earlier[-1].completions
        self._is_sent = False
        self.busy = True

    def run(self, stint: Stint) -> float:
        worker = self._runtime.worker
        with self._runtime.clock.on_clock() as deadline:
            if not self._is_sent:
                self._send(deadline)
                self._is_sent = True
            end = monotonic() + max(stint.seconds, _SHORTEST_STINT)
            while self.busy and monotonic() < end:
                if end <= deadline and not worker.has_reply(end):
                    break
                self._receive(deadline)
        return 0.0 if self.busy else self._turn.work

    def finish(self) -> TurnResult:
        runtime = self._runtime
        runtime.clock.charge_out_of_turn()
        peak_bytes = runtime.peak_memory_bytes()
        with blaming(runtime.engine):
            completions = self._completions()
        return TurnResult(
            task=self._turn,
            completions=completions,
            seconds=runtime.clock.elapsed,
            peak_bytes=peak_bytes,
        )

    @abstractmethod
    def _send(self, deadline: float) -> None: ...

    @abstractmethod
    def _receive(self, deadline: float) -> None:
        """Take one reply. The last one clears `busy`."""

    @abstractmethod
    def _completions(self) -> list[Completion]: ...

    def _restart_clock_and_peak(self) -> None:
        self._runtime.restart_peak_memory()
        self._runtime.clock.restart()

    def _require_full_length(self, stream: int, length: int) -> None:
        """A shorter reply must never look like a faster one."""
        wanted = self._turn.prompts[stream].output_length
        if length < wanted:
            counts = f"{length} of its {wanted} tokens"
            raise self._error(Code.STOPPED_SHORT, f"request {stream} got {counts}.")

    def _error(self, code: Code, detail: str) -> RunError:
        return RunError(code, f"{self._turn.label}: {detail}")
