"""The kernels that are compiled ahead on CUDA. A CPU does the same products, with none to make."""

import json
import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import save_file

from mlx_referee.compare.quantised_kernels import products_for
from support.installed_mlx_lm import copy_mlx_lm

AS_ON_CUDA = """
import sys
from mlx_referee.cli import main
from mlx_referee.compare.testbed import ModelBench
ModelBench.has_slow_quantised_kernels = True
sys.exit(main())
"""
FOUR_BITS = {"group_size": 64, "bits": 4}


def kinds_of_product(folder, quantisation, scales=np.float16):
    (folder / "config.json").write_text(json.dumps({"quantization": quantisation}))
    save_file({"scales": np.zeros(1, scales)}, folder / "model.safetensors")
    products = products_for([folder, folder])
    return Counter((each.float_type, *each.quantisation.values()) for each in products)


@pytest.mark.parametrize(
    ("quantisation", "scales", "expected"),
    [
        (None, np.float16, {("float32", 32, 4): 3}),
        (FOUR_BITS, np.float32, {("float32", 64, 4): 3}),
        (FOUR_BITS, np.float16, {("float32", 64, 4): 3, ("float16", 64, 4): 6}),
        (
            FOUR_BITS | {"a": FOUR_BITS, "b": {"group_size": 64, "bits": 6}, "c": False},
            np.float32,
            {("float32", 64, 4): 3, ("float32", 64, 6): 3},
        ),
    ],
)
def test_each_kernel_of_a_model_is_listed_once(tmp_path, quantisation, scales, expected):
    assert kinds_of_product(tmp_path, quantisation, scales) == expected


def test_they_are_compiled_once_for_both_sides_and_again_only_if_they_are_lost(tmp_path):
    copy_mlx_lm(tmp_path / "base")
    copy_mlx_lm(tmp_path / "head")
    flags = ["--model", "mini:llama", "--check", "plain-pass", "--no-timing", "--verbose"]
    command = [sys.executable, "-c", AS_ON_CUDA, "compare", "./base", "./head", *flags]
    env = os.environ | {"MLX_REFEREE_CACHE": str(tmp_path / "cache")}

    def workers_that_compile():
        run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        stage = run.stderr.partition("Compiling the kernels")[2].partition("Loading both sides")[0]
        return stage.count("Starting a completions worker")

    first = workers_that_compile()
    assert first >= 3
    assert workers_that_compile() == 0
    for archive in tmp_path.glob("cache/kernels/*/kernels.zip"):
        archive.write_text("damaged")
    assert workers_that_compile() == first < 6
