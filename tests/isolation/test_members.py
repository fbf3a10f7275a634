import ctypes
import subprocess

import psutil

from mlx_referee.isolation.members import Members, _Rusage, descendants, running_processes


def test_the_rusage_fields_lie_where_macos_puts_them():
    assert _Rusage.diskio_bytesread.offset == 144
    assert _Rusage.lifetime_max_phys_footprint.offset == 240
    assert ctypes.sizeof(_Rusage) == 296


def test_a_walk_by_children_finds_grandchildren_and_passes_over_the_dead():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", "( (echo; read a; :); :); :"], **pipes) as shell:
        shell.stdout.readline()
        root = psutil.Process(shell.pid)
        found = descendants(
            root, lambda pid: [*(c.pid for c in psutil.Process(pid).children()), 2**30]
        )
        assert len(found) == 2
        assert set(found) == set(root.children(recursive=True))


def test_a_member_is_found_even_if_an_older_process_had_its_id():
    older = running_processes()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", "( (echo; read a; :); :); :"], **pipes) as shell:
        shell.stdout.readline()
        ids = [child.pid for child in psutil.Process(shell.pid).children(recursive=True)]
        members = Members(shell.pid, older | {(pid, 0) for pid in ids})
        members.look()
        assert len(members) == 2
