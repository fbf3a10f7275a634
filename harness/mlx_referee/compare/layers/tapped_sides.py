"""Puts the search's questions to the two workers, and carries a recording from one to the other."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from msgspec import structs

from mlx_referee.compare.checks.checked_side import CheckedSide, CheckSubject
from mlx_referee.layer_taps import (
    RECORDING,
    LayerRequest,
    RecordRequest,
    ReplayRequest,
    TappedPass,
    TapReading,
)

RECORDING_BYTES = 1 << 30
"""A recording lies on disk. A model with more than this is compared a few layers at a time."""


class MeasuredTap(NamedTuple):
    """HEAD's reading at one tap, with what it is held to."""

    reading: TapReading
    rounding: float
    limit: float


class Replayed(NamedTuple):
    taps: dict[str, MeasuredTap]
    """In the order in which HEAD passed them."""
    last_boundary: int


@dataclass(frozen=True, kw_only=True)
class TappedSides:
    """Each method raises RunError for a crash, and OSError for a full disk."""

    yardstick: CheckedSide
    head: CheckedSide
    subject: CheckSubject
    workshop: Path
    """A folder that both workers can read."""
    fit_together: bool

    @property
    def float_type(self) -> str:
        return self.yardstick.float_type(self.subject) or "float32"

    def ask(self, side: CheckedSide, request: LayerRequest, kind: Any) -> Any:
        if not self.fit_together:
            other = self.head if side is self.yardstick else self.yardstick
            other.close()
        return side.ask(self.subject, "layers", kind, name=self.subject.name, request=request)

    def replay(
        self,
        tapped: TappedPass,
        nudge: float,
        limit_for: Callable[[float], float],
        head_slots: dict[str, int] | None = None,
    ) -> Replayed:
        """Record the yardstick, measure its rounding, and then HEAD. `limit_for` takes rounding."""
        with self._recording(tapped) as (recording, last_boundary):
            request = ReplayRequest(structs.replace(tapped, last=last_boundary), str(recording))
            nudged = self._read(self.yardstick, structs.replace(request, nudge=nudge))
            limits = {tap: limit_for(reading.median) for tap, reading in nudged.items()}
            for_head = structs.replace(request.tapped, slots=head_slots or {})
            readings = self._read(self.head, ReplayRequest(for_head, str(recording), limits))
        taps = {
            tap: MeasuredTap(reading, nudged[tap].median, limits[tap])
            for tap, reading in readings.items()
            if tap in nudged
        }
        return Replayed(taps, last_boundary)

    def _read(self, side: CheckedSide, request: ReplayRequest) -> Mapping[str, TapReading]:
        return {reading.tap: reading for reading in self.ask(side, request, list[TapReading])}

    @contextmanager
    def _recording(self, tapped: TappedPass) -> Iterator[tuple[Path, int]]:
        last_boundary = self.ask(self.yardstick, RecordRequest(tapped, RECORDING_BYTES), int)
        with TemporaryDirectory(dir=self.workshop, ignore_cleanup_errors=True) as folder:
            recording = Path(folder, RECORDING)
            self.yardstick.move_from_scratch(RECORDING, recording)
            yield recording, last_boundary
