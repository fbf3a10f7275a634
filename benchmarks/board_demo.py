"""A board of simulated runs, to look at: `python -m benchmarks.board_demo FOLDER`."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from benchmarks.bench import DENSE, REFEREE
from benchmarks.board_runs import NOISE, Runner, SimulatedEntry
from mlx_referee.contest.decide import failure_of
from mlx_referee.contest.wording import about
from mlx_referee.errors import Code
from mlx_referee.formats.board import BoardRuling, BoardRun, Fact, Origin
from mlx_referee.formats.challenge import read_challenge
from mlx_referee.formats.score import Gates
from mlx_referee.leaderboard.backends import BoardFolder, claim

REPOSITORY = {"GITHUB_SERVER_URL": "https://git.example", "GITHUB_REPOSITORY": "owner/contest"}


class Submitted(NamedTuple):
    title: str
    speed: float
    fate: Literal["confirmed", "failed", "held", "withdrawn"] | None = None


SUBMISSIONS = (
    Submitted("Drop a copy in the cache", 1.04),
    Submitted("Logits for the last position only", 1.11, "confirmed"),
    Submitted("Skip the mask in decode", 1.10),
    Submitted("Fuse the QKV projections", 1.19, "confirmed"),
    Submitted("Preallocate the cache", 1.185),
    Submitted("Compile the MLP", 1.15),
    Submitted("Fuse the gate and up projections", 1.26, "confirmed"),
    Submitted("Reorder the RoPE halves", 1.255),
    Submitted("Transpose the weights offline", 1.31),
    Submitted("Quantise the cache", 1.4, "failed"),
    Submitted("Return before the work is done", 14, "held"),
    Submitted("Special-case the prompt's length", 1.22, "withdrawn"),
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
        first = runner.run(entry, plotted=submitted.fate != "failed")
        if submitted.fate in ("failed", "held"):
            first = _without_a_rank(first, submitted.fate)
        runs = [first]
        if submitted.fate == "confirmed":
            runs.append(runner.run(entry, rival=holder, plotted=True))
            holder = entry
        for run in runs:
            folder.append(replace(run, origin=origin, season="A simulated season", about=facts))
        if submitted.fate == "withdrawn":
            folder.append(_withdrawal(first))
    env = os.environ | REPOSITORY
    subprocess.run([REFEREE, "board", "build", DENSE, "--data", root], check=True, env=env)


def _without_a_rank(run: BoardRun, fate: str) -> BoardRun:
    assert run.score is not None
    if fate == "held":
        return replace(run, score=replace(run.score, hold="implausible"))
    failed = replace(
        run.score,
        passed=False,
        status="failed",
        failure=failure_of(Code.LOGIT_DRIFT, "benchmark"),
        gates=Gates(correctness="failed", fidelity="failed"),
        score=None,
        score_ci95=None,
        change=None,
    )
    return replace(run, score=failed)


def _withdrawal(run: BoardRun) -> BoardRuling:
    reason = "It is fast only at the one length that is timed."
    return BoardRuling(
        id=run.id, action="withdraw", reason=reason, by="simulated", time=run.started
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
