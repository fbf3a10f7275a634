import sys

import pytest

from mlx_referee.isolation import caps


def test_a_containers_limits_count_and_no_limit_is_none(tmp_path, monkeypatch):
    monkeypatch.setattr(caps, "_CONTAINER", tmp_path)
    whole = caps.usable_cores(), caps.usable_memory_bytes()
    for cpu, memory, expected in (
        ("max 100000", "max", whole),
        ("50000 100000", "4000", (1, 4000)),
    ):
        (tmp_path / "cpu.max").write_text(cpu)
        (tmp_path / "memory.max").write_text(memory)
        assert (caps.usable_cores(), caps.usable_memory_bytes()) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="macOS cannot pin a process")
@pytest.mark.parametrize(
    ("reserved", "usable", "expected"),
    [
        ((5, 6), 7, [(0, 1), (2, 3)]),
        ((5, 6), 5, [(0, 1)]),
        ((5, 6), 1, []),
        ((), 7, []),
    ],
)
def test_spare_cores_come_in_whole_sets_within_the_quota(monkeypatch, reserved, usable, expected):
    monkeypatch.setattr(caps.os, "sched_getaffinity", lambda pid: set(range(7)))
    monkeypatch.setattr(caps, "usable_cores", lambda: usable)
    assert caps.spare_cores(reserved) == expected
