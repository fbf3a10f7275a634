"""What checking costs: `referee check` against a quick run, and the wide gate in an official run.

    python -m benchmarks.gate [check] [official]

The narrow gate is the candidate alone on the public golden. The wide one adds the baseline, the
other lengths, and the replay of the short answers. Two sessions are timed, and stand for all eight.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from time import monotonic

import msgspec
from mlx_referee.contest.tracks.speed.gate import run_public_gate
from mlx_referee.contest.tracks.speed.questions import run_question_gate

from benchmarks.bench import DENSE, REFEREE, at_most, dense_context
from benchmarks.short_cases import altered
from mlx_referee.contest.tracks.speed.noise_sample import time_plan
from mlx_referee.formats.challenge import PUBLIC_QUESTIONS
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.questions import QuestionSet
from mlx_referee.measure.untimed import answer
from mlx_referee.progress import Progress


class Stopwatch(Progress):
    def __init__(self) -> None:
        self.starts: list[float] = []

    def stage(self, title: str, total: float | None = None) -> None:
        self.starts.append(monotonic())


def seconds_of(action: Callable[[], object]) -> float:
    began = monotonic()
    action()
    return monotonic() - began


def check() -> bool:
    """Each command follows an edit, so neither finds the submission's transform in the cache."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(shutil.copytree(DENSE, Path(temporary, "dense")))

        def after_an_edit(*words: str) -> float:
            with (folder / "submission/runtime.py").open("a") as runtime:
                runtime.write(f"# {monotonic()}\n")
            return seconds_of(lambda: subprocess.run([REFEREE, *words, folder], check=True))

        before, quick, after = (
            after_an_edit(*w.split()) for w in ("check", "run --quick", "check")
        )
    print(f"check {before:.1f} s and {after:.1f} s, run --quick {quick:.1f} s")
    return at_most("check over run --quick", (before + after) / 2 / quick, 1 / 3)


def official() -> bool:
    questions = read_document(QuestionSet, DENSE / PUBLIC_QUESTIONS)
    with dense_context() as (context, golden), altered(context) as twin:
        narrow = seconds_of(lambda: answer(context, twin, golden.cases, "").whole())
        timed = replace(context, progress=(watch := Stopwatch()))
        gate = run_public_gate(timed, twin, golden, "official")
        plan = context.challenge.official
        time_plan(timed, twin, golden, msgspec.structs.replace(plan, sessions=2))
        failures = gate.failure, run_question_gate(timed, twin, questions, gate)[2]
    assert failures == (None, None)
    wide, two, asking, replay = (b - a for a, b in pairwise([*watch.starts, monotonic()]))
    sessions = two / 2 * plan.sessions
    print(
        f"narrow gate {narrow:.0f} s, wide gate {wide:.0f} s, sessions {sessions:.0f} s,"
        f" questions {asking:.0f} s, their replay {replay:.0f} s"
    )
    added = (wide - narrow + replay) / (narrow + sessions + asking)
    return at_most("Added to an official run", added, 0.15)


if __name__ == "__main__":
    parts = {"check": check, "official": official}
    results = [parts[name]() for name in sys.argv[1:] or parts]
    sys.exit(not all(results))
