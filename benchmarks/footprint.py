"""What the referee itself costs: start-up, memory, and the share of `make demo` that is not MLX."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from statistics import median
from time import monotonic

import psutil

from benchmarks.bench import REFEREE, ROOT, at_most, dense_context
from mlx_referee.formats.public import read_records
from mlx_referee.isolation.members import peak_bytes

STARTS = 40


def seconds_of(*command: str) -> float:
    started = monotonic()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return monotonic() - started


def start_up() -> bool:
    pairs = [
        (seconds_of(REFEREE, "--help"), seconds_of(sys.executable, "-c", "")) for _ in range(STARTS)
    ]
    ours, bare = (median(column) for column in zip(*pairs, strict=True))
    print(f"referee --help {ours * 1e3:.0f} ms, python -c '' {bare * 1e3:.0f} ms")
    return at_most("--help over a bare Python start", ours / bare, 5)


def demo() -> bool:
    with dense_context():  # the downloads are cached from here on
        subprocess.run([REFEREE, "clean"], check=True)
    peak, mlx_mappings, started = 0, 0, monotonic()
    with subprocess.Popen(["make", "--silent", "demo"], cwd=ROOT) as make:
        while make.poll() is None:
            with suppress(psutil.Error, OSError):
                for referee in psutil.Process(make.pid).children():
                    peak = max(peak, peak_bytes(referee.pid))
                    maps = Path(f"/proc/{referee.pid}/maps").read_text()
                    mlx_mappings = max(mlx_mappings, maps.count("libmlx"))
            with suppress(subprocess.TimeoutExpired):
                make.wait(0.5)
    wall = monotonic() - started
    # Less than all the model work: loading, the transforms and the public gate are left out.
    sessions = read_records(ROOT / ".demo" / "results").sessions
    runs = [run for session in sessions for run in (session.baseline, session.candidate)]
    model = sum(run.warm_up_seconds for run in runs)
    model += sum(r.prefill_seconds + (r.decode_seconds or 0) for run in runs for r in run.requests)
    print(f"make demo {wall:.0f} s, of which prefill and decode in the sessions {model:.0f} s")
    results = [
        at_most("make demo over its model work", wall / model, 2),
        at_most("the referee's peak memory in MB", peak / 1e6, 200),
        at_most("mappings of libmlx in the referee", mlx_mappings, 0),
    ]
    return all(results)


if __name__ == "__main__":
    sys.exit(not all([start_up(), demo()]))
