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
from itertools import pairwise
from pathlib import Path
from statistics import stdev
from time import monotonic

from benchmarks import planted
from benchmarks.bench import REFEREE, at_least, at_most, dense_context, like_a_worker
from mlx_referee.compare import wording
from mlx_referee.compare.conclusion import session_speedups, timed_names
from mlx_referee.formats.comparison import FILE_NAME, Comparison
from mlx_referee.formats.documents import read_document

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MLX_LM, MLX = ("0.31.3", "0.32.0", "0.32.1", "0.32.2"), ("0.32.4", "0.32.5")
NEWEST = f"mlx-lm=={MLX_LM[-1]}"
PLACES = {"slowdown": 10, "sampler": 3, "cache": 12, "leak": 6}
# mlx_lm.benchmark would run a 16-bit model in 16 bits, which is far slower on a CPU.
STOCK = """
import sys, mlx.core as mx, mlx_lm.benchmark as tool
def load(*args, _stock=tool.load, **options):
    loaded = _stock(*args, **options)
    loaded[0].set_dtype(mx.float32)
    return loaded
tool.load = load
tool.main()
"""


def compare(base: str, head: str, *flags: str) -> tuple[Comparison, float]:
    with tempfile.TemporaryDirectory() as out:
        began = monotonic()
        command = [REFEREE, "compare", base, head, "--out", out, *flags]
        print(subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout, flush=True)
        return read_document(Comparison, Path(out, FILE_NAME)), monotonic() - began


def releases(arguments: Namespace) -> bool:
    pins = [[f"mlx-lm=={each}" for each in MLX_LM], [f"mlx=={each}" for each in MLX]]
    pairs = [pair for versions in pins for pair in pairwise(versions)]
    found = [compare(*pair, "--model", arguments.model, *arguments.flags) for pair in pairs]
    for (base, head), (table, seconds) in zip(pairs, found, strict=True):
        cells = " | ".join(row[1] for row in wording.sections(table)[0].rows)
        print(f"| {base} | {head} | {cells} | {table.same_model} | {seconds:.0f} s |")
    return at_most("Minutes for a comparison", max(seconds for _, seconds in found) / 60, 5)


def same(arguments: Namespace) -> bool:
    flags = ["--model", arguments.model, *arguments.flags]
    tables = [compare(NEWEST, NEWEST, *flags)[0] for _ in range(arguments.runs)]
    rows = [row for table in tables for row in table.results + table.overall]
    print(f"{sum(row.change != 'unclear' for row in rows)} of {len(rows)} rows show a change")
    return at_most("False alarms", sum(table.status != "passed" for table in tables), 0)


def spread(arguments: Namespace) -> bool:
    """Compare the standard errors of two estimates of a ratio that is truly 1."""
    table, seconds = compare(NEWEST, NEWEST, "--model", MODEL)
    ours = _standard_error(session_speedups(table.models[0], timed_names(table.models[0])))
    with dense_context() as (context, _):
        boot = "from mlx_referee.worker.blas import load_tuned_blas; load_tuned_blas()"
        command = [sys.executable, "-c", boot + STOCK, "--model", str(context.reference)]
        # Many short pairs suit it best, and only they show its spread.
        command += ["--prompt-tokens", "96", "--generation-tokens", "14", "--num-trials", "3"]
        began, ratios = monotonic(), []
        while monotonic() - began < seconds:
            one, other = (_stock_speed(command, like_a_worker(context)) for _ in range(2))
            ratios.append(one / other)
    theirs = _standard_error(ratios)
    print(f"In {seconds:.0f} s: {ours:.2%}, and {theirs:.2%} over {len(ratios)} stock pairs")
    return at_most("Spread over that of mlx_lm.benchmark", ours / theirs, 0.25)


def _stock_speed(command: list[str], env: dict[str, str]) -> float:
    averages = subprocess.check_output(command, env=env, text=True).splitlines()[-1]
    prompt, generation = map(float, re.findall(r"_tps=([\d.]+)", averages))
    return math.sqrt(prompt * generation)


def _standard_error(ratios: list[float]) -> float:
    return stdev(map(math.log, ratios)) / math.sqrt(len(ratios))


def faults(arguments: Namespace) -> bool:
    named = 0
    with tempfile.TemporaryDirectory() as folder:
        planted.make_repository(Path(folder))
        for fault in arguments.faults:
            commits = planted.plant(Path(folder), fault, {PLACES[fault]: fault})
            flags = ["--repo", folder, "--model", arguments.model, "--bisect", *arguments.flags]
            table, seconds = compare("main", fault, *flags)
            suspects = [each.commit for each in table.bisection.suspects] if table.bisection else []
            named += (right := suspects == [commits[PLACES[fault]]])
            print(f"{fault}: {table.status}, named: {right}, in {seconds:.0f} s", flush=True)
    return at_least("Faults whose commit was named", named, len(arguments.faults))


if __name__ == "__main__":
    MEASUREMENTS = {"releases": releases, "same": same, "spread": spread, "planted": faults}
    parser = ArgumentParser(description=__doc__, epilog="Other flags go to referee compare.")
    parser.add_argument("name", choices=MEASUREMENTS)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--faults", nargs="+", choices=PLACES, default=list(PLACES))
    known, flags = parser.parse_known_args()
    known.flags = flags
    sys.exit(0 if MEASUREMENTS[known.name](known) else 1)
