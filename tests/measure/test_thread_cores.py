"""Which of a comparison's threads are held to a core. The workers are real, in the sandbox."""

import os
from dataclasses import replace

import psutil
import pytest

from mlx_referee.contest.commands.baseline import baseline_context
from mlx_referee.formats.challenge import read_challenge
from mlx_referee.measure.drivers.fed_tokens.feeder import TokenFeeder
from mlx_referee.measure.drivers.fed_tokens.requests import Step
from mlx_referee.measure.pairing import open_pairing
from mlx_referee.progress import Progress
from support.challenges import need

# The first token says on which threads a runtime spends its time.
BUSY = """
import threading, time
from concurrent.futures import ThreadPoolExecutor

LASTING = ThreadPoolExecutor(1)

def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass

def begin(self, tokens, honest=Runtime.begin):
    spin(0.4)
    if tokens[0] == 5:
        LASTING.submit(spin, 0.8).result()
    else:
        (passing := threading.Thread(target=spin, args=[0.8])).start()
        passing.join()
    return honest(self, tokens)

Runtime.begin = begin
import mlx.core
mlx.core.disable_compile()
"""
ON_A_LASTING_THREAD = 5
ON_A_NEW_THREAD = 6


@pytest.fixture(scope="module")
def context(small, tmp_path_factory):
    need(hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) > 1, "two cores")
    folder = small.copy(tmp_path_factory.mktemp("threads") / "contest")
    folder.append(BUSY, "baseline/runtime.py")
    with baseline_context(read_challenge(folder.path), folder.path, Progress()) as context:
        cores = tuple(sorted(os.sched_getaffinity(0))[-2:])
        yield replace(context, launcher=replace(context.launcher, cores=cores))


def held_threads(context, way_of_head, holds_threads=True):
    """For each side, say of each thread with one core whether it is the main one, and which."""

    def prime(runtime):
        way = way_of_head if runtime.engine.side == "candidate" else ON_A_LASTING_THREAD
        TokenFeeder(runtime).feed([Step([way, 7], prefill=True, begins=True)])

    def held(runtime):
        return {
            (thread.id == pid, *cores)
            for pid in runtime.worker.tree.pids()
            for thread in psutil.Process(pid).threads()
            if len(cores := os.sched_getaffinity(thread.id)) == 1
        }

    engines = [context.baseline, replace(context.baseline, side="candidate")]
    with (
        open_pairing(context, holds_threads=holds_threads) as pairing,
        pairing.loaded(engines, prime) as runtimes,
    ):
        return [held(runtime) for runtime in runtimes]


def test_each_sides_two_busiest_threads_get_the_same_two_cores(context):
    first, second = context.launcher.cores
    assert held_threads(context, ON_A_LASTING_THREAD) == [{(True, first), (False, second)}] * 2


def test_neither_side_is_held_if_one_works_on_threads_that_would_inherit_a_single_core(context):
    assert held_threads(context, ON_A_NEW_THREAD) == [set(), set()]


def test_a_contests_workers_are_never_held(context):
    assert held_threads(context, ON_A_LASTING_THREAD, holds_threads=False) == [set(), set()]
