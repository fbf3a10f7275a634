"""Starts MLX on the fastest path that this machine has, the same way for both sides."""

import platform
import shutil
from typing import Any

from mlx_referee.worker.blas import load_tuned_blas


def start_mlx(wanted: str) -> dict[str, Any]:
    """Import MLX on `wanted` (auto, cpu or gpu), and say what it runs on."""
    blas, tuned = load_tuned_blas()
    import mlx.core as mx

    gpu = "metal" if mx.metal.is_available() else "cuda" if mx.cuda.is_available() else None
    if wanted == "gpu" and gpu is None:
        raise RuntimeError('worker.device is "gpu", but MLX finds neither Metal nor CUDA here')
    device = gpu if gpu and wanted != "cpu" else "cpu"
    mx.set_default_device(mx.Device(mx.cpu if device == "cpu" else mx.gpu))
    # On the CPU, mx.compile runs g++. Apple's g++ is a stub that needs the developer tools.
    compiles = device != "cpu" or (platform.system() == "Linux" and bool(shutil.which("g++")))
    if not compiles:
        mx.disable_compile()
    return {
        "device": device,
        "device_name": "" if device == "cpu" else str(mx.device_info().get("device_name", "")),
        "blas": blas,
        "blas_tuned": tuned,
        "compile": compiles,
    }


class Handler:
    def describe(self, device: str) -> dict[str, Any]:
        facts = start_mlx(device)
        from importlib import metadata  # slow to import, and no other role needs it

        import mlx.core as mx

        if (mx.ones((2, 64)) @ mx.ones((64, 2))).tolist() != [[64, 64], [64, 64]]:
            raise RuntimeError("MLX multiplied two matrices wrongly")
        versions = {name: metadata.version(name) for name in ("mlx", "mlx_lm", "numpy")}
        return {**facts, "versions": {"python": platform.python_version(), **versions}}
