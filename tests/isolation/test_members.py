import ctypes
import subprocess

import psutil

from mlx_referee.isolation.members import _Rusage, descendants


def test_the_rusage_fields_lie_where_macos_puts_them():
    assert (_Rusage.diskio_bytesread.offset, _Rusage.lifetime_max_phys_footprint.offset) == (
        144,
        240,
    )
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
