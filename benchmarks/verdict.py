"""Where a comparison's time goes, and what it buys. Name one: start, same or slower.

start: the seconds to the first timed token, with no kernels cached and then with them.
same: equal sides at the defaults. How much of the run is timed, and how narrow is the interval?
slower: a HEAD that takes 5% longer over every request, at the defaults. It has to fail.
"""

import os
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic

from benchmarks.bench import REFEREE, at_least, at_most, seconds_of
from benchmarks.sides import SLOWER, copy_of_mlx_lm, copy_of_the_model, write_random_8b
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


def _seconds_to_the_first_token(command: list[str], cache: Path) -> float:
    """Stop the comparison there."""
    env = os.environ | {"MLX_REFEREE_CACHE": str(cache)}
    began = monotonic()
    with subprocess.Popen(
        [*command, "--verbose"], env=env, stderr=subprocess.PIPE, text=True
    ) as run:
        assert run.stderr is not None
        seconds = float("inf")
        for line in run.stderr:
            print(line, end="", file=sys.stderr, flush=True)
            if FIRST_TIMED in line:
                seconds = monotonic() - began
                run.terminate()
    return seconds


def _plain_cold_start(model: Path, empty: Path) -> float:
    empty.mkdir()
    env = os.environ | {"HOME": str(empty), "TMPDIR": str(empty)}
    command = [sys.executable, "-c", PLAIN_START, str(model)]
    return seconds_of(lambda: subprocess.run(command, env=env, check=True))


def start(arguments: Namespace, folder: Path) -> bool:
    """The plain process compiles on one core, beside the first comparison."""
    command = _command(arguments, folder)
    cache = arguments.cache or folder / "cache"
    if any(cache.glob("kernels/*")):
        return at_most("Seconds with kernels", _seconds_to_the_first_token(command, cache), 45)
    with ThreadPoolExecutor(1) as pool:
        plain = pool.submit(_plain_cold_start, folder / "model", folder / "empty")
        cold = _seconds_to_the_first_token(command, cache)
    print(f"With no kernels: {cold:.0f} s. A plain process: {plain.result():.0f} s.", flush=True)
    warm = _seconds_to_the_first_token(command, cache)
    met = [
        at_most("Seconds with kernels", warm, 45),
        at_most("What compiling adds, in plain cold starts", (cold - warm) / plain.result(), 1.3),
    ]
    return all(met)


def _compare(arguments: Namespace, folder: Path, in_head: str = "") -> Comparison:
    env = os.environ | ({"MLX_REFEREE_CACHE": str(arguments.cache)} if arguments.cache else {})
    subprocess.run(_command(arguments, folder, in_head), env=env, check=False)
    return read_document(Comparison, folder / "report" / FILE_NAME)


def same(arguments: Namespace, folder: Path) -> bool:
    comparison = _compare(arguments, folder)
    (record,) = comparison.models
    (overall,) = comparison.overall
    assert record.machine is not None
    assert overall.ci95 is not None
    assert comparison.seconds is not None
    on_gpu = record.machine.device != "cpu"
    low, high = overall.ci95
    print(
        f"{len(record.sessions)} sessions; the first began after {record.seconds_before_timing} s"
    )
    share = (comparison.timed_seconds or 0) / comparison.seconds
    met = [
        at_most("False alarms", comparison.status != "passed", 0),
        at_least("Share of the run that is timed", share, 0.7 if on_gpu else 0.6),
    ]
    if on_gpu:
        met.append(at_most("Half-width of overall", (high - low) / 2, 0.015))
    return all(met)


def slower(arguments: Namespace, folder: Path) -> bool:
    comparison = _compare(arguments, folder, SLOWER.format(share=0.05))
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
