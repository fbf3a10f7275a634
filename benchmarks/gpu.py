"""The examples on a GPU, at their official settings. Name one measurement.

same: three whole official runs of the dense example, unchanged, with hidden cases and questions.
slower: one such run, of a submission that takes 1.5% longer over every call.
queued: a submission that leaves work on a CUDA card for the baseline's stint, watched or not.
generate: one whole official run of the generate example, unchanged, with each stage's time.

The hidden text is Python's own help. Each bundle is recorded once, and kept in .measurements/gpu.
"""

import dataclasses
import json
import math
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from time import monotonic
from typing import Any
from unittest.mock import patch

from msgspec.structs import replace

from benchmarks.bench import (
    DENSE,
    GENERATE,
    REFEREE,
    Stopwatch,
    at_least,
    at_most,
    dense_context,
    seconds_of,
    with_interval,
)
from benchmarks.ledger import FOLDER
from benchmarks.short_cases import altered
from mlx_referee.contest.commands import private
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.jobs.options import RunOptions
from mlx_referee.contest.jobs.pipeline import JOBS, run_jobs
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.tracks.runtimes import benchmark
from mlx_referee.contest.tracks.runtimes.benchmark import time_outside_a_run
from mlx_referee.contest.tracks.runtimes.records import session_records
from mlx_referee.contest.tracks.speed.work import SpeedWork
from mlx_referee.formats.challenge import PUBLIC_QUESTIONS, read_challenge
from mlx_referee.formats.public import SCORE_FILE, read_records
from mlx_referee.formats.records import Records
from mlx_referee.formats.timings import DECODE, PREFILL, Session
from mlx_referee.isolation.devices import CudaWatch
from mlx_referee.measure.kernels import with_a_run_folder
from mlx_referee.measure.speedups import estimate_speedups
from mlx_referee.progress import Progress
from mlx_referee.stats import PairedEstimate, t_critical

STORE = FOLDER / "gpu/store"
RUN_SECONDS = 360
UNCHANGED_RUNS = 3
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
other = mx.new_stream(mx.gpu)
one = mx.ones(8)
seen = {"at": 0, "steps": 0, "most": 0}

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
def official_contest(example: Path, addition: str = "") -> Iterator[Path]:
    """Give the example, with its questions made hidden ones, and `addition` in its submission."""
    pin = STORE.with_name(f"{example.name}.pin")
    with tempfile.TemporaryDirectory() as folder:
        contest = Path(folder, "contest")
        shutil.copytree(example, contest)
        questions = (contest / PUBLIC_QUESTIONS).rename(Path(folder, "questions.json"))
        if not pin.exists():
            python_help = Path(folder, "python.txt")
            python_help.write_text("\n".join(topics.values()), "utf-8")
            sources = private.read_sources(contest, [python_help], questions)
            challenge = read_challenge(contest)
            cases = None
            if challenge.track == "speed":  # as many as there would be on a GPU
                cases = challenge.gpu_rounds * challenge.official.sessions
            private.build(contest, str(STORE), sources, cases=cases, progress=Progress())
            pin.write_text(read_challenge(contest).private.sha256 or "")
        update_settings(contest, private={"sha256": pin.read_text()})
        with (contest / "submission/runtime.py").open("a") as runtime:
            runtime.write(addition)
        yield contest


@dataclass(frozen=True, kw_only=True)
class OfficialRun:
    score: float
    low: float
    high: float
    seconds: float
    timed_seconds: float


def timed_seconds(records: Records, metrics: dict[str, Any]) -> float:
    """A hidden run publishes no sessions, so this goes by its plan and its rates."""
    plan = records.setup.plan
    prompt_tokens = records.setup.challenge.workload.prompt_tokens
    tokens = {DECODE: plan.decode_tokens - 1, PREFILL: plan.prefills * prompt_tokens}
    in_a_session = 0.0
    for phase, count in tokens.items():
        in_a_session += count * metrics[f"baseline_{phase}_seconds_per_token"]
        in_a_session += count * metrics[f"{phase}_seconds_per_token"]
    return plan.sessions * in_a_session


def official_run(addition: str = "") -> OfficialRun:
    with official_contest(DENSE, addition) as contest:
        command = [REFEREE, "run", str(contest), "--private", str(STORE)]
        seconds = seconds_of(lambda: subprocess.run(command, check=True))
        records = read_records(contest / "results")
        score = json.loads((contest / "results" / SCORE_FILE).read_text())
    sessions = records.setup.plan.sessions
    step_ms = 1e3 * score["metrics"]["baseline_decode_seconds_per_token"]
    print(f"{score['machine']['device_name']}, {sessions} sessions, {step_ms:.1f} ms a step")
    for phase in (DECODE, PREFILL):
        margin = PairedEstimate(**score["estimates"][phase]["paired"]).margin
        noise = margin * math.sqrt(sessions) / t_critical(sessions - 2)
        print(f"One session's noise in {phase}: {noise:.2%}")
    low, high = score["score_ci95"]
    timed = timed_seconds(records, score["metrics"])
    print(f"{score['score']:.4f} ({low:.4f} to {high:.4f}); {timed:.0f} s timed of {seconds:.0f} s")
    return OfficialRun(
        score=score["score"], low=low, high=high, seconds=seconds, timed_seconds=timed
    )


