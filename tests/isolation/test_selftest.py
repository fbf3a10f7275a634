import sys
from pathlib import Path

import pytest

from mlx_referee.errors import Code, RunError
from mlx_referee.isolation.sandbox import Mounts, Sandbox
from mlx_referee.isolation.seatbelt import Seatbelt
from mlx_referee.isolation.selftest import choose_sandbox, self_test

ESCAPES = {"read_private", "write_outside", "write_mount", "chmod_outside", "signal"}
ESCAPES |= {"tcp", "udp", "unix_socket", "environment"}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="a Linux sandbox")


class Unconfined(Sandbox):
    name = remedy = "none"

    def confine(self, argv, mounts):
        return list(argv)

    def system_paths(self):
        return []


def test_a_sandbox_stops_every_escape_but_its_known_gaps(sandbox):
    assert self_test(sandbox).blocked >= ESCAPES - sandbox.known_gaps


def test_without_a_sandbox_every_escape_works_and_the_self_test_fails():
    trial = self_test(Unconfined())
    assert trial.escaped == ESCAPES - (set() if sys.platform == "linux" else {"environment"})
    assert "It did not stop" in trial.fault(official=False)


@linux_only
def test_without_bubblewrap_landlock_serves_a_rehearsal_but_no_official_run(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert choose_sandbox(official=False).name == "landlock"
    with pytest.raises(RunError) as raised:
        choose_sandbox(official=True)
    assert raised.value.code is Code.NO_SANDBOX
    assert "apt-get install bubblewrap" in raised.value.detail


@linux_only
def test_a_bubblewrap_that_cannot_start_is_passed_over(monkeypatch, tmp_path):
    (tool := tmp_path / "bwrap").write_text("#!/bin/sh\necho 'uid map: denied' >&2; exit 1\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert choose_sandbox(official=False).name == "landlock"
    with pytest.raises(RunError) as raised:
        choose_sandbox(official=True)
    assert "uid map: denied" in raised.value.detail


def test_the_seatbelt_profile_denies_by_default_and_no_path_can_alter_it():
    odd = Path('/odd/") (allow default) ("')
    profile, parameters = Seatbelt().profile(Mounts((odd,), Path("/scratch")))
    assert profile.startswith("(version 1)\n(deny default)\n")
    assert profile.count("(") == profile.count(")")
    assert not any(word in profile for word in ("allow default", "network", "mDNS", "kern.proc"))
    assert odd in parameters.values()
    assert [path for name, path in parameters.items() if "WRITE" in name] == [Path("/scratch")]
