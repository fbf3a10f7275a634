"""Where a comparison's time goes, and what it buys. Name one: start, same or slower.

start: the seconds to the first timed token, with no kernels cached and then with them.
same: that, with the second comparison run to its end. How much is timed, and how narrowly?
slower: a HEAD that takes 5% longer over every request, at the defaults. It has to fail.
"""

import math
import os
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import stdev
from time import monotonic

from benchmarks.bench import REFEREE, at_least, at_most, seconds_of
from benchmarks.sides import SLOWER, copy_of_mlx_lm, copy_of_the_model, write_random_8b
from mlx_referee.compare.conclusion import speedup_over, timed_names
from mlx_referee.formats.comparison import FILE_NAME, Comparison
from mlx_referee.formats.documents import read_document
from mlx_referee.measure.sessions import FIRST_TIMED

PLAIN_START = """
import sys, mlx_lm
from mlx_lm.sample_utils import make_sampler
model, tokenizer = mlx_lm.load(sys.argv[1])
mlx_lm.generate(model, tokenizer, list(range(9, 105)), max_tokens=24, sampler=make_sampler(0.8))
"""


def _command(arguments: Namespace, folder: Path, in_head: str = "") -> list[str]:
    base = copy_of_mlx_lm(folder / "base")
    head = copy_of_mlx_lm(folder / "head", in_head or "# It is the same.\n")
    make_model = write_random_8b if arguments.large else copy_of_the_model
    flags = ["--out", str(folder / "report"), *arguments.flags]
    return [
        REFEREE,
        "compare",
        str(base),
        str(head),
        "--model",
        str(make_model(folder / "model")),
        *flags,
    ]


def _seconds_to_the_first_token(command: list[str], cache: Path, *, stops_there: bool) -> float:
    env = os.environ | {"MLX_REFEREE_CACHE": str(cache)}
    seconds = math.inf
    began = monotonic()
    with subprocess.Popen(
        [*command, "--verbose"], env=env, stderr=subprocess.PIPE, text=True
    ) as run:
        assert run.stderr is not None
        for line in run.stderr:
            print(line, end="", file=sys.stderr, flush=True)
            if FIRST_TIMED in line:
                seconds = monotonic() - began
                print(f"The first timed token came after {seconds:.1f} s.", flush=True)
                if stops_there:
                    run.terminate()
    return seconds


def _plain_cold_start(model: Path, empty: Path) -> float:
    empty.mkdir()
    env = os.environ | {"HOME": str(empty), "TMPDIR": str(empty)}
    command = [sys.executable, "-c", PLAIN_START, str(model)]
    return seconds_of(lambda: subprocess.run(command, env=env, check=True))


def start(arguments: Namespace, folder: Path, *, goes_on: bool = False) -> bool:
    """The plain process compiles beside the first comparison. The targets are for a GPU."""
    command = _command(arguments, folder)
    cache = arguments.cache or folder / "cache"
    met = []
    if any(cache.glob("kernels/*")):
        warm = _seconds_to_the_first_token(command, cache, stops_there=not goes_on)
    else:
        with ThreadPoolExecutor(1) as pool:
            plain = pool.submit(_plain_cold_start, folder / "model", folder / "empty")
            cold = _seconds_to_the_first_token(command, cache, stops_there=True)
        print(f"A plain process with no kernels took {plain.result():.0f} s.", flush=True)
        warm = _seconds_to_the_first_token(command, cache, stops_there=not goes_on)
        met.append(
            at_most("What compiling adds, in plain starts", (cold - warm) / plain.result(), 1.3)
        )
    met.append(at_most("Seconds to the first timed token", warm, 45))
    return all(met) or not _on_gpu(_report(folder))


def _report(folder: Path) -> Comparison:
    return read_document(Comparison, folder / "report" / FILE_NAME)


def _on_gpu(comparison: Comparison) -> bool:
    return any(each.machine and each.machine.device != "cpu" for each in comparison.models)


def same(arguments: Namespace, folder: Path) -> bool:
    started_in_time = start(arguments, folder, goes_on=True)
    comparison = _report(folder)
    (record,) = comparison.models
    (overall,) = comparison.overall
    assert overall.ci95 is not None
    assert comparison.seconds is not None
    ratios = speedup_over(record.sessions, timed_names(record)).by_session
    print(f"{len(ratios)} sessions, each with a noise of {stdev(map(math.log, ratios)):.2%}")
    share = (comparison.timed_seconds or 0) / comparison.seconds
    met = [
        started_in_time,
        at_most("False alarms", comparison.status != "passed", 0),
        at_least("Share of the run that is timed", share, 0.7 if _on_gpu(comparison) else 0.6),
    ]
    if _on_gpu(comparison):
        low, high = overall.ci95
        met.append(at_most("Half-width of overall", (high - low) / 2, 0.015))
    return all(met)


def slower(arguments: Namespace, folder: Path) -> bool:
    command = _command(arguments, folder, SLOWER.format(share=0.05))
    _seconds_to_the_first_token(command, arguments.cache or folder / "cache", stops_there=False)
    comparison = _report(folder)
    too_slow = [row for row in (*comparison.results, *comparison.overall) if row.too_slow]
    return at_least("Rows that fail", len(too_slow), 1)


def main() -> bool:
    measurements = {"start": start, "same": same, "slower": slower}
    parser = ArgumentParser(description=__doc__, epilog="Other flags go to referee compare.")
    parser.add_argument("name", choices=measurements)
    parser.add_argument("--large", action="store_true", help="a random 4-bit model of 8B's shape")
    parser.add_argument("--cache", type=Path, help="the referee's, if its kernels are to be kept")
    arguments, other_flags = parser.parse_known_args()
    arguments.flags = other_flags
    with tempfile.TemporaryDirectory() as folder:
        return measurements[arguments.name](arguments, Path(folder))


if __name__ == "__main__":
    sys.exit(not main())
