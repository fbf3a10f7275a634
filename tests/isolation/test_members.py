import ctypes
import os
import subprocess
from types import SimpleNamespace

import psutil
import pytest

from mlx_referee.isolation.members import Members, _Rusage, descendants, running_processes


def test_the_rusage_fields_lie_where_macos_puts_them():
    assert _Rusage.wired_size.offset == 56
    assert _Rusage.diskio_bytesread.offset == 144
    assert _Rusage.lifetime_max_phys_footprint.offset == 240
    assert _Rusage.interval_max_phys_footprint.offset == 280
    assert ctypes.sizeof(_Rusage) == 296


class MacKernel:
    """Keeps one process's ledgers as macOS does, behind the same two functions."""

    def __init__(self):
        self.usage = _Rusage()
        self.footprint = 0

    def hold(self, size):
        self.footprint = size
        for peak in ("lifetime_max_phys_footprint", "interval_max_phys_footprint"):
            setattr(self.usage, peak, max(getattr(self.usage, peak), size))

    def proc_pid_rusage(self, pid, flavour, address):
        ctypes.memmove(address, ctypes.byref(self.usage), ctypes.sizeof(_Rusage))

    def proc_reset_footprint_interval(self, pid):
        self.usage.interval_max_phys_footprint = self.footprint


@pytest.fixture
def on_a_mac(monkeypatch):
    kernel = MacKernel()
    members = Members(os.getpid(), older=set())
    members._known = [psutil.Process()]
    monkeypatch.setattr("mlx_referee.isolation.members.sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr("mlx_referee.isolation.members._libc", lambda: kernel)
    return kernel, members


def test_on_macos_a_scenarios_peak_is_its_own(on_a_mac):
    kernel, members = on_a_mac
    kernel.hold(900)
    kernel.hold(200)
    assert members.peak_bytes(cap=1000) == 900
    members.restart_peaks()
    kernel.hold(300)
    kernel.hold(100)
    assert members.peak_bytes(cap=1000) == 300


def test_on_macos_a_process_cannot_hide_a_spike_from_the_cap_by_restarting_its_peak(on_a_mac):
    kernel, members = on_a_mac
    kernel.hold(1500)
    kernel.hold(200)
    kernel.proc_reset_footprint_interval(os.getpid())
    assert members.peak_bytes(cap=1000) == 1500


def test_on_macos_a_locked_mapping_counts_as_memory(on_a_mac):
    kernel, members = on_a_mac
    kernel.hold(200)
    kernel.usage.wired_size = 5000
    assert members.peak_bytes(cap=1000) == 5200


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


def test_a_late_child_is_found_and_an_outsider_is_asked_about_only_at_first(monkeypatch):
    older = running_processes()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen(["sh", "-c", "read a"], **pipes) as outsider,
        subprocess.Popen(["sh", "-c", "read a; ( (echo; read a; :); :); :"], **pipes) as shell,
    ):
        members = Members(shell.pid, older)
        members.look()
        assert len(members) == 0
        shell.stdin.write(b"\n")
        shell.stdin.flush()
        shell.stdout.readline()
        asked = []
        ppid = psutil.Process.ppid
        monkeypatch.setattr(
            psutil.Process, "ppid", lambda self: asked.append(self.pid) or ppid(self)
        )
        members.look()
        assert len(members) == 2
        assert outsider.pid not in asked
