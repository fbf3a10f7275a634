"""Runs a side's mlx_lm.server on the chosen device. On a CPU, the model is in float32.

A CPU's BLAS speeds up no other type, so that is how every MLX engine is run there.
"""

import os
import sys
import traceback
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

    def load_or_exit(*arguments: Any, **keywords: Any) -> Any:
        try:
            loaded = load(*arguments, **keywords)
        except Exception:  # noqa: BLE001 - the server would go on, and never get healthy
            traceback.print_exc()
            os._exit(1)
        if mx.default_device() == mx.cpu:
            loaded[0].set_dtype(mx.float32)
            mx.eval(loaded[0].parameters())
        return loaded

    server.load = load_or_exit
    server.main()


if __name__ == "__main__":
    main()
