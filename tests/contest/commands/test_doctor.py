import sys

import pytest

from support.challenges import referee

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Linux's BLAS and sandboxes")


def test_doctor_reports_the_sandbox_the_device_and_the_blas():
    stdout = referee("doctor", expect=0).stdout
    assert all(word in stdout for word in ("read_private", "Device", "OpenBLAS"))


def test_doctor_gives_a_remedy_for_each_thing_that_is_missing(tmp_path):
    env = {"PATH": str(tmp_path), "MLX_REFEREE_BLAS": "reference", "COLUMNS": "400"}
    stdout = referee("doctor", expect=0, env=env).stdout
    assert "apt-get install bubblewrap" in stdout
    assert "pip install scipy-openblas32" in stdout
    assert (
        "skipped"
        in referee("doctor", expect=3, env={**env, "MLX_REFEREE_SANDBOX": "bubblewrap"}).stdout
    )
