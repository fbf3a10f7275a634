"""The expert-streaming example on its real model. Name `agreement` or `score` to run only that."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from msgspec.structs import asdict, replace

from benchmarks.bench import DENSE, REFEREE, ROOT, at_least, at_most
from mlx_referee.contest.commands.baseline import baseline_context, variant
from mlx_referee.contest.decide import decide
from mlx_referee.contest.tracks.speed.gate import run_public_gate
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, read_challenge
from mlx_referee.formats.golden import read_golden
from mlx_referee.formats.public import read_records
from mlx_referee.formats.timings import WorkerRun
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import EXAMPLES

MOE = EXAMPLES / "moe"
IMPROVED = ROOT / "fixtures" / "submissions" / "moe-prefetch"
STOCK_MEMORY_GB = 10


def agreement() -> bool:
    """Stock mlx-lm, given room for every expert, takes the gate that the baseline recorded."""
    challenge, golden = read_challenge(MOE), read_golden(MOE / PUBLIC_GOLDEN)
    roomy = replace(challenge, limits=replace(challenge.limits, memory_gb=STOCK_MEMORY_GB))
    with (
        baseline_context(roomy, MOE, Progress()) as context,
        variant(context, DENSE / "baseline") as stock,
    ):
        gate = run_public_gate(context, stock, golden, "official")
    assert gate.verdict is not None, gate.failure
    steps = sum(len(case.steps) for case in golden.cases)
    results = [
        at_least("steps at which stock mlx-lm agrees", gate.record.checked_steps, steps),
        at_most("mean logit error", gate.verdict.error, gate.verdict.allowed_error),
    ]
    return all(results)


def score() -> bool:
    with TemporaryDirectory() as folder:
        out = Path(folder, "results")
        if subprocess.run([REFEREE, "run", MOE, "--submission", IMPROVED, "--out", out]).returncode:
            return False
        records = read_records(out)
    challenge = read_challenge(MOE)
    interval, cap = decide(challenge, records).score_ci95, challenge.limits.memory_gb
    assert interval is not None
    assert records.transform is not None
    assert records.transform.baseline is not None
    results = [
        _side("baseline", [session.baseline for session in records.sessions], cap),
        _side("candidate", [session.candidate for session in records.sessions], cap),
        at_least("the weights in bfloat16, in GB", records.transform.baseline.bytes / 1e9, cap),
        at_least("the low end of the score's interval", interval[0], 1),
    ]
    return all(results)


def _side(name: str, runs: Sequence[WorkerRun], cap: float) -> bool:
    """score.json has only the candidate's counters, so this prints each side's."""
    counts = [asdict(run.counters) | {"disk_bytes_read": run.disk_bytes_read or 0} for run in runs]
    for key in counts[0]:
        print(f"{name} {key}, a session: {fmean(count[key] for count in counts):.2g}")
    return at_most(f"{name} peak memory in GB", max(run.peak_ram_gb for run in runs), cap)


if __name__ == "__main__":
    parts = {"agreement": agreement, "score": score}
    results = [parts[name]() for name in sys.argv[1:] or parts]
    sys.exit(not all(results))
