"""One exchange with a sandboxed worker, against a bare pipe echo between two Python processes.

Then a profile of a whole timed step whose model costs nothing, which is what a GPU's token pays.
"""

import subprocess
import sys
from collections.abc import Callable
from statistics import median
from time import perf_counter

from benchmarks.bench import at_most, dense_context
from benchmarks.short_cases import altered
from mlx_referee.measure.runtime import Turn, load_runtime

ROUNDS, CALLS = 40, 100
ECHO = "import sys\nfor line in sys.stdin.buffer: sys.stdout.buffer.write(line); sys.stdout.flush()"
NO_MODEL = """
class Runtime:
    logits = mx.random.normal((49152,))
    begin = step = lambda self, tokens: self.logits

def load(weights, context):
    return Runtime()
"""
NO_RANKING = """
from mlx_referee.worker import logits
reply = logits.top(Runtime.logits, 8, ())
logits.top = lambda *_: reply
"""


def microseconds(actions: dict[str, Callable[[], object]]) -> dict[str, float]:
    """They take turns, so that all see the same noise."""
    times: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(ROUNDS):
        for name, action in actions.items():
            for _ in range(CALLS):
                began = perf_counter()
                action()
                times[name].append(perf_counter() - began)
    return {name: 1e6 * median(samples) for name, samples in times.items()}


def main() -> bool:
    pipe, step = subprocess.PIPE, Turn([5], prefill=False)
    with (
        dense_context() as (context, _),
        subprocess.Popen([sys.executable, "-c", ECHO], stdin=pipe, stdout=pipe) as echo,
        altered(context, NO_MODEL + NO_RANKING) as bare,
        altered(context, NO_MODEL) as ranking,
        load_runtime(context, bare) as protocol,
        load_runtime(context, ranking) as whole,
        load_runtime(context, ranking) as frozen,
    ):

        def bounce() -> None:
            assert echo.stdin is not None
            assert echo.stdout is not None
            echo.stdin.write(b"5\n")
            echo.stdin.flush()
            echo.stdout.readline()

        frozen.freeze_between_turns()
        found = microseconds(
            {
                "bare pipe echo": bounce,
                "protocol round trip": lambda: protocol.take(step),
                "with the top 8 of 49,152 logits": lambda: whole.take(step),
                f"with a thaw and a freeze by {context.machine.freezer}": lambda: frozen.take(step),
            }
        )
    for name, value in found.items():
        print(f"{name}: {value:.0f} us")
    return at_most(
        "Round trip over echo", found["protocol round trip"] / found["bare pipe echo"], 3
    )


if __name__ == "__main__":
    sys.exit(not main())
