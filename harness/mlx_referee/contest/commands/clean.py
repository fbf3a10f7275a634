"""`referee clean`: remove what runs leave behind."""

from pathlib import Path

from mlx_referee.contest.jobs.folder import RunFolder, open_run_folder
from mlx_referee.storage.cache import Area, area_lock, keep_newest, remove_abandoned


def clean(work: Path | None, everything: bool) -> None:
    """Remove whatever a submission touched. Models, packages and kernels need `everything`.

    What a run is using stays.
    """
    if work is not None and RunFolder(work).is_run:
        with open_run_folder(work) as folder:
            folder.wipe()
    remove_abandoned()
    areas: list[Area] = ["transforms", "files"]
    if everything:
        areas += ["models", "packages", "kernels", "reports"]
    for area in areas:
        with area_lock(area):
            keep_newest(area, 0)
