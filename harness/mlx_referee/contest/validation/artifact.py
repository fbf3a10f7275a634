"""Opens a public folder or its archive as hostile, and keeps a log of what was checked."""

import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from mlx_referee.errors import DocumentError
from mlx_referee.formats.documents import to_document
from mlx_referee.formats.parsing import parse_json
from mlx_referee.formats.public import MANIFEST_FILE, SCORE_FILE, Manifest, file_name, kind_of
from mlx_referee.formats.records import MAX_ARTIFACT_BYTES
from mlx_referee.formats.types import Document
from mlx_referee.publish.archives import MAX_ENTRIES, ArchiveError, read_archive
from mlx_referee.publish.findings import Finding, findings_of

REQUIRED = ("setup.json", SCORE_FILE, MANIFEST_FILE)
_BUNDLE_PATTERN = "[0-9a-f]" * 64 + ".json"
_DENIED = {
    "a weight file": "*.safetensors *.gguf *.npz *.npy *.pt *.pth *.bin *.ckpt *.pkl *.onnx",
    "private material": (
        f"*golden* *question* *gpqa* *answers* *bundle* *private* *.csv *.txt {_BUNDLE_PATTERN}"
    ),
    "a credential": ".env* *.pem *.key *credential* *secret* *token*",
}
Scan = Callable[[bytes], list[str]]
"""Names the kinds of leak in a file's content."""


@dataclass
class Artifact:
    findings: list[Finding] = field(default_factory=list)
    documents: dict[str, Document] = field(default_factory=dict)
    """The files that are well-formed."""
    digests: dict[str, str] = field(default_factory=dict)
    complete: bool = True
    """Whether every allowed file that is there, and every required one, is well-formed."""

    def check(self, subject: str, rule: str, faults: Iterable[str]) -> bool:
        """Log a rule's result, and return whether it holds."""
        found = list(faults)
        self.findings += findings_of(subject, rule, found)
        return not found


def open_artifact(folder: Path, scan: Scan | None) -> Artifact:
    """Check every entry. With `scan`, withhold names off the allow-list: they could leak."""
    artifact = Artifact()
    entries = _list_entries(folder)
    names = {entry.name for entry in entries}
    missing = [name for name in REQUIRED if name not in names]
    artifact.check("folder", "size", _folder_size_faults(entries))
    artifact.check("folder", "required files", [f"{name} is missing." for name in missing])

    room = MAX_ARTIFACT_BYTES
    for number, entry in enumerate(entries[:MAX_ENTRIES], start=1):
        is_plain = re.fullmatch(r"[\w. -]{1,80}", entry.name, re.ASCII) is not None
        if kind_of(entry.name) or (is_plain and scan is None):
            subject = entry.name
        else:
            subject = f"entry {number} (name withheld)"
        room -= _open_entry(artifact, Path(entry.path), subject=subject, room=room, scan=scan)
    allowed = {name for name in names if kind_of(name)}
    artifact.complete = not missing and allowed == set(artifact.documents)
    return artifact


def peek(folder: Path, *names: str) -> list[Document]:
    """Return those of the named files that are well-formed, with the care of `open_artifact`."""
    artifact = Artifact()
    for name in names:
        if os.path.lexists(folder / name):
            _open_entry(artifact, folder / name, subject=name, room=MAX_ARTIFACT_BYTES, scan=None)
    return list(artifact.documents.values())


def _list_entries(folder: Path) -> list[os.DirEntry[str]]:
    """List a folder by name, up to one entry more than it may hold."""
    with os.scandir(folder) as listing:
        entries = sorted(islice(listing, MAX_ENTRIES + 1), key=lambda entry: entry.name)
    if os.environ.get("GITHUB_ACTIONS"):
        return entries
    return [entry for entry in entries if not _is_from_finder(entry)]


def _is_from_finder(entry: os.DirEntry[str]) -> bool:
    """Say whether this is the file that Finder leaves in any folder that it shows."""
    return entry.name == ".DS_Store" and entry.is_file(follow_symlinks=False)


