"""This tree against an earlier commit, by turns: a round trip, `make demo` and a comparison.

    python -m benchmarks.release COMMIT [round-trip] [demo] [compare] [--pairs 2]

Both trees run in this Python, with the same cache. Each first fills that cache off the clock.
"""

import os
import re
import subprocess
import sys
import tempfile
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic

from benchmarks.bench import ROOT, at_most
from mlx_referee.stats import paired_estimate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMPARISON = ("compare", "mlx-lm==0.32.1", "mlx-lm==0.32.2", "--model", MODEL)
"""The README's."""


def run_module(tree: Path, module: str, *arguments: str, check: bool = True) -> str:
    env = {**os.environ, "PYTHONPATH": str(tree / "harness"), "COLUMNS": "100"}
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, cwd=tree, env=env, capture_output=True, text=True)
    if check and done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def show_verdict(output: str) -> None:
    for line in output.splitlines():
        if re.search("Passed|Failed|Incomplete|[Ss]core|overall", line):
            print(f"    {line}", flush=True)


def round_trip(tree: Path) -> float:
    output = run_module(tree, "benchmarks.round_trip", check=False)  # it has a target of its own
    (microseconds,) = re.findall(r"with a thaw and a freeze.*: (\d+) us", output)
    return int(microseconds)


def demo(tree: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began = monotonic()
        run_module(tree, "mlx_referee", "init", f"{folder}/demo", "--repository", f"{folder}/demo")
        submission = ("--submission", "fixtures/submissions/faster")
        output = run_module(tree, "mlx_referee", "run", f"{folder}/demo", "--quick", *submission)
        seconds = monotonic() - began
    show_verdict(output)
    return seconds


def compare(tree: Path) -> float:
    began = monotonic()
    output = run_module(tree, "mlx_referee", *COMPARISON)
    seconds = monotonic() - began
    show_verdict(output)
    return seconds


MEASURES: dict[str, Callable[[Path], float]] = {
    "round-trip": round_trip,
    "demo": demo,
    "compare": compare,
}


def fill_the_cache(tree: Path, names: Sequence[str]) -> None:
    run_module(tree, "compileall", "-q", "harness")
    if "compare" in names:  # this installs both sides
        least = ("--quick", "--sessions", "2", "--scenario", "long")
        run_module(tree, "mlx_referee", *COMPARISON, *least, check=False)


def ratio_of(name: str, earlier: Path, pairs: int) -> float:
    ratios = []
    for pair in range(pairs):
        found = {}
        for tree in (ROOT, earlier) if pair % 2 else (earlier, ROOT):
            found[tree] = MEASURES[name](tree)
            print(f"{name}, {'now' if tree is ROOT else 'then'}: {found[tree]:.1f}", flush=True)
        ratios.append(found[ROOT] / found[earlier])
    estimate = paired_estimate(ratios)
    low, high = estimate.ci95
    print(f"{name}: the 95% interval is {low:.3f} to {high:.3f}")
    return estimate.ratio


def main() -> bool:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(MEASURES)}")
    parser.add_argument("--pairs", type=int, default=2, help="at least 2")
    options = parser.parse_intermixed_args()
    names = options.names or list(MEASURES)
    with tempfile.TemporaryDirectory() as folder:
        earlier = Path(folder)
        archive = subprocess.check_output(["git", "archive", options.commit], cwd=ROOT)
        subprocess.run(["tar", "--extract"], input=archive, cwd=earlier, check=True)
        for tree in (earlier, ROOT):
            fill_the_cache(tree, names)
        ratios = {name: ratio_of(name, earlier, options.pairs) for name in names}
    met = [at_most(f"{name}, now over then", ratio, 1) for name, ratio in ratios.items()]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
