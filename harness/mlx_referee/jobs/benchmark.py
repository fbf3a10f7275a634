"""The benchmark job: the track's hard gates and timed sessions."""

from mlx_referee.formats.documents import read_document
from mlx_referee.formats.golden import read_golden
from mlx_referee.formats.private import Bundle, stored_name
from mlx_referee.formats.questions import QuestionSet
from mlx_referee.jobs.arena import reopen_arena
from mlx_referee.jobs.folder import RunFolder
from mlx_referee.jobs.options import Options
from mlx_referee.progress import Progress
from mlx_referee.storage.machine_lock import machine_lock
from mlx_referee.tracks import track_of
from mlx_referee.tracks.track import Entry


def run(options: Options, folder: RunFolder, progress: Progress) -> None:
    arena, digests = reopen_arena(folder, progress)
    pool, questions = None, None
    if digests.bundle is not None:
        bundle = read_document(Bundle, folder.private / stored_name(Bundle, digests.bundle))
        pool, questions = bundle.golden, bundle.questions
    elif digests.questions is not None:
        questions = read_document(QuestionSet, folder.public_questions)
    entry = Entry(
        candidate=folder.contender("candidate"),
        rival=None,
        shard=None,
        mode=folder.records().setup.mode,
        digests=digests,
        public=read_golden(folder.public_golden),
        pool=pool,
        questions=questions,
    )
    with machine_lock(progress):
        track_of(arena.challenge).measure(arena, entry, folder.write)
