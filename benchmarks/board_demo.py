"""A board of simulated runs, to look at: `python -m benchmarks.board_demo FOLDER`."""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks.bench import DENSE, REFEREE
from benchmarks.board_runs import NOISE, Runner, SimulatedEntry
from mlx_referee.contest.wording import about
from mlx_referee.formats.board import Fact, Origin
from mlx_referee.formats.challenge import read_challenge
from mlx_referee.leaderboard.backends import BoardFolder, claim


class Submitted(NamedTuple):
    title: str
    speed: float
    confirmed: bool = False
    """Whether it gets a confirming run."""


SUBMISSIONS = (
    Submitted("Drop a copy in the cache", 1.04),
    Submitted("Logits for the last position only", 1.11, confirmed=True),
    Submitted("Skip the mask in decode", 1.10),
    Submitted("Fuse the QKV projections", 1.19, confirmed=True),
    Submitted("Preallocate the cache", 1.185),
    Submitted("Compile the MLP", 1.15),
    Submitted("Fuse the gate and up projections", 1.26, confirmed=True),
    Submitted("Reorder the RoPE halves", 1.255),
    Submitted("Transpose the weights offline", 1.31),
)


def main(root: Path) -> None:
    claim(root, str(root))
    folder = BoardFolder(root, "dense")
    runner = Runner(seed=8, noise=NOISE)
    rows = about(read_challenge(DENSE), "official")
    facts = tuple(Fact(name=row.name, result=row.result) for row in rows)
    holder = None
    for number, submitted in enumerate(SUBMISSIONS, start=1):
        author = f"simulated-{number % 5 + 1}"
        origin = Origin(author=author, title=submitted.title, pull_request=number)
        entry = SimulatedEntry(submitted.title, submitted.speed)
        runs = [runner.run(entry, plotted=True)]
        if submitted.confirmed:
            runs.append(runner.run(entry, rival=holder, plotted=True))
            holder = entry
        for run in runs:
            folder.append(replace(run, origin=origin, season="A simulated season", about=facts))
    subprocess.run([REFEREE, "board", "build", DENSE, "--data", root], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
