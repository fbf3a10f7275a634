"""Runs a side's mlx_lm.server on the chosen device. On a CPU, the model is in float32.

A CPU's BLAS speeds up no other type, so that is how every MLX engine is run there.
"""

import sys
from importlib import import_module
from typing import Any

from mlx_referee.worker.backend import StartMlxOnImport


def main() -> None:
    device = sys.argv.pop(1)
    sys.meta_path.insert(0, StartMlxOnImport(device))
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would load it, slowly
    mx = import_module("mlx.core")
    server: Any = import_module("mlx_lm.server")
    load = server.load

    def load_in_float32(*arguments: Any, **keywords: Any) -> Any:
        loaded = load(*arguments, **keywords)
        loaded[0].set_dtype(mx.float32)
        mx.eval(loaded[0].parameters())
        return loaded

    if mx.default_device() == mx.cpu:
        server.load = load_in_float32
    server.main()


if __name__ == "__main__":
    main()
