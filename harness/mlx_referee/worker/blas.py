"""Puts a tuned BLAS under MLX on Linux, whose wheel bundles the slow reference one.

libmlx takes three `cblas_` functions from whichever library offers them first, so one that is
loaded globally before MLX wins. The scipy-openblas32 wheel has them, but with `scipy_` in front.
"""

import ctypes
import importlib.util
import os
import sys
import tempfile
from functools import cache
from pathlib import Path

from mlx_referee.worker.elf import alias_library

FUNCTIONS = ("cblas_sgemm", "cblas_dgemm", "cblas_cgemm")


@cache
def load_tuned_blas() -> tuple[str, bool]:
    """Load the best BLAS, before MLX is imported. Return its name, and whether it is tuned."""
    if sys.platform == "darwin":
        return "Accelerate", True
    if os.environ.get("MLX_REFEREE_BLAS") == "reference":
        return "reference BLAS (MLX_REFEREE_BLAS asks for it)", False
    try:
        return _load_from_wheel(), True
    except (OSError, AttributeError) as error:
        cause = error
    try:
        return _describe(ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL), ""), True
    except (OSError, AttributeError):
        return f"reference BLAS ({cause})", False


def _load_from_wheel() -> str:
    spec = importlib.util.find_spec("scipy_openblas32")
    if spec is None or spec.origin is None:
        raise OSError("scipy-openblas32 is not installed")
    path = Path(spec.origin).parent / "lib" / "libscipy_openblas.so"
    library = ctypes.CDLL(str(path))
    addresses = {name: _address(library, f"scipy_{name}") for name in FUNCTIONS}
    with path.open("rb") as like, tempfile.NamedTemporaryFile(suffix=".so") as aliases:
        aliases.write(alias_library(addresses, like.read(64)))
        aliases.flush()
        ctypes.CDLL(aliases.name, ctypes.RTLD_GLOBAL)
    if any(_address(ctypes.CDLL(None), name) != addresses[name] for name in FUNCTIONS):
        raise OSError("another BLAS was loaded first")
    return _describe(library, "scipy_")


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


def _describe(library: ctypes.CDLL, prefix: str) -> str:
    config = getattr(library, f"{prefix}openblas_get_config")
    kernel = getattr(library, f"{prefix}openblas_get_corename")
    config.restype = kernel.restype = ctypes.c_char_p
    return " ".join([*config().decode().split()[:2], kernel().decode()])
