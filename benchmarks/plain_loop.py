"""What the referee is compared with: the same work in a plain process, with no sandbox."""

import importlib
import json
import runpy
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Any

from mlx_referee import Context
from mlx_referee.worker.backend import start_mlx
from mlx_referee.worker.generation import Generation


def plain_context(max_tokens: int, memory_gb: int = 3) -> Context:
    return Context(
        memory_bytes=memory_gb * 10**9,
        max_tokens=max_tokens,
        chunk_tokens=128,
        scratch=Path(tempfile.gettempdir()),
    )


def _load(code: str, weights: str, context: Context) -> Any:
    sys.path.insert(0, code)
    return importlib.import_module("runtime").load(Path(weights), context)


def loop(code: str, weights: str) -> None:
    """Run each input line's steps back to back, and print the seconds that each step took."""
    import mlx.core as mx

    runtime = _load(code, weights, plain_context(max_tokens=768))
    for line in sys.stdin:
        seconds = []
        for step in json.loads(line):
            began = monotonic()
            call = runtime.begin if step["begins"] else runtime.step
            token = mx.argmax(call(step["tokens"]))
            mx.eval(token, runtime.state() if step["prefill"] else ())
            token.item()
            seconds.append(monotonic() - began)
        print(json.dumps(seconds), flush=True)


def generate(code: str, weights: str, vocabulary: str) -> None:
    """Time the stock runtime and the one in `code` by turns, and print each session's speedup."""
    context = plain_context(max_tokens=1024)
    loaded = _load(code, weights, context)
    baseline = importlib.import_module("stock").Stock
    candidate = type(loaded)
    speedups = []
    for number, session in enumerate(json.load(sys.stdin)):
        first, second = (baseline, candidate) if number % 2 else (candidate, baseline)
        seconds = {baseline: 0.0, candidate: 0.0}
        for runtime_class in (first, second, second, first):
            runtime = runtime_class(loaded.model, context)
            generation = Generation(runtime, context, session["noise_seed"], int(vocabulary))
            for requests in session["warm_up"]:
                list(generation.generate(requests))
            began = monotonic()
            for requests in session["tasks"]:
                list(generation.generate(requests))
            seconds[runtime_class] += monotonic() - began
        speedups.append(seconds[baseline] / seconds[candidate])
    print(json.dumps(speedups))


def mlx_lm_benchmark(*arguments: str) -> None:
    """Run mlx-lm's own benchmark, on a worker's BLAS."""
    sys.argv = ["benchmark", *arguments]
    runpy.run_module("mlx_lm.benchmark", run_name="__main__")


if __name__ == "__main__":
    start_mlx("auto")
    roles: dict[str, Callable[..., None]] = {
        "loop": loop,
        "generate": generate,
        "mlx_lm": mlx_lm_benchmark,
    }
    roles[sys.argv[1]](*sys.argv[2:])
