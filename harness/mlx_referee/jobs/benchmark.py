"""The benchmark job: the track's hard gates and timed sessions."""

from mlx_referee.formats.golden import read_golden
from mlx_referee.jobs.arena import reopen_arena
from mlx_referee.jobs.folder import RunFolder
from mlx_referee.jobs.options import Options
from mlx_referee.progress import Progress
from mlx_referee.tracks import track_of
from mlx_referee.tracks.track import Entry


def benchmark(options: Options, folder: RunFolder, progress: Progress) -> None:
    arena, digests = reopen_arena(folder, progress)
    public = read_golden(folder.public_golden)
    entry = Entry(folder.contender("candidate"), folder.records().setup.mode, digests, public)
    track_of(arena.challenge).measure(arena, entry, folder.write)
