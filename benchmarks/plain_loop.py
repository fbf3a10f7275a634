"""The control for `overhead`: a runtime in a plain loop, with no sandbox, on its own clock.

Each input line is a block of turns to run back to back; each output line, the seconds they took.
"""

import importlib
import json
import runpy
import sys
import tempfile
from pathlib import Path
from time import monotonic

from mlx_referee import Context
from mlx_referee.worker.backend import start_mlx


def loop(code: str, weights: str) -> None:
    import mlx.core as mx

    sys.path.insert(0, code)
    context = Context(3 * 10**9, 768, 128, Path(tempfile.gettempdir()))
    runtime = importlib.import_module("runtime").load(Path(weights), context)
    for line in sys.stdin:
        turns = json.loads(line)
        started = monotonic()
        for turn in turns:
            logits = (runtime.begin if turn["begins"] else runtime.step)(turn["tokens"])
            token = mx.argmax(logits)
            mx.eval(token, runtime.state() if turn["prefill"] else ())
            token.item()
        print(monotonic() - started, flush=True)


def mlx_lm_benchmark(reference: str, *arguments: str) -> None:
    """mlx-lm's own benchmark, on the same BLAS and in the same float32."""
    with tempfile.TemporaryDirectory() as folder:
        model = f"{folder}/float32"
        importlib.import_module("mlx_lm").convert(reference, model, dtype="float32")
        sys.argv = ["benchmark", "--model", model, *arguments]
        runpy.run_module("mlx_lm.benchmark", run_name="__main__")


if __name__ == "__main__":
    start_mlx("auto")
    if sys.argv[1] == "loop":
        loop(*sys.argv[2:])
    else:
        mlx_lm_benchmark(*sys.argv[2:])
