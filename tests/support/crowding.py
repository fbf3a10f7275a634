"""Keeps test processes that share a few cores from wasting them."""

import os
import sys
from contextlib import suppress


def share_the_cores():
    """Call this before any other process starts, since they all inherit what it sets."""
    os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"  # the least: an idle thread sleeps, and never spins
    if sys.platform == "linux":
        # MLX hands each operation to a second thread. With no core free, that thread would
        # interrupt the first every time, which doubles what a small model costs.
        with suppress(PermissionError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
