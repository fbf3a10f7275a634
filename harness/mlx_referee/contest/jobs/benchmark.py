"""The benchmark job: the track's hard gates and its measurement."""

from dataclasses import replace
from typing import Any

from mlx_referee.contest.jobs.context import reopen_context
from mlx_referee.contest.jobs.folder import RunFolder
from mlx_referee.contest.jobs.options import RunOptions
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.tracks.context import Entry
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.questions import QuestionSet
from mlx_referee.measure.kernels import with_a_run_folder
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import machine_lock


def run(options: RunOptions, folder: RunFolder, progress: Progress) -> None:
    context, digests = reopen_context(folder, progress)
    setup = folder.records().setup
    track = track_of(context.challenge)
    bundle = folder.bundle()
    questions = bundle.questions if bundle else None
    if bundle is None and digests.questions is not None:
        questions = read_document(QuestionSet, folder.public_questions)
    entry: Entry[Any] = Entry(
        candidate=folder.engine("candidate"),
        rival=folder.rival if digests.rival else None,
        mode=setup.mode,
        plan=setup.plan,
        shard=setup.shard,
        digests=digests,
        public=track.read_golden(folder.public_golden),
        pool=bundle.golden if bundle else None,
        questions=questions if questions and setup.asks_questions else None,
    )
    with machine_lock(progress), with_a_run_folder(context.kernels) as kernels:
        track.measure(replace(context, kernels=kernels), entry, folder.checkpoint)
