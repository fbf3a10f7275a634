"""What the timed tracks' estimates of an official run's time have in common."""

import math

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.question_gate import REPLAYED_ANSWERS
from mlx_referee.contest.tracks.runtimes.rules import choose_schedule
from mlx_referee.formats.questions import CalibratedQuestion, QuestionSet
from mlx_referee.measure.driver import Pace


def worker_starts(context: RunContext, sessions: int) -> int:
    """Say how many times an official run waits for its sessions' workers to start."""
    workers = 2 * sessions
    schedule = choose_schedule(context.challenge, context.machine, official=True)
    if context.on_gpu and schedule == "interleaved":
        started_together = 2 + 2 * len(context.spare_cores)
        return math.ceil(workers / started_together)
    return workers


def answered_questions(
    context: RunContext, questions: QuestionSet | None
) -> list[CalibratedQuestion]:
    """List those that the candidate answers, and then those that the baseline answers again."""
    asked = questions.cases[: context.challenge.official.max_questions] if questions else ()
    return [*asked, *asked[:REPLAYED_ANSWERS]]


def findings(official_seconds: float, pace: Pace) -> list[str]:
    estimate = (
        f"An official run should take about {math.ceil(official_seconds / 60)} min, at"
        f" {1 / pace.prefill:,.0f} prefill and {1 / pace.decode:,.1f} decode tokens a second."
    )
    return ["`referee mutants` shows what the accuracy budget lets through.", estimate]
