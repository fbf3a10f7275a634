"""Writes workflows into a repository, and keeps its copy of the referee in step with them."""

from collections.abc import Mapping
from pathlib import Path

from mlx_referee.errors import UsageError
from mlx_referee.interrupts import uninterrupted
from mlx_referee.publish import referee_copy
from mlx_referee.publish.referee_copy import COPY
from mlx_referee.publish.workflow_edits import with_unpack_steps
from mlx_referee.storage.files import read_file_up_to, write_atomically

_MAX_WORKFLOW_BYTES = 1 << 20
_USE = f"./{COPY}".encode()


def install_workflows(root: Path, workflows: Mapping[str, bytes], source: str | None) -> list[str]:
    """Write them, and say what was done. With no `source`, the actions come from a new copy.

    All of a repository's workflows share its copy, so the others must go on working too.
    """
    if source is not None:
        referee_copy.check_not_named(root, source)
    files = {root / name: content for name, content in workflows.items()}
    users = _users_of_the_copy(root, files)
    outdated = referee_copy.files_of_the_copy(root)
    renews_the_copy = source is None and bool(users)
    if renews_the_copy:
        referee_copy.check_replaceable(root)
        for path, text in users.items():
            files[path] = with_unpack_steps(text, path).encode()
        copy = referee_copy.copy_of_the_referee()
        # The copy comes first and the removal last, so that a full disk leaves workflows that run.
        files = {root / name: content for name, content in copy.items()} | files
        outdated = [path for path in outdated if path not in files]
    elif users:
        outdated = []

    with uninterrupted():
        report = [_write(path, content) for path, content in files.items()]
        referee_copy.remove_files(root, outdated)
    if outdated:
        report.append(f"Removed the earlier copy of the referee from {root / COPY}")
    if outdated or renews_the_copy:
        report += _leftovers(root)
    return report


def read_workflow(path: Path) -> str:
    content = read_file_up_to(path, _MAX_WORKFLOW_BYTES + 1)
    if len(content) > _MAX_WORKFLOW_BYTES:
        raise UsageError(f"{path}: is over {_MAX_WORKFLOW_BYTES:,} bytes. Shorten it.")
    try:
        return content.decode()
    except UnicodeDecodeError:
        raise UsageError(f"{path}: is not UTF-8. Save it as that.") from None


def _write(path: Path, content: bytes) -> str:
    if path.is_file() and read_file_up_to(path, len(content) + 1) == content:
        return f"Kept {path}"
    write_atomically(path, content)
    return f"Wrote {path}"


def _users_of_the_copy(root: Path, new_files: Mapping[Path, bytes]) -> dict[Path, str]:
    """Return each workflow and action that will name the copy, with its text."""
    texts = {path: content.decode() for path, content in new_files.items() if _USE in content}
    for pattern in ("workflows/*.y*ml", "**/action.y*ml"):
        for path in sorted((root / ".github").glob(pattern)):
            if path not in new_files and not path.is_relative_to(root / COPY) and _names_it(path):
                texts[path] = read_workflow(path)
    return texts


def _names_it(path: Path) -> bool:
    return path.is_file() and _USE in read_file_up_to(path, _MAX_WORKFLOW_BYTES)


def _leftovers(root: Path) -> list[str]:
    kept = referee_copy.files_among_the_sources(root)
    if not kept:
        return []
    more = f" and {len(kept) - 1:,} more" if len(kept) > 1 else ""
    return [
        f"Kept {kept[0]}{more}, which no release wrote like that. A change to the referee's own"
        " files no longer has any effect, so delete what you do not need."
    ]
