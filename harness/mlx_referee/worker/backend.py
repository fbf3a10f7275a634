"""Starts MLX on the fastest path that this machine has, the same way for both sides."""

import ctypes
import os
import platform
import shutil
import sys
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

from mlx_referee.worker.blas import load_tuned_blas

_SET_COMPILE_MODE = "_ZN3mlx4core16set_compile_modeENS0_11CompileModeE"
"""mlx::core::set_compile_mode, of MLX's C++ interface. The next two are its modes."""
_ONLY_TRACING = 2
_FUSING = 3
_WORKING_SET = "max_recommended_working_set_size"
_POOL_SHARE = 1 / 8
_MOST_POOL_BYTES = 2 * 10**9
_ARRAYS_SHARE = 0.9
"""Of the memory cap. The rest is for Python and its libraries."""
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

    device = _configure(mx, wanted)
    return {**_describe(mx, device), "blas": blas, "blas_tuned": tuned}


class StartMlxOnImport:
    """An import hook that does the same, but only once a runtime asks for MLX.

    A side may bring any release of MLX, so this uses nothing that an old one lacks.
    """

    def __init__(self, wanted: str, float32: bool = False, memory_bytes: int | None = None) -> None:
        """`memory_bytes` is the worker's cap."""
        self._wanted = wanted
        self._memory_bytes = memory_bytes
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
        # On a Mac, the CPU's arrays come from Metal's pool too.
        if self._memory_bytes is not None and mx.metal.is_available():
            _bound_the_pool(mx, self._memory_bytes)


def _gpu_of(mx: Any) -> str | None:
    if mx.metal.is_available():
        return "metal"
    if hasattr(mx, "cuda"):
        return "cuda" if mx.cuda.is_available() else None
    return "cuda" if mx.default_device() == mx.gpu else None  # before MLX 0.29


def _configure(mx: Any, wanted: str) -> str:
    """Return the device that MLX is now set to."""
    gpu = _gpu_of(mx)
    if wanted == "gpu" and gpu is None:
        raise RuntimeError('worker.device is "gpu", but MLX finds neither Metal nor CUDA here')
    device = gpu if gpu and wanted != "cpu" else "cpu"
    mx.set_default_device(mx.Device(mx.cpu if device == "cpu" else mx.gpu))
    if device == "metal":
        # As mlx-lm does while it generates. Unwired, macOS pages a large model out between steps.
        memory_functions(mx).set_wired_limit(_gpu_info(mx)[_WORKING_SET])
    elif gpu == "metal" and hasattr(mx, "device_info"):
        _give_the_cpu_a_working_set(mx)
    if not _can_compile(on_cpu=device == "cpu"):
        mx.disable_compile()
    return device


def _gpu_info(mx: Any) -> dict[str, Any]:
    if hasattr(mx, "device_info"):
        return dict(mx.device_info(mx.Device(mx.gpu)))
    return dict(mx.metal.device_info())  # before MLX 0.30.4


def memory_functions(mx: Any) -> Any:
    """Return the module that has them, which was mx.metal before MLX 0.24.1."""
    return mx if hasattr(mx, "set_cache_limit") else mx.metal


def _give_the_cpu_a_working_set(mx: Any) -> None:
    """Wherever there is Metal, mlx-lm 0.30.6 to 0.31.3 ask the default device for this."""
    working_set = {_WORKING_SET: _gpu_info(mx)[_WORKING_SET]}
    device_info = mx.device_info
    mx.device_info = lambda d=None: working_set | device_info(d)


def _bound_the_pool(mx: Any, cap_bytes: int) -> None:
    """Keep freed buffers from filling the cap. On Metal, MLX would keep up to 95% of RAM in them.

    It reuses one only at nearly the same size, so each new length of prompt adds to the pool.
    """
    memory = memory_functions(mx)
    memory.set_cache_limit(min(int(_POOL_SHARE * cap_bytes), _MOST_POOL_BYTES))
    # Near this limit, MLX empties the pool to make room for arrays.
    limit = int(_ARRAYS_SHARE * cap_bytes)
    default_limit = memory.set_memory_limit(limit)
    if default_limit < limit:
        memory.set_memory_limit(default_limit)


def wait_for_metal() -> None:
    """Finish what a request has queued. From outside, only work that goes on for long is seen."""
    mx = sys.modules.get("mlx.core")
    if mx and mx.metal.is_available():
        mx.synchronize()


def _describe(mx: Any, device: str) -> dict[str, Any]:
    facts = {"device": device, "device_name": "", "compile": _can_compile(on_cpu=device == "cpu")}
    if device != "cpu":
        info = _gpu_info(mx)
        room_bytes = info[_WORKING_SET if device == "metal" else "total_memory"]
        facts["device_name"] = str(info.get("device_name", ""))
        facts["card_memory_gb"] = round(room_bytes / 1e9, 1)
    return facts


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
