"""A worker's clock, which the referee owns. It runs whenever the worker can."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from mlx_referee.errors import Code, RunError
from mlx_referee.formats.settings import Limits
from mlx_referee.measure.engine import Engine, blaming
from mlx_referee.measure.freezer import Freezer

if TYPE_CHECKING:
    from mlx_referee.isolation.tree import ProcessTree


class RunTime:
    """The seconds that each engine's workers have taken so far, for `limits.run_seconds`."""

    def __init__(self) -> None:
        self._seconds_by_code: defaultdict[Path, float] = defaultdict(float)

    def add(self, engine: Engine, seconds: float) -> None:
        self._seconds_by_code[engine.code] += seconds

    def of(self, engine: Engine) -> float:
        return self._seconds_by_code[engine.code]

    def most_of_any_other(self, engine: Engine) -> float:
        totals = self._seconds_by_code.copy()  # another thread may be adding to it
        totals.pop(engine.code, None)
        return max(totals.values(), default=0)


class WorkerClock:
    def __init__(
        self, tree: "ProcessTree", engine: Engine, limits: Limits, run_time: RunTime
    ) -> None:
        self._tree = tree
        self._engine = engine
        self._limits = limits
        self._run_time = run_time
        self._freezes = False
        self._started = monotonic()
        self._stopped = self._started
        self.freezer = Freezer(tree)
        self.elapsed = 0.0
        """Seconds since the last `restart`, but for the stint that is running."""
        self.out_of_turn_seconds = 0.0
        """What it has been charged for work that it did while frozen."""

    def freeze_between_stints(self) -> None:
        """Freeze the worker now, and from now on whenever it is not on the clock."""
        self._freezes = True
        with blaming(self._engine):
            self.freezer.freeze()

    def restart(self) -> None:
        self.elapsed = 0.0
        self._stopped = monotonic()

    def now(self) -> float:
        """Read the clock while it runs."""
        return self.elapsed + monotonic() - self._started

    @contextmanager
    def on_clock(self, freeze_after: bool = True) -> Iterator[float]:
        """Let the worker run, and give the deadline for its answer."""
        was_frozen = self.freezer.frozen
        if was_frozen:
            with blaming(self._engine):
                self.freezer.prepare_to_thaw()
            self.charge_out_of_turn()
            self._started = monotonic()
        else:  # it could have worked since its last answer, so that gap is its time too
            self._started = self._stopped
        request_left = self._limits.request_seconds - self.elapsed + self._tree.stalled_seconds
        run_left = self._run_seconds_left()
        try:
            if was_frozen:
                self.freezer.thaw()
            yield self._started + min(request_left, run_left)
            if self._freezes and freeze_after:
                self._stopped = self.freezer.freeze()
            else:
                self._stopped = monotonic()
        except RunError as error:
            raise self._blamed(error, out_of_run_time=run_left < request_left) from None
        if freeze_after:
            self.freezer.card_memory.note_freeze()
        seconds = self._stopped - self._started
        self.elapsed += seconds
        self._run_time.add(self._engine, seconds)

    @contextmanager
    def loading(self) -> Iterator[float]:
        """Time the worker's load, as `elapsed`, and give the seconds that it may take."""
        began = monotonic()
        allowed = self._limits.load_seconds
        run_left = self._run_seconds_left()
        try:
            yield min(allowed, run_left)
        except RunError as error:
            raise self._blamed(error, out_of_run_time=run_left < allowed) from None
        self.elapsed = monotonic() - began
        self._run_time.add(self._engine, self.elapsed)

    def charge_out_of_turn(self) -> None:
        """Add any processor or GPU time that the worker took while it was frozen."""
        seconds = self.freezer.take_seconds_used()
        self.out_of_turn_seconds += seconds
        self.elapsed += seconds

    @contextmanager
    def refusing_stalls(self) -> Iterator[None]:
        """Refuse the times that were taken within this, if the referee stood still meanwhile."""
        before = self._tree.stalled_seconds
        yield
        stalled = self._tree.stalled_seconds - before
        if stalled > 0:
            raise RunError(Code.REFEREE_STALLED, f"It stood still for {stalled:.0f} s.")

    def _run_seconds_left(self) -> float:
        return self._limits.run_seconds - self._run_time.of(self._engine)

    def _blamed(self, error: RunError, out_of_run_time: bool) -> RunError:
        if error.code is Code.TIMEOUT and out_of_run_time:
            if self._run_time.most_of_any_other(self._engine) > self._limits.run_seconds / 2:
                return RunError(Code.BASELINE_FAILED, "limits.run_seconds is too small for it too.")
            error = RunError(Code.RUN_TIMEOUT, error.detail)
        return self._engine.blame(error)
