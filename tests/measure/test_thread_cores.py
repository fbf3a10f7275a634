"""Which of a comparison's threads are held to a core. The workers are real, in the sandbox."""

import os
from dataclasses import replace
from unittest.mock import patch

import psutil
import pytest

from mlx_referee.contest.commands.baseline import baseline_context
from mlx_referee.formats.challenge import read_challenge
from mlx_referee.measure.driver import SessionPlan
from mlx_referee.measure.drivers.fed_tokens.driver import FedTokens
from mlx_referee.measure.pairing import open_pairing
from mlx_referee.measure.sessions import SessionRunner, SessionSettings
from mlx_referee.progress import Progress
from support.challenges import need

# The first token says on which threads a runtime spends its time.
BUSY = """
import threading, time
from concurrent.futures import ThreadPoolExecutor

POOLS = {5: ThreadPoolExecutor(1), 6: ThreadPoolExecutor(1)}

def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass

def begin(self, tokens, honest=Runtime.begin):
    spin(0.1)
    if tokens[0] in POOLS:
        POOLS[tokens[0]].submit(spin, 0.2).result()
    else:
        (passing := threading.Thread(target=spin, args=[0.2])).start()
        passing.join()
    return honest(self, tokens)

Runtime.begin = begin
import mlx.core
mlx.core.disable_compile()
"""
IN_A_POOL = 5
IN_ANOTHER_POOL = 6
ON_A_NEW_THREAD = 7
NOT_HELD = {"baseline": set(), "candidate": set()}


@pytest.fixture(scope="module")
def context(small, tmp_path_factory):
    need(hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) > 1, "two cores")
    folder = small.copy(tmp_path_factory.mktemp("threads") / "contest")
    folder.append(BUSY, "baseline/runtime.py")
    with baseline_context(read_challenge(folder.path), folder.path, Progress()) as context:
        cores = tuple(sorted(os.sched_getaffinity(0))[-2:])
        yield replace(context, launcher=replace(context.launcher, cores=cores))


def held_in_sessions(context, *, opening, timed, holds_threads=True):
    """Time two sessions. Give each pair's threads with one core: whether main, and which core."""
    held = {}

    class Watching(FedTokens):
        def begin(self, runtime, task, earlier):
            held[runtime] = {
                (thread.id == pid, *cores)
                for pid in runtime.worker.tree.pids()
                for thread in psutil.Process(pid).threads()
                if len(cores := os.sched_getaffinity(thread.id)) == 1
            }
            return super().begin(runtime, task, earlier)

    driver = Watching(context)
    plan = SessionPlan(
        opening=[driver.greedy_task("opening", [opening, 9], 2, ())],
        tasks=[driver.greedy_task("timed", [timed, 9], 2, ())],
    )
    engines = [context.baseline, replace(context.baseline, side="candidate")]
    settings = SessionSettings(schedule="interleaved", holds_threads=holds_threads)
    driver_records = patch.object(Watching, "with_parts", lambda self, run, *_: run)
    with open_pairing(context) as pairing, driver_records:
        runner = SessionRunner(pairing, driver, settings)
        for _ in range(2):
            runner.run(engines, plan)
    workers = [(runtime.engine.side, threads) for runtime, threads in held.items()]
    return [dict(workers[start : start + 2]) for start in range(0, len(workers), 2)]


def held_alike(context):
    first, second = context.launcher.cores
    return {side: {(True, first), (False, second)} for side in NOT_HELD}


def test_each_sides_two_busiest_threads_get_the_same_two_cores(context):
    pairs = held_in_sessions(context, opening=IN_A_POOL, timed=IN_A_POOL)
    assert pairs == [held_alike(context)] * 2


def test_a_side_whose_threads_come_and_go_is_not_held(context):
    pairs = held_in_sessions(context, opening=ON_A_NEW_THREAD, timed=ON_A_NEW_THREAD)
    assert pairs == [NOT_HELD] * 2


@pytest.mark.parametrize("timed", [IN_ANOTHER_POOL, ON_A_NEW_THREAD])
def test_a_session_in_which_a_held_side_starts_threads_is_timed_again(context, timed):
    pairs = held_in_sessions(context, opening=IN_A_POOL, timed=timed)
    assert pairs == [held_alike(context), NOT_HELD, NOT_HELD]


def test_a_contests_workers_are_never_held(context):
    pairs = held_in_sessions(context, opening=IN_A_POOL, timed=IN_A_POOL, holds_threads=False)
    assert pairs == [NOT_HELD] * 2
