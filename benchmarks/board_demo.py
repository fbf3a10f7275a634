"""A board of simulated runs, to look at: `python -m benchmarks.board_demo FOLDER`."""

import subprocess
import sys
from pathlib import Path

from msgspec.structs import replace

from benchmarks.bench import DENSE, REFEREE
from benchmarks.board_luck import NOISE
from benchmarks.board_runs import Runner
from mlx_referee.contest.wording import about
from mlx_referee.formats.board import Fact, Origin
from mlx_referee.formats.challenge import read_challenge
from mlx_referee.leaderboard.backends import BoardFolder, claim

# What each submission does, its true speedup, and whether it gets a confirming run.
SUBMISSIONS = (
    ("Drop a copy in the cache", 1.04, False),
    ("Logits for the last position only", 1.11, True),
    ("Skip the mask in decode", 1.10, False),
    ("Fuse the QKV projections", 1.19, True),
    ("Preallocate the cache", 1.185, False),
    ("Compile the MLP", 1.15, False),
    ("Fuse the gate and up projections", 1.26, True),
    ("Reorder the RoPE halves", 1.255, False),
    ("Transpose the weights offline", 1.31, False),
)


def main(root: Path) -> None:
    claim(root, str(root))
    folder, runner, holder = BoardFolder(root, "dense"), Runner(seed=8, noise=NOISE), None
    rows = about(read_challenge(DENSE), "official")
    facts = tuple(Fact(name=row.name, result=row.result) for row in rows)
    for number, (title, speed, confirmed) in enumerate(SUBMISSIONS, start=1):
        origin = Origin(author=f"simulated-{number % 5 + 1}", title=title, pull_request=number)
        runs = [runner.run(title, speed, plotted=True)]
        if confirmed:
            runs.append(runner.run(title, speed, holder, plotted=True))
            holder = title, speed
        for run in runs:
            folder.append(replace(run, origin=origin, season="A simulated season", about=facts))
    subprocess.run([REFEREE, "board", "build", DENSE, "--data", root], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
