"""Views of a scene that a busy machine does not stretch: by processor time, or a script. Linux only."""

import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from mlx_referee.measure.runtime import LoadedRuntime
from mlx_referee.measure.sessions import TimedRequest
from support.challenges import wait_for
from support.scene import WORK


def as_if_idle(scene):
    """Each turn costs what the worker computed in it, and nothing for waiting for a core."""
    restart, turn = LoadedRuntime.restart_clock, LoadedRuntime.turn

    def restart_clock(self):
        restart(self)
        self.origin = self.worker.tree.cpu_seconds()

    @contextmanager
    def take_turn(self, more):
        with turn(self, more) as deadline:
            yield deadline
        self.elapsed = self.worker.tree.cpu_seconds() - self.origin

    scene.patch.setattr(LoadedRuntime, "restart_clock", restart_clock)
    scene.patch.setattr(LoadedRuntime, "turn", take_turn)


def by_the_script(scene, chunk, **steps):
    """A chunk costs `chunk`. `steps` has each side's seconds for a first decode step, and a later."""
    honest = LoadedRuntime.take_turns

    def take_turns(self, turns):
        replies = []
        for turn, (reading, _) in zip(turns, honest(self, turns), strict=True):
            if turn.begins:
                self.scripted, self.decoding = 0.0, False
            self.scripted += chunk if turn.prefill else steps[self.engine.side][self.decoding]
            self.elapsed, self.decoding = self.scripted, not turn.prefill
            replies.append((reading, self.scripted))
        return replies

    scene.patch.setattr(LoadedRuntime, "take_turns", take_turns)
    scene.patch.setattr(LoadedRuntime, "charge_out_of_turn", lambda self: None)


def watch_the_baselines_turns(scene):
    """Adds to `scene.stolen` what the candidate computes during the baseline's timed turns.

    A turn lasts until a candidate that wants a core has had one for a token's work.
    """
    begin, take_turns, candidates = TimedRequest.__init__, TimedRequest.take_turns, []

    def note(self, runtime, *arguments):
        begin(self, runtime, *arguments)
        if runtime.engine.side == "candidate":
            candidates.append(psutil.Process(runtime.worker.tree._supervisor.pid))

    def watched(self, count):
        if self._runtime.engine.side == "candidate":
            return take_turns(self, count)
        before = _seconds(process.pid for process in candidates[-1].children(recursive=True))

        def gained():
            return sum(seconds - before[pid] for pid, seconds in _seconds(before).items())

        take_turns(self, count)
        wait_for(lambda: gained() >= WORK or not any(map(_wants_a_core, before)))
        scene.stolen += gained()
        return None

    scene.patch.setattr(TimedRequest, "__init__", note)
    scene.patch.setattr(TimedRequest, "take_turns", watched)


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
