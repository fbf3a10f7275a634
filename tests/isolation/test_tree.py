"""The caps, freezing and clean-up, in each real sandbox. Every hog here is bounded."""

import json
import math
import os
import textwrap
from dataclasses import replace
from time import monotonic, sleep
from types import SimpleNamespace

import psutil
import pytest

from mlx_referee.errors import Code, RunError
from mlx_referee.isolation.caps import Caps, keeping_off, reserved_cores
from mlx_referee.isolation.interpreter import EXECUTABLE
from mlx_referee.isolation.launcher import Launcher
from mlx_referee.isolation.sandbox import Mounts
from support.challenges import alive, wait_for

PRELUDE = """
import json, os, sys, time
def reply(data=b"x"): os.write(int(os.environ["MLX_REFEREE_PIPE"].split(",")[1]), data)
"""
THREADS = (
    "import threading\nfor _ in range(1100): threading.Thread(target=time.sleep, args=[60]).start()"
)
UNLINKED = "for _ in range(120): os.write({}, bytes(900_000))"


@pytest.fixture
def start(sandbox, tmp_path):
    trees = []

    def start(code, **caps):
        usual = Caps(memory_bytes=1e9, processes=8, output_bytes=1e6, disk_bytes={tmp_path: 1e6})
        limits = replace(usual, **caps)
        argv = [str(EXECUTABLE), "-I", "-S", "-c", PRELUDE + textwrap.dedent(code)]
        mounts = Mounts(tuple(Launcher(sandbox).python_paths), tmp_path)
        trees.append(sandbox.start(argv, mounts, {"LANG": "C.UTF-8"}, limits))
        return trees[-1]

    yield start
    for tree in trees:
        tree.kill()


def read(tree, seconds=60):
    return tree.read(monotonic() + seconds)


@pytest.mark.parametrize(
    ("code", "caps", "failure"),
    [
        ("data = b'x' * 150_000_000; del data", {"memory_bytes": 1e8}, Code.MEMORY_LIMIT),
        (
            "os.fork(); os.fork(); data = b'x' * 40_000_000",
            {"memory_bytes": 1e8},
            Code.MEMORY_LIMIT,
        ),
        ("for _ in range(4): os.fork()", {}, Code.PROCESS_LIMIT),
        ("for n in range(30): open(str(n), 'w').write('x' * 100_000)", {}, Code.DISK_LIMIT),
        ("for _ in range(30): print('x' * 100_000)", {}, Code.OUTPUT_LIMIT),
        (THREADS, {}, Code.PROCESS_LIMIT),
        (UNLINKED.format("os.open('.', os.O_TMPFILE | os.O_RDWR)"), {}, Code.DISK_LIMIT),
        (UNLINKED.format("os.memfd_create('x')"), {"memory_bytes": 1e8}, Code.MEMORY_LIMIT),
    ],
    ids=[
        "a past spike",
        "memory over the tree",
        "processes",
        "disk",
        "output",
        "threads",
        "deleted files",
        "memory files",
    ],
)
def test_each_cap_has_its_own_failure(start, code, caps, failure):
    if "os.write" in code and not psutil.LINUX:
        pytest.skip("only Linux shows files that have no name")
    with pytest.raises(RunError) as raised:
        read(start(f"{code}\ntime.sleep(60)", **caps))
    assert raised.value.code is failure


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux says what is shared")
def test_memory_that_forked_processes_share_counts_once(start):
    tree = start(
        "data = b'x' * 60_000_000\nif all([os.fork(), os.fork()]): reply()\ntime.sleep(60)",
        memory_bytes=1.2e8,
    )
    read(tree)
    tree.enforce()
    assert tree.usage().processes >= 3


def test_a_cap_that_is_broken_between_two_freezes_is_found_in_the_second(start, tmp_path):
    tree = start("""
        reply()
        while not os.path.exists("go"): time.sleep(0.01)
        for n in range(30): open(str(n), "w").write("x" * 100_000)
        open("done", "w")
        time.sleep(60)
    """)
    read(tree)
    tree.freeze()
    assert tree.enforce().processes == tree.enforce().processes == 1
    (tmp_path / "go").touch()
    tree.thaw()
    wait_for((tmp_path / "done").exists)
    tree.freeze()
    for _ in range(2):
        with pytest.raises(RunError) as raised:
            tree.enforce()
        assert raised.value.code is Code.DISK_LIMIT


def test_silence_ends_at_the_deadline(start):
    with pytest.raises(RunError) as raised:
        read(start("time.sleep(60)"), seconds=0.3)
    assert raised.value.code is Code.TIMEOUT


def test_a_process_that_never_reads_cannot_block_the_referee(start):
    with pytest.raises(RunError) as raised:
        start("time.sleep(60)").write(bytes(10**6), monotonic() + 0.3)
    assert raised.value.code is Code.TIMEOUT


