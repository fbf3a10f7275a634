"""Is a checkout of the referee any slower than an older one? A round trip, and `make demo`.

    python -m benchmarks.two_checkouts OLD NEW

Each runs twice, in the order old, new, new, old, on this environment's packages.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from time import monotonic

from benchmarks.bench import at_most


def python(checkout: Path, *arguments: str) -> str:
    env = {**os.environ, "PYTHONPATH": str(checkout / "harness")}
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=checkout, env=env, capture_output=True, text=True).stdout


def round_trip(checkout: Path) -> float:
    """Return a round trip over a bare echo, which takes out some of the machine's drift."""
    printed = python(checkout, "benchmarks.round_trip")
    print(printed, end="")
    return float(re.findall(r"Round trip over echo: ([\d.]+)", printed)[0])


def demo(checkout: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        python(checkout, "mlx_referee", "clean")
        began, faster = monotonic(), "--submission=fixtures/submissions/faster"
        python(checkout, "mlx_referee", "init", folder)
        printed = python(checkout, "mlx_referee", "run", folder, "--quick", faster)
        seconds = monotonic() - began
    print(re.findall(r"\d\.\d+ \(95% interval[^)]*\)", printed)[0], f"in {seconds:.1f} s")
    return seconds


def main(old: Path, new: Path) -> bool:
    met = []
    for figure in (round_trip, demo):
        first, second, third, fourth = map(figure, (old, new, new, old))
        met.append(
            at_most(f"{figure.__name__}, new over old", (second + third) / (first + fourth), 1)
        )
    return all(met)


if __name__ == "__main__":
    sys.exit(not main(*(Path(path).resolve() for path in sys.argv[1:3])))
