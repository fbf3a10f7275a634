"""Views of a scene that a busy machine does not stretch: by processor time, or a script. Linux only."""

import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from mlx_referee.measure.clock import WorkerClock
from mlx_referee.measure.drivers.fed_tokens.driver import RunningRequest
from mlx_referee.measure.drivers.fed_tokens.feeder import TimedReading, TokenFeeder
from mlx_referee.measure.sessions import SessionRunner
from support.challenges import wait_for
from support.scene import WORK


def as_if_idle(scene):
    """Each step costs what the worker computed in it, and nothing for waiting for a core."""

    def restart(self, honest=WorkerClock.restart):
        honest(self)
        self.origin = self._tree.cpu_seconds()

    @contextmanager
    def on_clock(self, freeze_after=True, honest=WorkerClock.on_clock):
        with honest(self, freeze_after) as deadline:
            yield deadline
        self.elapsed = self._tree.cpu_seconds() - self.origin

    scene.patch.setattr(WorkerClock, "restart", restart)
    scene.patch.setattr(WorkerClock, "on_clock", on_clock)


def by_the_script(scene, chunk, **decode_seconds):
    """A chunk costs `chunk`. Each side has its seconds for a first decode step, and for a later."""

    def feed(self, steps, honest=TokenFeeder.feed):
        replies = []
        for step, reply in zip(steps, honest(self, steps), strict=True):
            if step.begins:
                self.scripted = 0.0
                self.decoding = False
            own = decode_seconds[self.runtime.engine.side]
            self.scripted += chunk if step.prefill else own[self.decoding]
            self.decoding = not step.prefill
            self.runtime.clock.elapsed = self.scripted
            replies.append(TimedReading(reply.reading, self.scripted))
        return replies

    scene.patch.setattr(TokenFeeder, "feed", feed)
    scene.patch.setattr(WorkerClock, "charge_out_of_turn", lambda self: None)


def watch_the_baselines_turns(scene):
    """Adds to `scene.stolen` what the candidate computes during the baseline's timed stints.

    A stint lasts until a candidate that wants a core has had one for a token's work.
    """
    timed_candidates = []

    def time(self, runtimes, *rest, honest=SessionRunner._time):
        for runtime in runtimes:
            if runtime.engine.side == "candidate":
                timed_candidates.append(psutil.Process(runtime.worker.tree._supervisor.pid))
        try:
            return honest(self, runtimes, *rest)
        finally:
            timed_candidates.clear()

    def run(self, stint, honest=RunningRequest.run):
        if not timed_candidates or self._feeder.runtime.engine.side == "candidate":
            return honest(self, stint)
        before = _seconds(process.pid for process in timed_candidates[0].children(recursive=True))

        def gained():
            return sum(seconds - before[pid] for pid, seconds in _seconds(before).items())

        work = honest(self, stint)
        wait_for(lambda: gained() >= WORK or not any(map(_wants_a_core, before)))
        scene.stolen += gained()
        return work

    scene.patch.setattr(SessionRunner, "_time", time)
    scene.patch.setattr(RunningRequest, "run", run)


def _seconds(pids):
    found = {}
    for pid in pids:
        with suppress(OSError):
            found[pid] = time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid names it
    return found


def _wants_a_core(pid):
    with suppress(OSError):
        threads = Path(f"/proc/{pid}/task").iterdir()
        return any("State:\tR" in (thread / "status").read_text() for thread in threads)
    return False
