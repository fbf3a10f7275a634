"""The board's page for one run, as a file that needs no other."""

from pathlib import Path

from mlx_referee.contest.tracks import track_of
from mlx_referee.errors import UsageError
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.public import SCORE_FILE, read_records
from mlx_referee.formats.score import Score
from mlx_referee.leaderboard.site.pages import local_page
from mlx_referee.storage.atomic import write_atomically


def write_run_page(public_folder: Path, target: Path) -> None:
    score = read_document(Score, public_folder / SCORE_FILE)
    page = local_page(score, track_of(score).summarise(score), read_records(public_folder).sessions)
    try:
        write_atomically(target, page.encode())
    except OSError as error:
        raise UsageError(f"{target}: {error.strerror}. Name a file that can be written.") from None
