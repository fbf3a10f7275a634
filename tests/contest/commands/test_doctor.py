import shutil
import sys

import pytest

from mlx_referee.contest.commands import doctor
from support.challenges import need, referee

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Linux's BLAS and sandboxes")


@pytest.mark.usefixtures("compiler")
def test_doctor_reports_the_sandbox_the_device_and_the_blas():
    stdout = referee("doctor", expect=0).stdout
    assert all(word in stdout for word in ("read_private", "Device", "OpenBLAS", "tiny 4-bit"))


@pytest.mark.usefixtures("compiler")
def test_doctor_fails_where_a_new_kernel_cannot_be_compiled_and_reports_why(monkeypatch):
    def broken(bench, engine, load=doctor.load_runtime):
        with (engine.code / "runtime.py").open("a") as file:
            file.write("import os; os.environ['TMPDIR'] = '/usr/lib'")
        return load(bench, engine)

    need(shutil.which("g++"), "g++")
    monkeypatch.setattr(doctor, "load_runtime", broken)
    symptoms = doctor.examine()
    assert [symptom.name for symptom in symptoms if symptom.state == "failed"] == ["Model"]
    report = doctor.report(symptoms, 1)
    assert all(part in report for part in ("[failed] Model", "mx.compile", "Stopped", "Denials"))


def test_doctor_gives_a_remedy_for_each_thing_that_is_missing(tmp_path):
    env = {"PATH": str(tmp_path), "MLX_REFEREE_BLAS": "reference", "COLUMNS": "400"}
    stdout = referee("doctor", "--report", expect=0, env=env).stdout
    assert "apt-get install bubblewrap" in stdout
    assert "pip install scipy-openblas32" in stdout
    assert (
        "skipped"
        in referee("doctor", expect=3, env={**env, "MLX_REFEREE_SANDBOX": "bubblewrap"}).stdout
    )
