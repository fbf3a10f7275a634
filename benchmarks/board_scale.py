"""How `referee board build` grows: the whole command, from a log on disk to a site made afresh."""

import subprocess
import sys
import tempfile
from pathlib import Path

from msgspec.structs import replace

from benchmarks.bench import DENSE, REFEREE, at_most, seconds_of
from benchmarks.board_runs import NOISE, Runner, SimulatedEntry
from mlx_referee.formats.documents import encode
from mlx_referee.leaderboard.backends import claim

FEW_ENTRIES = 1_000
MANY_ENTRIES = 10_000


def write_log(root: Path, entries: int) -> None:
    """Scores creep up, and every hundredth entry gets a confirming run."""
    runner = Runner(seed=8, noise=NOISE)
    estimates = runner.estimates(speed=1.25)
    holder = None
    runs = []
    for number in range(entries):
        entry = SimulatedEntry(f"entry-{number}", speed=1.1 + 0.05 * (number // 100))
        runs.append(runner.run(entry))
        if number % 100 == 0:
            runs.append(runner.run(entry, rival=holder))
            holder = entry
    claim(root, "the board")
    log = root / "dense" / "log"
    log.mkdir(parents=True)
    for number, run in enumerate(runs, start=1):
        assert run.score is not None
        plotted = replace(run, score=replace(run.score, estimates=estimates))
        (log / f"{number:06}-run.json").write_bytes(encode(plotted))


def build_seconds(entries: int) -> float:
    with tempfile.TemporaryDirectory() as root:
        write_log(Path(root), entries)
        command = [REFEREE, "board", "build", str(DENSE), "--data", root]
        seconds = seconds_of(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
        size = sum(path.stat().st_size for path in Path(root).rglob("*"))
    print(f"{entries:,} entries: {seconds:.1f} s, {size / 1e6:.0f} MB", flush=True)
    return seconds


def main() -> bool:
    smaller = build_seconds(FEW_ENTRIES)
    larger = build_seconds(MANY_ENTRIES)
    return at_most("the larger build over the smaller", larger / smaller, 12)


if __name__ == "__main__":
    sys.exit(not main())
