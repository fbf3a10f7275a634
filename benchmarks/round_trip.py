"""One exchange with a sandboxed worker, against a bare pipe echo between two Python processes.

Then a profile of a whole timed step whose model costs nothing, which is what a GPU's token pays.
"""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter

from benchmarks.bench import at_most, dense_context
from benchmarks.short_cases import altered
from mlx_referee.measure.drivers.fed_tokens.feeder import TokenFeeder
from mlx_referee.measure.drivers.fed_tokens.requests import Step
from mlx_referee.measure.runtime import load_runtime

ROUNDS = 40
CALLS = 100
ECHO = "import sys\nfor line in sys.stdin.buffer: sys.stdout.buffer.write(line); sys.stdout.flush()"
NO_MODEL = """
class Runtime:
    logits = mx.random.normal((49152,))
    begin = step = lambda self, tokens: self.logits

def load(weights, context):
    return Runtime()
"""
FEW_LOGITS = "Runtime.logits = mx.arange(8.0)"


def microseconds(actions: dict[str, Callable[[], float]]) -> dict[str, float]:
    """They take turns, so that all see the same noise."""
    times: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(ROUNDS):
        for name, action in actions.items():
            for _ in range(CALLS):
                times[name].append(action())
    return {name: 1e6 * median(samples) for name, samples in times.items()}


def on_the_clock(feeder: TokenFeeder) -> float:
    """Return what a worker is charged for one step. The referee reads the logits after that."""
    (reply,) = feeder.feed([Step([5], prefill=True, begins=True)])
    return reply.seconds


def main() -> bool:
    pipe = subprocess.PIPE
    with (
        dense_context() as (context, _),
        subprocess.Popen([sys.executable, "-c", ECHO], stdin=pipe, stdout=pipe) as echo,
        altered(context, NO_MODEL + FEW_LOGITS) as bare,
        altered(context, NO_MODEL) as wide,
        load_runtime(context, bare) as protocol,
        load_runtime(context, wide) as whole,
        load_runtime(context, wide) as frozen,
    ):

        def bounce() -> float:
            began = perf_counter()
            assert echo.stdin is not None
            assert echo.stdout is not None
            echo.stdin.write(b"5\n")
            echo.stdin.flush()
            echo.stdout.readline()
            return perf_counter() - began

        frozen.freeze_between_stints()
        with_a_freeze = f"with a thaw and a freeze by {context.machine.freezer}"
        found = microseconds(
            {
                "bare pipe echo": bounce,
                "protocol round trip": partial(on_the_clock, TokenFeeder(protocol)),
                "with 49,152 logits": partial(on_the_clock, TokenFeeder(whole)),
                with_a_freeze: partial(on_the_clock, TokenFeeder(frozen)),
            }
        )
    for name, value in found.items():
        print(f"{name}: {value:.0f} us")
    return at_most(
        "Round trip over echo", found["protocol round trip"] / found["bare pipe echo"], 3
    )


if __name__ == "__main__":
    sys.exit(not main())
