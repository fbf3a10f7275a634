"""What checking costs: `referee check` against a quick run, and the wide gate in an official run.

    python -m benchmarks.gate [check] [official]

The narrow gate is the candidate alone on the public golden. The wide one adds the baseline, the
other lengths, and the replay of the short answers. Two sessions are timed, and stand for all eight.
"""

import dataclasses
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from time import monotonic

from msgspec.structs import replace

from benchmarks.bench import DENSE, REFEREE, Stopwatch, at_most, dense_context, seconds_of
from benchmarks.short_cases import altered
from mlx_referee.contest.tracks.runtimes.benchmark import time_outside_a_run
from mlx_referee.contest.tracks.runtimes.gate import run_public_gate
from mlx_referee.contest.tracks.runtimes.question_gate import QuestionGate
from mlx_referee.contest.tracks.speed.work import SpeedWork
from mlx_referee.formats.challenge import PUBLIC_QUESTIONS
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.questions import QuestionSet
from mlx_referee.measure.driver import SessionPlan
from mlx_referee.measure.drivers.fed_tokens.requests import FedRequest
from mlx_referee.measure.untimed import run_untimed

TIMED_SESSIONS = 2


def seconds_after_an_edit(contest: Path, *command: str) -> float:
    """Time a command that cannot find the submission's transform in the cache."""
    with (contest / "submission/runtime.py").open("a") as runtime:
        runtime.write(f"# {monotonic()}\n")
    return seconds_of(lambda: subprocess.run([REFEREE, *command, contest], check=True))


def check() -> bool:
    with tempfile.TemporaryDirectory() as temporary:
        contest = Path(temporary, "dense")
        shutil.copytree(DENSE, contest)
        before = seconds_after_an_edit(contest, "check")
        quick = seconds_after_an_edit(contest, "run", "--quick")
        after = seconds_after_an_edit(contest, "check")
    print(f"check {before:.1f} s and {after:.1f} s, run --quick {quick:.1f} s")
    return at_most("check over run --quick", (before + after) / 2 / quick, 1 / 3)


def official() -> bool:
    questions = read_document(QuestionSet, DENSE / PUBLIC_QUESTIONS)
    watch = Stopwatch()
    with dense_context() as (unwatched, golden), altered(unwatched) as candidate:
        context = dataclasses.replace(unwatched, progress=watch)
        work = SpeedWork(context, golden)
        plan = context.challenge.official

        watch.stage("The narrow gate")
        cases = SessionPlan(tasks=[FedRequest.of(case) for case in golden.cases])
        run_untimed(context, work.public_driver, candidate, cases).whole()
        gate = run_public_gate(context, work, candidate, "official")
        assert gate.failure is None
        time_outside_a_run(context, work, candidate, replace(plan, sessions=TIMED_SESSIONS))
        question_gate = QuestionGate(context, work.public_driver, questions, gate)
        answered = question_gate.run(candidate, hidden=False)
        assert answered.failure is None
        watch.stop()

    narrow = watch.seconds_in("The narrow gate")
    wide = watch.seconds_in("Checking against the public golden")
    sessions = watch.seconds_in("Timing") / TIMED_SESSIONS * plan.sessions
    asking = watch.seconds_in("Asking the candidate")
    replay = watch.seconds_in("Asking the baseline")
    assert all([narrow, wide, sessions, asking, replay]), "A stage has a new title."
    print(
        f"narrow gate {narrow:.0f} s, wide gate {wide:.0f} s, sessions {sessions:.0f} s,"
        f" questions {asking:.0f} s, their replay {replay:.0f} s"
    )
    added = (wide - narrow + replay) / (narrow + sessions + asking)
    return at_most("Added to an official run", added, 0.15)


if __name__ == "__main__":
    parts = {"check": check, "official": official}
    met = [parts[name]() for name in sys.argv[1:] or parts]
    sys.exit(not all(met))
