import os
import shutil
import subprocess
import sys

import pytest

from support.challenges import need
from support.warm import NO_COMPILER

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="macOS has Accelerate")

PROGRAM = """
from mlx_referee.worker.backend import start_mlx
facts = start_mlx("cpu")
import mlx.core as mx, numpy as np
for kind in (np.float32, np.float64, np.complex64):
    a = np.arange(64 * 64).reshape(64, 64).astype(kind) / 1000
    b = mx.array(a, dtype=getattr(mx, kind.__name__))
    np.testing.assert_allclose(np.array(b @ b), a @ a, rtol=1e-4)
print(facts["blas_tuned"], facts["compile"])
"""


def bindings(**env):
    """What the program printed, and the libraries that the loader bound MLX's products to."""
    usual = {name: value for name, value in os.environ.items() if name != NO_COMPILER}
    env = {**usual, "LD_DEBUG": "bindings", **env}
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True
    )
    lines = [line for line in result.stderr.splitlines() if "libmlx.so [0] to" in line]
    return result.stdout.split(), [line for line in lines if "`cblas_" in line]


def test_mlx_multiplies_with_the_tuned_blas_even_with_no_compiler_on_the_path(tmp_path):
    printed, bound = bindings(PATH=str(tmp_path), TMPDIR=str(tmp_path))
    assert printed == ["True", "False"]
    assert len(bound) == 3
    assert all(f" to {tmp_path}/" in line for line in bound)


def test_mlxs_own_switch_for_the_compiler_is_recorded():
    need(shutil.which("g++"), "g++")
    assert [bindings(**env)[0][1] for env in ({}, {NO_COMPILER: "1"})] == ["True", "False"]


def test_otherwise_it_would_use_the_wheels_own():
    printed, bound = bindings(MLX_REFEREE_BLAS="reference")
    assert printed[0] == "False"
    assert len(bound) == 3
    assert all("libblas" in line for line in bound)
