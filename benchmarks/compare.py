"""`referee compare` on real code. Name one measurement: releases, same, spread or planted.

releases: successive releases of mlx-lm and of mlx, at the defaults, and how long each takes.
same: identical sides, which must raise no alarm.
spread: one default comparison, and mlx_lm.benchmark on each side for as long.
planted: faults in a history of 16 commits, which must be caught and found.
"""

import math
import re
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import stdev
from time import monotonic
from typing import NamedTuple

from tests.support import planted

from benchmarks.bench import REFEREE, at_least, at_most, dense_context, like_a_worker
from mlx_referee.compare import wording
from mlx_referee.compare.conclusion import speedup_over, timed_names
from mlx_referee.formats.comparison import FILE_NAME, Comparison
from mlx_referee.formats.documents import read_document

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MLX_LM = ("mlx-lm==0.31.3", "mlx-lm==0.32.0", "mlx-lm==0.32.1", "mlx-lm==0.32.2")
MLX = ("mlx==0.32.4", "mlx==0.32.5")
NEWEST = MLX_LM[-1]
PLACES = {"slowdown": 10, "cache": 12, "leak": 6}
"""Which of the commits has each fault."""
# mlx_lm.benchmark would run a 16-bit model in 16 bits, which is far slower on a CPU.
STOCK = """
from mlx_referee.worker.blas import load_tuned_blas
load_tuned_blas()
import mlx.core as mx, mlx_lm.benchmark as tool
def load(*args, _stock=tool.load, **options):
    loaded = _stock(*args, **options)
    loaded[0].set_dtype(mx.float32)
    return loaded
tool.load = load
tool.main()
"""


class TimedComparison(NamedTuple):
    comparison: Comparison
    seconds: float


def compare(base: str, head: str, *flags: str) -> TimedComparison:
    with tempfile.TemporaryDirectory() as out:
        command = [REFEREE, "compare", base, head, "--out", out, *flags]
        began = monotonic()
        finished = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        seconds = monotonic() - began
        print(finished.stdout, flush=True)
        return TimedComparison(read_document(Comparison, Path(out, FILE_NAME)), seconds)


def releases(arguments: Namespace) -> bool:
    lines = []
    longest = 0.0
    for base, head in (*pairwise(MLX_LM), *pairwise(MLX)):
        comparison, seconds = compare(base, head, "--model", arguments.model, *arguments.flags)
        cells = " | ".join(row.speedup for row in wording.sections(comparison)[0].rows)
        lines.append(f"| {base} | {head} | {cells} | {comparison.same_model} | {seconds:.0f} s |")
        longest = max(longest, seconds)
    print("\n".join(lines))
    return at_most("Minutes for a comparison", longest / 60, 5)


def same(arguments: Namespace) -> bool:
    flags = ["--model", arguments.model, *arguments.flags]
    comparisons = [compare(NEWEST, NEWEST, *flags).comparison for _ in range(arguments.runs)]
    rows = [row for each in comparisons for row in each.results + each.overall]
    print(f"{sum(row.change != 'unclear' for row in rows)} of {len(rows)} rows show a change")
    return at_most("False alarms", sum(each.status != "passed" for each in comparisons), 0)


def spread(arguments: Namespace) -> bool:
    """Compare the standard errors of two estimates of a ratio that is truly 1."""
    comparison, seconds = compare(NEWEST, NEWEST, "--model", MODEL, *arguments.flags)
    (record,) = comparison.models
    referee = _standard_error(speedup_over(record.sessions, timed_names(record)).by_session)
    ratios = _stock_ratios(seconds)
    stock = _standard_error(ratios)
    print(f"In {seconds:.0f} s: {referee:.2%}, and {stock:.2%} over {len(ratios)} stock pairs")
    return at_most("Spread over that of mlx_lm.benchmark", referee / stock, 0.25)


def _stock_ratios(seconds: float) -> list[float]:
    """Run mlx_lm.benchmark in pairs for this long, and return each pair's ratio."""
    ratios = []
    with dense_context() as (context, _):
        command = [sys.executable, "-c", STOCK, "--model", str(context.model_folder)]
        # Many short pairs suit it best, and only they show its spread.
        command += ["--prompt-tokens", "96", "--generation-tokens", "14", "--num-trials", "3"]
        end = monotonic() + seconds
        while monotonic() < end:
            first = _stock_speed(command, like_a_worker(context))
            second = _stock_speed(command, like_a_worker(context))
            ratios.append(first / second)
    return ratios


def _stock_speed(command: list[str], env: dict[str, str]) -> float:
    averages = subprocess.check_output(command, env=env, text=True).splitlines()[-1]
    prefill, decode = re.findall(r"_tps=([\d.]+)", averages)
    return math.sqrt(float(prefill) * float(decode))


def _standard_error(ratios: Sequence[float]) -> float:
    return stdev(math.log(ratio) for ratio in ratios) / math.sqrt(len(ratios))


def faults(arguments: Namespace) -> bool:
    named = 0
    with tempfile.TemporaryDirectory() as folder:
        planted.make_repository(Path(folder))
        flags = ["--repo", folder, "--model", arguments.model, "--bisect", *arguments.flags]
        for fault in arguments.faults:
            place = PLACES[fault]
            commits = planted.plant(Path(folder), branch=fault, faults={place: fault})
            comparison, seconds = compare("main", fault, *flags)
            suspects = comparison.bisection.suspects if comparison.bisection else ()
            is_named = [each.commit for each in suspects] == [commits[place]]
            named += is_named
            print(f"{fault}: {comparison.status}, named: {is_named}, {seconds:.0f} s", flush=True)
    return at_least("Faults whose commit was named", named, len(arguments.faults))


def main() -> bool:
    measurements = {"releases": releases, "same": same, "spread": spread, "planted": faults}
    parser = ArgumentParser(description=__doc__, epilog="Other flags go to referee compare.")
    parser.add_argument("name", choices=measurements)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--faults", nargs="+", choices=PLACES, default=list(PLACES))
    arguments, other_flags = parser.parse_known_args()
    arguments.flags = other_flags
    return measurements[arguments.name](arguments)


if __name__ == "__main__":
    sys.exit(not main())
