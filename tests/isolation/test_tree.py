"""The caps, freezing and clean-up, in each real sandbox. Every hog here is bounded."""

import json
import textwrap
from dataclasses import replace
from time import monotonic, sleep

import psutil
import pytest

from mlx_referee.errors import Code, RunError
from mlx_referee.isolation.caps import Limits
from mlx_referee.isolation.interpreter import EXECUTABLE
from mlx_referee.isolation.launcher import Launcher
from mlx_referee.isolation.sandbox import Mounts
from support.challenges import alive, wait_for

PRELUDE = """
import json, os, sys, time
def reply(data=b"x"): os.write(int(os.environ["MLX_REFEREE_PIPE"].split(",")[1]), data)
"""


@pytest.fixture
def start(sandbox, tmp_path):
    trees = []

    def start(code, **caps):
        limits = replace(Limits(1e9, 8, 1e6, {tmp_path: 1e6}), **caps)
        argv = [str(EXECUTABLE), "-I", "-S", "-c", PRELUDE + textwrap.dedent(code)]
        mounts = Mounts(tuple(Launcher(sandbox).python_paths), tmp_path)
        trees.append(sandbox.start(argv, mounts, {"LANG": "C.UTF-8"}, limits))
        return trees[-1]

    yield start
    for tree in trees:
        tree.kill()


def read(tree, seconds=30):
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
    ],
    ids=["a past spike", "memory over the tree", "processes", "disk", "output"],
)
def test_each_cap_has_its_own_failure(start, code, caps, failure):
    with pytest.raises(RunError) as raised:
        read(start(f"{code}\ntime.sleep(60)", **caps))
    assert raised.value.code is failure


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
    assert set(names) - {"PWD", "__CF_USER_TEXT_ENCODING"} == {"LANG", "MLX_REFEREE_PIPE"}


def test_a_frozen_tree_does_no_work_until_it_is_thawed(start, tmp_path):
    tree = start("""
        if os.fork() == 0:
            os.setsid()
            for _ in range(6000):
                with open("ticks", "a") as file: file.write("x")
                time.sleep(0.01)
        time.sleep(60)
    """)
    wait_for((ticks := tmp_path / "ticks").exists)
    assert tree.usage().processes == 2
    tree.freeze()
    sleep(0.2)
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
