import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from mlx_referee.errors import Code, RunError
from mlx_referee.isolation import seatbelt, selftest
from mlx_referee.isolation.launcher import Launcher
from mlx_referee.isolation.sandbox import Mounts
from mlx_referee.isolation.seatbelt import Seatbelt
from mlx_referee.isolation.selftest import Unconfined, choose_sandbox, self_test

ESCAPES = {"read_private", "write_outside", "write_mount", "chmod_outside", "signal"}
ESCAPES |= {"tcp", "udp", "unix_socket", "environment"}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="a Linux sandbox")


def test_a_sandbox_stops_every_escape_but_its_known_gaps(sandbox):
    assert self_test(sandbox).blocked >= ESCAPES - sandbox.known_gaps


def test_without_a_sandbox_every_escape_works_and_the_self_test_fails():
    result = self_test(Unconfined())
    assert result.escaped == ESCAPES
    assert "It did not stop" in result.fault(official=False)


@linux_only
def test_without_bubblewrap_landlock_serves_a_local_run_but_no_official_run(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert choose_sandbox(official=False).name == "landlock"
    with pytest.raises(RunError) as raised:
        choose_sandbox(official=True)
    assert raised.value.code is Code.NO_SANDBOX
    assert "apt-get install bubblewrap" in raised.value.detail


@linux_only
def test_a_bubblewrap_that_cannot_start_is_passed_over(monkeypatch, tmp_path):
    tool = tmp_path / "bwrap"
    tool.write_text("#!/bin/sh\necho 'uid map: denied' >&2; exit 1\n")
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


def test_seatbelt_denies_other_processes_details_before_it_allows_its_own():
    rules = Seatbelt().profile(Mounts((), Path("/scratch")))[0].splitlines()
    assert [rule for rule in rules if "process-info" in rule] == [
        "(deny process-info*)",
        "(allow process-info* (target self) (target same-sandbox))",
    ]


def test_a_probe_that_fails_outside_the_sandbox_too_counts_as_not_run(sandbox, monkeypatch):
    @contextmanager
    def without_the_marker(targets=selftest._targets):
        with targets() as (aims, udp):
            yield {**aims, "marker": "in no environment"}, udp

    monkeypatch.setattr(selftest, "_targets", without_the_marker)
    result = self_test(sandbox)
    assert result.not_run == {"environment"}
    assert "environment" not in result.blocked
    assert result.fault(official=False) is None
    assert result.fault(official=True) is not None


def test_each_seatbelt_worker_has_a_capped_shader_cache_that_goes_with_it(tmp_path, monkeypatch):
    profiles = []

    class Unenforced(Seatbelt):
        def confine(self, argv, mounts):
            profiles.append(self.profile(mounts))
            return list(argv)

    monkeypatch.setattr(seatbelt, "user_folders", lambda: [tmp_path])
    launcher = Launcher(Unenforced())
    with launcher.trusted("backend") as first, launcher.trusted("backend"):
        own, other = (parameters["LEND_0"] for _, parameters in profiles)
        assert sorted(tmp_path.iterdir()) == sorted({own, other})
        profile, parameters = profiles[0]
        assert parameters["WRITE_1"] == own
        assert other not in parameters.values()
        assert "/private/var/folders" not in profile
        with (own / "kernels").open("wb") as file:
            file.truncate(2_000_000_000)
        with pytest.raises(RunError) as raised:
            first.tree.enforce()
        assert raised.value.code is Code.DISK_LIMIT
    assert list(tmp_path.iterdir()) == []


def test_seatbelts_denials_are_the_workers_own_lines_of_the_log(tmp_path, monkeypatch):
    tool = tmp_path / "log"
    monkeypatch.setattr(seatbelt, "LOG_TOOL", tool)
    assert Seatbelt().logged_denials(1) is None
    worker = "kernel[0:1] (Sandbox) Sandbox: python3.12(71) deny(1) mach-lookup com.apple.x"
    other = "kernel[0:1] (Sandbox) Sandbox: Mail(9) deny(1) file-read-data /Users/a/letter"
    tool.write_text(f"#!/bin/sh\necho '{worker}\n{other}\n{worker}'\n")
    tool.chmod(0o755)
    assert Seatbelt().logged_denials(1) == ["deny(1) mach-lookup com.apple.x"]
