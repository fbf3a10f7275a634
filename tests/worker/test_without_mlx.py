"""A runtime needs no MLX, and then its worker has none."""

from mlx_referee.worker import backend
from support.challenges import referee

RUNTIME = """
import sys
import numpy as np

class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

class Runtime:
    def begin(self, tokens):
        self.seen = []
        return self.step(tokens)

    def step(self, tokens):
        assert "mlx.core" not in sys.modules
        self.seen += tokens
        return WRAP(np.random.default_rng(self.seen).normal(size=512))

def load(weights, context):
    return Runtime()
"""


def test_numpy_and_dlpack_arrays_are_scored_with_no_mlx_figures(challenge):
    for side, wrap in (("baseline", "np.float32"), ("submission", "OnlyDLPack")):
        (challenge.path / side / "runtime.py").write_text(RUNTIME.replace("WRAP", wrap))
        (challenge.path / side / "transform.py").write_text("def transform(*_): pass")
    referee("golden", challenge.path, expect=0)
    request = challenge.run(expect=0).files["session-000.json"]["candidate"]["requests"][0]
    assert request["mlx_peak_gb"] is request["mlx_active_gb"] is None


def test_a_machine_without_mlx_is_described_without_its_versions(monkeypatch):
    monkeypatch.setattr(backend, "find_spec", lambda name: name == "numpy")
    facts = backend.MachineProbe().describe("auto")
    assert (facts["device"], facts["versions"]["mlx"]) == ("cpu", None)
