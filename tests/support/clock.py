"""Lets a worker spend minutes of the referee's time in an instant.

A test can then set a limit that no busy machine makes an honest worker miss, and still have one
worker overrun it. Run as a program, this file is the `referee` command on such a clock.
"""

import sys
import time

import mlx_referee.contest.jobs.pipeline
import mlx_referee.contest.tracks.draft.server
import mlx_referee.isolation.client
import mlx_referee.measure.sessions  # noqa: F401 - these load every module that sets a deadline
from mlx_referee.cli import main
from mlx_referee.isolation import tree

SKIPPING = [sys.executable, "-P", __file__]
SKIP = """
import os, pathlib, select
def skip(seconds):
    (note := pathlib.Path(os.environ["TMPDIR"], f"skip-{seconds}")).touch()
    while note.exists():
        select.select([], [], [], 0.005)
"""
"""The worker's side. It returns once the referee's clock has moved on by `seconds`."""

_LOOK_SECONDS = 0.02


def allow_skips(replace):
    """`replace` is setattr, or a monkeypatch's."""
    skipped, honest = [], tree.ProcessTree._wait

    def now():
        return time.monotonic() + sum(skipped)

    def wait(self, descriptor, deadline):
        while (soon := now() + _LOOK_SECONDS) < deadline:
            if honest(self, descriptor, soon):
                return True
            for folder in self._limits.disk_bytes:
                for note in folder.glob("skip-*"):
                    skipped.append(float(note.name.removeprefix("skip-")))
                    note.unlink()
                    if now() > deadline:  # or a quick reply could still win the race
                        return False
        return honest(self, descriptor, deadline)

    replace(tree.ProcessTree, "_wait", wait)
    for name, module in list(sys.modules.items()):
        if name.startswith("mlx_referee.") and hasattr(module, "monotonic"):
            replace(module, "monotonic", now)


if __name__ == "__main__":
    allow_skips(setattr)
    sys.exit(main())
