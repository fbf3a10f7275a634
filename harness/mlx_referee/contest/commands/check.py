"""`referee check`: the public gates with no timing, for a contestant's edit loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from mlx_referee.contest.data import read_public_data
from mlx_referee.contest.jobs import setup
from mlx_referee.contest.jobs.context import reopen_context
from mlx_referee.contest.jobs.folder import open_run_folder
from mlx_referee.contest.jobs.options import RunOptions
from mlx_referee.contest.jobs.transform import transform_side
from mlx_referee.contest.tracks import timed_track
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.questions import chosen_questions
from mlx_referee.contest.tracks.track import Checked
from mlx_referee.measure.engine import Engine
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import machine_lock


@contextmanager
def prepared_submission(
    options: RunOptions, progress: Progress
) -> Iterator[tuple[RunContext, Engine]]:
    """Set up a run as far as the submission's weights, in a folder that is removed afterwards."""
    with open_run_folder(None) as folder:
        folder.reset()
        setup.run(options, folder, progress)
        context, _ = reopen_context(folder, progress)
        candidate = folder.engine("candidate")
        with machine_lock(progress):  # it would disturb another run's timing
            transform_side(replace(context, shows_output=True), candidate)
            yield context, candidate


def check(options: RunOptions, progress: Progress) -> Checked:
    """Run the public gates. With `options.quick`, a CPU checks only what a quick run does."""
    with prepared_submission(options, progress) as (context, candidate):
        transform_side(context, context.baseline)
        public = read_public_data(context.challenge, options.challenge)
        plan = context.challenge.plan(options.mode)
        questions = None
        if public.questions:
            questions = chosen_questions(public.questions, plan, hidden=False)
        track = timed_track(context.challenge, "check")
        return track.check(
            context, candidate, public.golden, questions=questions, mode=options.mode
        )
