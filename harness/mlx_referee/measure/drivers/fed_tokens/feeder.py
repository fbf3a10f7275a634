"""Feeds steps to a runtime on its clock, and takes its logits out of the shared memory."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from mlx_referee.measure.accuracy import FloatType
from mlx_referee.measure.drivers.fed_tokens.logits import Reading, read_logits
from mlx_referee.measure.drivers.fed_tokens.requests import Step
from mlx_referee.measure.engine import blaming
from mlx_referee.measure.runtime import LoadedRuntime
from mlx_referee.protocol import MAX_VOCABULARY

_TYPE_AND_SIZE: Any = tuple[FloatType, Annotated[int, Meta(ge=1, le=MAX_VOCABULARY)]]


class TimedReading(NamedTuple):
    reading: Reading
    seconds: float
    """The worker's clock when the reply had come."""


class TokenFeeder:
    def __init__(self, runtime: LoadedRuntime, sketch_seed: str = "") -> None:
        self.runtime = runtime
        self._sketch_seed = sketch_seed
        self._vector = memoryview(b"")
        self._vector_type: FloatType = "float32"

    def feed(self, steps: Sequence[Step]) -> list[TimedReading]:
        """Feed steps with no freeze between them.

        A worker learns a step's tokens only once the referee has its own copy of the reply before.
        That copy is read while the worker is busy with the next step, or after its clock stops.
        """
        worker = self.runtime.worker
        clock = self.runtime.clock
        readings: list[Reading] = []
        times: list[float] = []
        for number, step in enumerate(steps, start=1):
            if step.begins:
                clock.restart()
            with clock.on_clock(freeze_after=number == len(steps)) as deadline:
                if step.begins:
                    worker.send("begin", deadline, tokens=step.tokens)
                else:
                    worker.send("step", deadline, tokens=step.tokens, prefill=step.prefill)
                if times:
                    readings.append(self._read_vector())
                float_type, size = worker.receive(_TYPE_AND_SIZE, deadline)
                self._copy_vector(float_type, size)
            times.append(clock.elapsed)
        with blaming(self.runtime.engine):
            readings.append(self._read_vector())
        return [TimedReading(*pair) for pair in zip(readings, times, strict=True)]

    def last_reading(self, steps: Sequence[Step]) -> Reading:
        """Feed steps, and return only the reply to the last."""
        return self.feed(steps)[-1].reading

    def _copy_vector(self, float_type: FloatType, size: int) -> None:
        """Copy a reply's logits. That is on the clock, or a worker could go on writing after it."""
        length = size * (4 if float_type == "float32" else 2)
        if length != len(self._vector):
            self._vector = memoryview(bytearray(length))
        self.runtime.worker.tree.read_shared(self._vector)
        self._vector_type = float_type

    def _read_vector(self) -> Reading:
        return read_logits(self._vector, self._vector_type, self._sketch_seed)