def test_nothing_is_inherited_from_the_referees_environment(start, monkeypatch):
    monkeypatch.setenv("PLANTED_SECRET", "x")
    names = json.loads(read(start("reply(json.dumps(list(os.environ)).encode())")))
    assert set(names) - {"PWD", "__CF_USER_TEXT_ENCODING"} == {
        "LANG",
        "MLX_REFEREE_LOGITS",
        "MLX_REFEREE_PIPE",
    }


def test_a_frozen_tree_does_no_work_until_it_is_thawed(start, tmp_path):
    tree = start("""
        if os.fork() == 0:
            os.setsid()
            for _ in range(6000):
                with open("ticks", "a") as file: file.write("x")
                time.sleep(0.01)
        time.sleep(60)
    """)
    ticks = tmp_path / "ticks"
    wait_for(ticks.exists)
    members = psutil.Process(tree._supervisor.pid).children(recursive=True)
    assert tree.usage().processes == 2
    tree.freeze()
    # A control group has come to rest by now. A signal takes hold only when its target next runs.
    wait_for(lambda: tree.has_cgroup or {p.status() for p in members} == {psutil.STATUS_STOPPED})
    frozen_at = ticks.stat().st_size
    sleep(0.3)
    assert ticks.stat().st_size == frozen_at
    tree.thaw()
    wait_for(lambda: ticks.stat().st_size > frozen_at)


@pytest.mark.skipif(not psutil.LINUX, reason="macOS cannot adopt an orphaned daemon")
@pytest.mark.parametrize("frozen", [False, True])
def test_a_daemon_dies_with_the_tree(start, frozen):
    before = set(psutil.Process().children(recursive=True))
    tree = start("""
        if os.fork() == 0:
            os.setsid()
            if os.fork(): os._exit(0)
        else:
            os.wait()
            reply()
        time.sleep(60)
    """)
    read(tree)
    members = set(psutil.Process().children(recursive=True)) - before
    assert tree.usage().processes == 2
    if frozen:
        tree.freeze()
    tree.kill()
    assert alive(members) == []


ALARMED = """
    import ctypes, signal, struct
    signal.signal(signal.SIGCONT, lambda *_: None)
    libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
    for tenths in range(1, 600):  # a SIGSTOP cancels any timer whose signal is pending just then
        libc.timer_create(1, struct.pack("Pii48x", 0, signal.SIGCONT, 0), ctypes.byref(timer))
        libc.timer_settime(timer, 0, struct.pack("4l", 0, 0, *divmod(tenths * 10**8, 10**9)), None)
    reply()
    for _ in range(10**9): pass
"""


@pytest.mark.skipif(not psutil.LINUX, reason="it needs timer_create")
@pytest.mark.parametrize("cgroup", ["auto", "off"])
def test_a_timer_undoes_a_signal_but_not_the_freezer_and_its_time_is_seen(
    start, monkeypatch, cgroup
):
    monkeypatch.setenv("MLX_REFEREE_CGROUP", cgroup)
    tree = start(ALARMED)
    if cgroup == "auto" and not tree.has_cgroup:
        pytest.skip("this machine delegates no cgroup")
    read(tree)
    tree.enforce()
    tree.freeze()
    before = tree.cpu_seconds()
    if cgroup == "off":
        wait_for(lambda: tree.cpu_seconds() > before + 0.1)
    else:
        sleep(0.3)
        assert tree.cpu_seconds() < before + 0.01


@pytest.mark.skipif(not reserved_cores(1), reason="needs Linux and two cores")
def test_a_pinned_tree_cannot_leave_its_cores_and_the_referee_keeps_off_them(start):
    cores = reserved_cores(1)
    everywhere = os.sched_getaffinity(0)
    code = f"os.sched_setaffinity(0, {everywhere}); reply(json.dumps(list(os.sched_getaffinity(0))).encode())"
    assert json.loads(read(start(code, cores=cores))) == list(cores)
    with keeping_off(cores):
        assert os.sched_getaffinity(0) == everywhere - set(cores)
    assert os.sched_getaffinity(0) == everywhere


def test_the_peak_memory_can_be_started_afresh(start):
    tree = start("data = b'x' * 200_000_000; del data; reply(); time.sleep(60)")
    read(tree)
    assert tree.usage().peak_memory_bytes > 2e8
    tree.restart_peak()
    assert (tree.usage().peak_memory_bytes < 1e8) == psutil.LINUX


def test_a_pause_of_the_referee_is_not_the_workers_timeout(start, monkeypatch):
    tree = start("reply(); os.read(int(os.environ['MLX_REFEREE_PIPE'].split(',')[0]), 1); reply()")
    paused = []
    read(tree)
    poller = tree._pollers[tree._replies]

    def poll(milliseconds):
        if paused:
            return poller.poll(milliseconds)
        paused.append(1000)
        tree.write(b"x", math.inf)
        return []

    monkeypatch.setattr("mlx_referee.isolation.tree.monotonic", lambda: monotonic() + sum(paused))
    tree._pollers[tree._replies] = SimpleNamespace(poll=poll, unregister=poller.unregister)
    assert read(tree) == b"x"
    assert tree.stalled_seconds > 990
