import subprocess
from pathlib import Path

from mlx_referee.isolation import linux
from mlx_referee.isolation.sandbox import Mounts
from mlx_referee.isolation.selftest import self_test
from support.challenges import need


def test_with_cuda_every_worker_runs_in_its_scratch_under_one_name(tmp_path, monkeypatch):
    sandbox = linux.Bubblewrap()
    need(self_test(sandbox).error is None, "bubblewrap")
    monkeypatch.setattr(linux, "gpu_paths", lambda: [Path("/sys/devices")])
    names = set()
    for scratch in (tmp_path / "one", tmp_path / "other"):
        scratch.mkdir()
        mounts = Mounts(read_only=(), scratch=scratch, gpu=True)
        command = sandbox.confine(["/bin/sh", "-c", "pwd -P; : > written"], mounts)
        names.add(subprocess.run(command, capture_output=True, check=True).stdout)
        assert (scratch / "written").exists()
    assert len(names) == 1