def same() -> bool:
    runs = [official_run() for _ in range(UNCHANGED_RUNS)]
    met = [
        at_most("Largest distance from 1", max(abs(run.score - 1) for run in runs), 0.005),
        at_most("Largest half-width", max(run.high - run.low for run in runs) / 2, 0.005),
        at_most("Longest run, in seconds", max(run.seconds for run in runs), RUN_SECONDS),
        at_least("Least share timed", min(run.timed_seconds / run.seconds for run in runs), 0.5),
    ]
    return all(met)


def slower() -> bool:
    return at_most("High end of the interval", official_run(SLOWER).high, 1)


def queued() -> bool:
    with (
        dense_context() as (uncached, golden),
        with_a_run_folder(uncached.kernels) as kernels,
        altered(uncached, QUEUED) as cheat,
    ):
        context = dataclasses.replace(uncached, kernels=kernels)
        plan = replace(context.challenge.official, sessions=4, prefills=1)

        def decode_speedup() -> PairedEstimate:
            sessions = time_outside_a_run(context, SpeedWork(context, golden), cheat, plan)
            return estimate_speedups(sessions, {DECODE: 1}).overall.estimate

        with patch.object(CudaWatch, "drain", return_value=False):
            unwatched = decode_speedup()
        watched = decode_speedup()
    print(f"With no watch: {with_interval(unwatched)}")
    print(f"As in a run: {with_interval(watched)}")
    met = [
        at_least("Low end with no watch", min(unwatched.ci95), 1),
        at_most("High end in a run", max(watched.ci95), 1),
    ]
    return all(met)


class Commentary(Stopwatch):
    """Prints each stage's time as it ends, so that a run which is cut off still tells something."""

    def __init__(self) -> None:
        super().__init__()
        self._total = math.inf
        self._done = 0.0
        self._said_at = monotonic()

    def stage(self, title: str, total: float | None = None) -> None:
        super().stage(title, total)
        ended = self.stages[-1]
        print(f"{ended.seconds:6.1f} s, to {self.seconds_in():3.0f} s: {ended.title}", flush=True)
        self._total = total or math.inf
        self._done = 0.0
        self._said_at = monotonic()

    def advance(self, units: float) -> None:
        self._done += units
        if monotonic() - self._said_at > 30:
            print(f"    {self._done / self._total:.0%} of the next stage is done", flush=True)
            self._said_at = monotonic()

    def note(self, text: str) -> None:
        print(text, flush=True)

    def warn(self, text: str) -> None:
        print(text, flush=True)

    def quote(self, title: str, text: str) -> None:
        print(title, text, sep="\n", flush=True)


def generate() -> bool:
    # A hidden run publishes no sessions, so they are taken on their way to its private records.
    spy = patch.object(benchmark, "session_records", wraps=session_records)
    with official_contest(GENERATE) as contest, spy as recording:
        options = RunOptions(challenge=contest, private=str(STORE), out=contest / "results")
        commentary = Commentary()
        score = run_jobs(JOBS, options, commentary)
        commentary.stop()
    print(score.machine)
    if recording.called:
        _, _, sessions = recording.call_args.args
        _describe_sessions(sessions.values())
    for row in track_of(score).summarise(score):
        print(f"{row.name}: {row.result}")
    in_time = at_most("Whole run, in seconds", commentary.seconds_in(), RUN_SECONDS)
    if score.failure is not None:
        print(f"The run has no score: {score.failure}")
        return False
    print(f"Score: {score.score}, within {score.score_ci95}")
    return in_time


def _describe_sessions(sessions: Collection[Session]) -> None:
    runs = [run for session in sessions for run in (session.baseline, session.candidate)]
    scenarios = [scenario for run in runs for scenario in run.scenarios]
    timed = sum(session.timed_seconds for session in sessions)
    longest_gap = max(scenario.longest_gap_seconds or 0 for scenario in scenarios)
    warming_up = sum(run.warm_up_seconds or 0 for run in runs)
    loading = median(run.load_seconds or 0 for run in runs)
    waiting = sum(session.settling.waited_seconds for session in sessions if session.settling)
    print(f"In {len(sessions)} sessions, {timed:.0f} s were timed.")
    print(f"The longest gap between two tokens was {longest_gap:.2f} s.")
    print(f"Warm-ups took {warming_up:.0f} s, and waits for a steady machine {waiting:.0f} s.")
    print(f"A worker loaded in {loading:.1f} s, at the median.")


if __name__ == "__main__":
    measurements = {"same": same, "slower": slower, "queued": queued, "generate": generate}
    sys.exit(not measurements[sys.argv[1]]())
