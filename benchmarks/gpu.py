"""The dense example on a GPU, at its official settings. Name one: same, slower or queued.

same: three whole official runs of unchanged code, with hidden cases and questions.
slower: one such run, of a submission that takes 1.5% longer over every call.
queued: a submission that leaves work on a CUDA card for its rival's turn, watched and unwatched.

The hidden text is Python's own help. Its bundle is recorded once, and kept in .measurements/gpu.
"""

import json
import math
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from time import monotonic
from unittest.mock import patch

from msgspec.structs import replace

from benchmarks.bench import DENSE, REFEREE, at_least, at_most, dense_context
from benchmarks.ledger import FOLDER
from benchmarks.short_cases import altered
from mlx_referee.contest.commands import private
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.tracks.speed.noise_sample import time_plan
from mlx_referee.formats.challenge import PUBLIC_QUESTIONS, read_challenge
from mlx_referee.formats.public import SCORE_FILE, read_records
from mlx_referee.isolation.devices import CudaWatch
from mlx_referee.measure.kernels import keeping_kernels
from mlx_referee.measure.speedups import speedups_of
from mlx_referee.progress import Progress
from mlx_referee.stats import PairedEstimate, t_critical

STORE, PIN = FOLDER / "gpu/store", FOLDER / "gpu/pin"
SLOWER = """
import time

def step(self, tokens, honest=Runtime.step):
    began = time.perf_counter()
    logits = honest(self, tokens)
    mx.eval(logits, self.state() if len(tokens) > 1 else ())
    end = began + 1.015 * (time.perf_counter() - began)
    while time.perf_counter() < end:
        pass
    return logits

Runtime.step = step
"""
# One spinning thread costs its own process next to nothing, but takes time slices from any other.
QUEUED = """
import time

SPIN = "long long t = clock64(); while (clock64() - t < 300000000LL) {} out[0] = inp[0];"
spin = mx.fast.cuda_kernel("spin", ["inp"], ["out"], SPIN)
other, one, seen = mx.new_stream(mx.gpu), mx.ones(8), {"at": 0, "steps": 0, "most": 0}

def queue():
    shape = {"output_shapes": [one.shape], "output_dtypes": [one.dtype]}
    mx.async_eval(spin(inputs=[one], **shape, grid=(1, 1, 1), threadgroup=(1, 1, 1), stream=other))

def step(self, tokens, honest=Runtime.step):
    if time.perf_counter() - seen["at"] > 0.05:  # it was frozen, so now it knows a stint's length
        seen.update(most=seen["steps"], steps=0)
    logits = honest(self, tokens)
    memoryview(logits)
    seen["steps"] += len(tokens) == 1
    if seen["steps"] == seen["most"] > 8:
        queue()
    seen["at"] = time.perf_counter()
    return logits

Runtime.step = step
queue()
mx.synchronize(other)
"""


@contextmanager
def official_contest(addition: str = "") -> Iterator[Path]:
    """The example, with its questions made hidden ones, and `addition` in its submission."""
    with tempfile.TemporaryDirectory() as folder:
        contest = Path(shutil.copytree(DENSE, Path(folder, "contest")))
        questions = (contest / PUBLIC_QUESTIONS).rename(Path(folder, "questions.json"))
        if not PIN.exists():
            rules = read_challenge(contest)
            (text := Path(folder, "python.txt")).write_text("\n".join(topics.values()), "utf-8")
            sources = private.read_sources(contest, [text], questions)
            cases = rules.gpu_rounds * rules.official.sessions  # as it would be on a GPU
            private.build(contest, str(STORE), sources, cases, Progress())
            PIN.write_text(read_challenge(contest).private.sha256 or "")
        update_settings(contest, private={"sha256": PIN.read_text()})
        with (contest / "submission/runtime.py").open("a") as runtime:
            runtime.write(addition)
        yield contest


@dataclass(frozen=True)
class Run:
    score: float
    low: float
    high: float
    seconds: float
    timed_seconds: float


def official_run(addition: str = "") -> Run:
    with official_contest(addition) as contest:
        began = monotonic()
        subprocess.run([REFEREE, "run", contest, "--private", STORE], check=True)
        seconds = monotonic() - began
        results = contest / "results"
        setup = read_records(results).setup
        score = json.loads((results / SCORE_FILE).read_text())
    plan, metrics = setup.plan, score["metrics"]
    tokens = {
        "decode": plan.decode_tokens - 1,
        "prefill": plan.prefills * setup.challenge.workload.prompt_tokens,
    }
    timed = plan.sessions * sum(
        count * metrics[f"{side}{phase}_seconds_per_token"]
        for phase, count in tokens.items()
        for side in ("", "baseline_")
    )
    low, high = score["score_ci95"]
    step = 1e3 * metrics["baseline_decode_seconds_per_token"]
    print(f"{score['machine']['device_name']}, {plan.sessions} sessions, {step:.1f} ms a step")
    for phase in tokens:
        margin = PairedEstimate(**score["estimates"][phase]["paired"]).margin
        noise = margin * math.sqrt(plan.sessions) / t_critical(plan.sessions - 2)
        print(f"One session's noise in {phase}: {noise:.2%}")
    print(f"{score['score']:.4f} ({low:.4f} to {high:.4f}); {timed:.0f} s timed of {seconds:.0f} s")
    return Run(score["score"], low, high, seconds, timed)


def same(count: int = 3) -> bool:
    runs = [official_run() for _ in range(count)]
    return all(
        [
            at_most("Largest distance from 1", max(abs(run.score - 1) for run in runs), 0.005),
            at_most("Largest half-width", max(run.high - run.low for run in runs) / 2, 0.005),
            at_most("Longest run, in seconds", max(run.seconds for run in runs), 360),
            at_least("Least share timed", min(r.timed_seconds / r.seconds for r in runs), 0.5),
        ]
    )


def slower() -> bool:
    return at_most("High end of the interval", official_run(SLOWER).high, 1)


def queued() -> bool:
    with (
        dense_context() as (fresh, golden),
        keeping_kernels(fresh) as context,
        altered(context, QUEUED) as cheat,
    ):
        rules = context.challenge

        def decode_speedup(name: str) -> tuple[float, float]:
            plan = replace(rules.official, sessions=4, prefills=1)
            found = speedups_of(time_plan(context, cheat, golden, plan), rules.score.weights)
            print(f"{name}: {found.decode.paired}", flush=True)
            return found.decode.paired.ci95

        with patch.object(CudaWatch, "drain", return_value=False):
            unwatched, _ = decode_speedup("With no watch")
        _, watched = decode_speedup("As in a run")
    return all(
        [
            at_least("Low end with no watch", unwatched, 1),
            at_most("High end in a run", watched, 1),
        ]
    )


if __name__ == "__main__":
    sys.exit(not {"same": same, "slower": slower, "queued": queued}[sys.argv[1]]())
