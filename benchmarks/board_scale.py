"""How `referee board build` grows: the whole command, from a log on disk to a site made afresh."""

import sys
import tempfile
from pathlib import Path

from msgspec.structs import replace

from benchmarks.bench import DENSE, REFEREE, at_most
from benchmarks.board_runs import Runner
from benchmarks.footprint import seconds_of
from mlx_referee.formats.documents import encode
from mlx_referee.leaderboard.backends import claim

SIZES = (1_000, 10_000)


def write_log(root: Path, entries: int) -> None:
    """Scores creep up, and every hundredth entry gets a confirming run."""
    runner, log = Runner(seed=8, noise=0.0115), root / "dense" / "log"
    estimates, holder, runs = runner.estimates(1.25), None, []
    for number in range(entries):
        code = (f"entry-{number}", 1.1 + 0.05 * (number // 100))
        runs.append(runner.run(*code))
        if number % 100 == 0:
            runs.append(runner.run(*code, rival=holder))
            holder = code
    claim(root, "the board")
    log.mkdir(parents=True)
    for number, run in enumerate(runs, start=1):
        assert run.score is not None
        plotted = replace(run, score=replace(run.score, estimates=estimates))
        (log / f"{number:06}-run.json").write_bytes(encode(plotted))


def main() -> bool:
    times = []
    for entries in SIZES:
        with tempfile.TemporaryDirectory() as root:
            write_log(Path(root), entries)
            times.append(seconds_of(REFEREE, "board", "build", str(DENSE), "--data", root))
            size = sum(path.stat().st_size for path in Path(root).rglob("*")) / 1e6
            print(f"{entries:,} entries: {times[-1]:.1f} s, {size:.0f} MB", flush=True)
    return at_most("the larger build over the smaller", times[1] / times[0], 12)


if __name__ == "__main__":
    sys.exit(not main())
