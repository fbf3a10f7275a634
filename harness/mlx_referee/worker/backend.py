"""Starts MLX on the fastest path that this machine has, the same way for both sides."""

import ctypes
import os
import platform
import shutil
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

from mlx_referee.worker.blas import load_tuned_blas

_SET_COMPILE_MODE = "_ZN3mlx4core16set_compile_modeENS0_11CompileModeE"
"""mlx::core::set_compile_mode, of MLX's C++ interface. The next two are its modes."""
_ONLY_TRACING = 2
_FUSING = 3
_WITHOUT_MLX: dict[str, Any] = {
    "device": "cpu",
    "device_name": "",
    "blas": "no MLX",
    "blas_tuned": True,
    "compile": True,
}


def start_mlx(wanted: str) -> dict[str, Any]:
    """Import MLX on `wanted` (auto, cpu or gpu), and say what it runs on."""
    blas, tuned = load_tuned_blas()
    import mlx.core as mx

    return {**_configure(mx, wanted), "blas": blas, "blas_tuned": tuned}


class StartMlxOnImport:
    """An import hook that does the same, but only once a runtime asks for MLX."""

    def __init__(self, wanted: str, float32: bool = False) -> None:
        self._wanted = wanted
        if float32:
            os.environ["MLX_ENABLE_TF32"] = "0"  # or a GPU's float32 products have 10 bits

    def find_spec(self, name: str, path: Any, target: object = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name == "mlx.core" else None
        if spec is not None:
            load_tuned_blas()
            spec.loader.exec_module = partial(self._execute, spec.loader.exec_module)
        return spec

    def _execute(self, exec_module: Any, mx: Any) -> None:
        exec_module(mx)
        _configure(mx, self._wanted)


def _gpu_of(mx: Any) -> str | None:
    if mx.metal.is_available():
        return "metal"
    return "cuda" if mx.cuda.is_available() else None


def _configure(mx: Any, wanted: str) -> dict[str, Any]:
    gpu = _gpu_of(mx)
    if wanted == "gpu" and gpu is None:
        raise RuntimeError('worker.device is "gpu", but MLX finds neither Metal nor CUDA here')
    device = gpu if gpu and wanted != "cpu" else "cpu"
    mx.set_default_device(mx.Device(mx.cpu if device == "cpu" else mx.gpu))

    # As mlx-lm does while it generates. Unwired, macOS pages a large model out between steps.
    working_set = (
        mx.device_info().get("max_recommended_working_set_size") if device == "metal" else 0
    )
    if working_set:
        mx.set_wired_limit(working_set)

    compiles = _can_compile(on_cpu=device == "cpu")
    if not compiles:
        mx.disable_compile()
    name = "" if device == "cpu" else str(mx.device_info().get("device_name", ""))
    card = round(mx.device_info()["total_memory"] / 1e9, 1) if device == "cuda" else None
    return {"device": device, "device_name": name, "card_memory_gb": card, "compile": compiles}


def _can_compile(on_cpu: bool) -> bool:
    """On the CPU, mx.compile runs g++. Apple's g++ is a stub that needs the developer tools."""
    has_compiler = not on_cpu or (platform.system() == "Linux" and bool(shutil.which("g++")))
    return has_compiler and "MLX_DISABLE_COMPILE" not in os.environ


def set_fusion(mx: Any, fuses: bool) -> None:
    """Say whether mx.compile makes kernels, at a second each, or only traces and simplifies.

    Python's mx.disable_compile would also stop the tracing, which is where stale state comes from.
    """
    set_mode = getattr(ctypes.CDLL(mx.__file__), _SET_COMPILE_MODE, None)
    if set_mode and _can_compile(on_cpu=mx.default_device() == mx.cpu):
        set_mode(_FUSING if fuses else _ONLY_TRACING)


class MachineProbe:
    def describe(self, device: str) -> dict[str, Any]:
        from importlib import metadata  # slow to import, and no other role needs it

        names = ("mlx", "mlx_lm", "numpy")
        versions = {name: metadata.version(name) if find_spec(name) else None for name in names}
        facts = {"versions": {"python": platform.python_version(), **versions}}
        if versions["mlx"] is None and device != "gpu":
            return facts | _WITHOUT_MLX
        facts |= start_mlx(device)
        import mlx.core as mx

        if (mx.ones((2, 64)) @ mx.ones((64, 2))).tolist() != [[64, 64], [64, 64]]:
            raise RuntimeError("MLX multiplied two matrices wrongly")
        return facts
