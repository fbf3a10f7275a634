"""The controls for `overhead` and `generate`: a runtime in a plain loop, with no sandbox.

Each input line is a block of turns to run back to back; each output line, the seconds they took.
"""

import importlib
import json
import runpy
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from mlx_referee import Context
from mlx_referee.worker.backend import start_mlx
from mlx_referee.worker.generation import Generation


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


def generate(code: str, weights: str, vocabulary: str) -> None:
    """Time the stock runtime and the one in `code` by turns, and print each session's speedup."""
    sys.path.insert(0, code)
    context = Context(3 * 10**9, 1024, 128, Path(tempfile.gettempdir()))
    ours = importlib.import_module("runtime").load(Path(weights), context)
    kinds, speedups = [importlib.import_module("stock").Stock, type(ours)], []
    for number, (seed, (warm_up, timed)) in enumerate(json.load(sys.stdin)):
        seconds = dict.fromkeys(kinds, 0.0)
        for kind in [*kinds, *kinds[::-1]] if number % 2 else [*kinds[::-1], *kinds]:
            generation = Generation(kind(ours.model, context), context, seed, int(vocabulary))
            list(generation.generate([warm_up]))
            started = monotonic()
            list(generation.generate([timed]))
            seconds[kind] += monotonic() - started
        speedups.append(seconds[kinds[0]] / seconds[kinds[1]])
    print(json.dumps(speedups))


def mlx_lm_benchmark(*arguments: str) -> None:
    """mlx-lm's own benchmark, on the same BLAS."""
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
