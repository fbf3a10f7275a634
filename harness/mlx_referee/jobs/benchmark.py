"""The benchmark job: the track's hard gates and its measurement."""

from typing import Any

from mlx_referee.formats.documents import read_document
from mlx_referee.formats.questions import QuestionSet
from mlx_referee.jobs.arena import reopen_arena
from mlx_referee.jobs.folder import RunFolder
from mlx_referee.jobs.hidden import read_bundle
from mlx_referee.jobs.options import Options
from mlx_referee.progress import Progress
from mlx_referee.storage.locks import machine_lock
from mlx_referee.tracks import track_of
from mlx_referee.tracks.track import Entry


def run(options: Options, folder: RunFolder, progress: Progress) -> None:
    (arena, digests), setup = reopen_arena(folder, progress), folder.records().setup
    track, bundle = track_of(arena.challenge), read_bundle(folder, arena.challenge)
    questions = bundle and bundle.questions
    if bundle is None and digests.questions is not None:
        questions = read_document(QuestionSet, folder.public_questions)
    entry: Entry[Any] = Entry(
        candidate=folder.contender("candidate"),
        rival=folder.rival if digests.rival else None,
        mode=setup.mode,
        shard=setup.shard,
        digests=digests,
        public=track.read_golden(folder.public_golden),
        pool=bundle.golden if bundle else None,
        questions=questions if questions and setup.asks_questions else None,
    )
    with machine_lock(progress):
        track.measure(arena, entry, folder.write)
