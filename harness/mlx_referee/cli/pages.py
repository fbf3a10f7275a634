"""The file that --page names."""

from pathlib import Path

from mlx_referee.errors import UsageError
from mlx_referee.storage.files import check_writable_file


def check_page(page: Path, public: Path) -> None:
    """Refuse it now, and not after minutes of work."""
    check_writable_file(page, "--page")
    if page.resolve().is_relative_to(public.resolve()):
        raise UsageError("--page: the public folder holds only records. Name a file outside it.")


def write_page(page: Path, public: Path) -> None:
    from mlx_referee.leaderboard.site.pages import write_run_page

    write_run_page(public, page)
