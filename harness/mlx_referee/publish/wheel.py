"""Packs the running referee as a wheel, however it was installed, with no network and no build."""

import base64
import csv
import hashlib
import io
import math
import stat
import zipfile
from functools import cache
from importlib import metadata

from mlx_referee import __version__
from mlx_referee.errors import UsageError
from mlx_referee.isolation.git import Repository
from mlx_referee.storage import bundled, trees

WHEEL_NAME = f"mlx_referee-{__version__}-py3-none-any.whl"
_INFO = f"mlx_referee-{__version__}.dist-info"
_FORMAT = "Wheel-Version: 1.0\nGenerator: mlx-referee\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
_REQUIREMENT_FIELDS = ("Requires-Python", "Requires-Dist", "Provides-Extra")


@cache
def build_wheel() -> bytes:
    """The same files give the same bytes, since no date or owner is stored."""
    members = _package_files() | _bundled_files() | _description()
    members[f"{_INFO}/RECORD"] = _record(members)
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in members.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFREG | 0o644) << 16
            archive.writestr(entry, content, compress_type=zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _package_files() -> dict[str, bytes]:
    names = trees.list_files(bundled.PACKAGE, math.inf, skip={*trees.LITTER, "_bundled"})
    return {f"mlx_referee/{name}": (bundled.PACKAGE / name).read_bytes() for name in names}


def _bundled_files() -> dict[str, bytes]:
    paths = [bundled.LICENSE]
    for folder in (bundled.ACTIONS, bundled.SCHEMAS):
        paths += [folder / name for name in trees.list_files(folder, math.inf, skip=trees.LITTER)]
    paths += [bundled.ROOT / name for name in _fixture_names()]
    return {
        f"mlx_referee/_bundled/{path.relative_to(bundled.ROOT)}": path.read_bytes()
        for path in paths
    }


def _fixture_names() -> list[str]:
    """In a clone, take only what git tracks: results or hidden data may lie in an example."""
    is_a_clone = (bundled.ROOT / ".git").exists()
    names = []
    for folder in (bundled.EXAMPLES, bundled.VARIANTS):
        if is_a_clone:
            listing = Repository(folder, prefix="").ask("ls-files", "-z")
            if not listing:
                raise UsageError(f"{folder}: git cannot list it. Install the referee without -e.")
            inside = [name for name in listing.split("\0") if (folder / name).is_file()]
        else:
            inside = trees.list_files(folder, math.inf, skip={*trees.LITTER, "results", "private"})
        names += [f"{folder.relative_to(bundled.ROOT)}/{name}" for name in sorted(inside)]
    return names


def _description() -> dict[str, bytes]:
    try:
        installed = metadata.distribution("mlx-referee")
    except metadata.PackageNotFoundError:
        raise UsageError("The referee is not installed. Use pip, or give --actions.") from None
    lines = ["Metadata-Version: 2.1", "Name: mlx-referee", f"Version: {__version__}"]
    for field in _REQUIREMENT_FIELDS:
        lines += [f"{field}: {value}" for value in installed.metadata.get_all(field, [])]
    texts = {
        "METADATA": "\n".join(lines) + "\n",
        "WHEEL": _FORMAT,
        "entry_points.txt": installed.read_text("entry_points.txt") or "",
    }
    return {f"{_INFO}/{name}": text.encode() for name, text in texts.items()}


def _record(members: dict[str, bytes]) -> bytes:
    table = io.StringIO()
    rows = csv.writer(table, lineterminator="\n")
    for name, content in members.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
        rows.writerow([name, f"sha256={digest.decode()}", len(content)])
    rows.writerow([f"{_INFO}/RECORD", "", ""])
    return table.getvalue().encode()
