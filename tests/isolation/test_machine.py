import pytest

from mlx_referee.errors import RunError
from mlx_referee.formats.settings import WorkerSettings
from mlx_referee.isolation.launcher import Launcher
from mlx_referee.isolation.machine import CUDA_BUILD_ON_A_CPU, describe_machine
from mlx_referee.isolation.selftest import choose_sandbox


@pytest.mark.parametrize(("library", "explained"), [("libcuda.so.1", True), ("libblas.so", False)])
def test_mlxs_cuda_build_on_the_cpu_is_explained(tmp_path, library, explained):
    (tmp_path / "mlx").mkdir()
    fault = f"{library}: cannot open shared object file"
    (tmp_path / "mlx/__init__.py").write_text(f"raise ImportError({fault!r})")
    launcher = Launcher(choose_sandbox(official=False), WorkerSettings(device="cpu"), (tmp_path,))
    with pytest.raises(RunError) as raised:
        describe_machine(launcher)
    assert (CUDA_BUILD_ON_A_CPU if explained else fault) in raised.value.detail