def _folder_size_faults(entries: list[os.DirEntry[str]]) -> Iterator[str]:
    if len(entries) > MAX_ENTRIES:
        yield f"It has over {MAX_ENTRIES} entries."
    total_bytes = sum(entry.stat(follow_symlinks=False).st_size for entry in entries)
    if total_bytes > MAX_ARTIFACT_BYTES:
        yield f"It holds over {MAX_ARTIFACT_BYTES:,} bytes."


def _open_entry(
    artifact: Artifact, path: Path, *, subject: str, room: int, scan: Scan | None
) -> int:
    """Check one entry against every rule that can apply, and return how many bytes were read."""
    kind = kind_of(path.name)
    info = path.lstat()
    name_faults = [] if kind else [_why_denied(path.name)]
    artifact.check(subject, "name", name_faults)
    if not artifact.check(subject, "ordinary file", _type_faults(path, info)):
        return 0
    limit = min((kind or Document).MAX_BYTES, room)
    size_faults = [f"It is over {limit:,} bytes."] if info.st_size > limit else []
    if not artifact.check(subject, "size", size_faults):
        return 0

    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    with os.fdopen(descriptor, "rb") as file:
        content = file.read(limit)
    if scan is not None:
        artifact.check(subject, "no leak", [f"It holds {leak}." for leak in scan(content)])
    if kind is not None:
        artifact.digests[path.name] = hashlib.sha256(content).hexdigest()
        _add_document(artifact, path.name, kind, content)
    return len(content)


def _add_document(artifact: Artifact, name: str, kind: type[Document], content: bytes) -> None:
    """Parse a file whose name is on the allow-list, and keep it if it is well-formed."""
    try:
        data = parse_json(content.decode(), name)
    except UnicodeDecodeError:
        artifact.check(name, "strict JSON", ["It is not UTF-8."])
        return
    except DocumentError as error:
        artifact.check(name, "strict JSON", error.faults)
        return
    artifact.check(name, "strict JSON", faults=[])

    try:
        document = to_document(kind, data, name, quote=False)
    except DocumentError as error:
        artifact.check(name, "schema", error.faults)
        return
    index_faults = [] if file_name(document) == name else ["Its index is not its name's."]
    if artifact.check(name, "schema", index_faults):
        artifact.documents[name] = document


def _why_denied(name: str) -> str:
    for what, patterns in _DENIED.items():
        if any(fnmatchcase(name.lower(), pattern) for pattern in patterns.split()):
            return f"It is on the deny-list, as {what}."
    return "It is not on the allow-list."


def _type_faults(path: Path, info: os.stat_result) -> Iterator[str]:
    if stat.S_ISLNK(info.st_mode):
        yield "It is a symbolic link."
    elif stat.S_ISDIR(info.st_mode):
        yield "It is a folder."
    elif not stat.S_ISREG(info.st_mode):
        yield "It is a device, a pipe or a socket."
    elif info.st_nlink > 1:
        yield "It is a hard link."
    elif not os.access(path, os.R_OK):
        yield "It cannot be read."


def checksum_faults(manifest: Manifest, digests: dict[str, str]) -> Iterator[str]:
    listed = {file.name: file.sha256 for file in manifest.files}
    if len(listed) != len(manifest.files):
        yield "It lists a file twice."
    present = digests.keys() - {MANIFEST_FILE}
    for name in sorted(present):
        if name not in listed:
            yield f"{name} is not listed."
        elif listed[name] != digests[name]:
            yield f"{name} does not match its checksum."
    for name in sorted(listed.keys() - present):
        subject = name if kind_of(name) else "A listed file"
        yield f"{subject} is listed, but is not here."


def unpack(archive: bytes, folder: Path) -> str | None:
    """Write a zipped public folder's files into `folder`, or return why it is refused."""
    try:
        files = read_archive(archive, is_allowed=lambda name: kind_of(name) is not None)
    except ArchiveError as error:
        return str(error)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return None
