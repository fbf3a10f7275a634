"""Opens a public folder or its archive as hostile, and keeps a log of what was checked."""

import hashlib
import io
import os
import re
import stat
import zipfile
import zlib
from collections.abc import Callable, Iterator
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
from mlx_referee.publish.findings import Finding, findings_of

MAX_ENTRIES = 1010
REQUIRED = ("setup.json", SCORE_FILE, MANIFEST_FILE)
_DENIED = {
    "a weight file": "*.safetensors *.gguf *.npz *.npy *.pt *.pth *.bin *.ckpt *.pkl *.onnx",
    "private material": "*golden* *question* *gpqa* *answers* *bundle* *private* *.csv *.txt "
    + "[0-9a-f]" * 64
    + ".json",
    "a credential": ".env* *.pem *.key *credential* *secret* *token*",
}
Scan = Callable[[bytes], list[str]]
MAX_ARCHIVE_BYTES = 16 << 20
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)


@dataclass
class Artifact:
    findings: list[Finding] = field(default_factory=list)
    documents: dict[str, Document] = field(default_factory=dict)
    """The files that are well-formed."""
    digests: dict[str, str] = field(default_factory=dict)
    complete: bool = True
    """Whether every allowed file that is there, and every required one, is well-formed."""


def open_artifact(folder: Path, scan: Scan | None) -> Artifact:
    """Check every entry. With `scan`, withhold names off the allow-list: they could leak."""
    artifact = Artifact()
    with os.scandir(folder) as listing:
        entries = sorted(islice(listing, MAX_ENTRIES + 1), key=lambda entry: entry.name)
    if not os.environ.get("GITHUB_ACTIONS"):  # Finder leaves one in any folder that it shows
        entries = [
            e for e in entries if e.name != ".DS_Store" or not e.is_file(follow_symlinks=False)
        ]
    total = sum(entry.stat(follow_symlinks=False).st_size for entry in entries)
    limits = []
    if len(entries) > MAX_ENTRIES:
        limits.append(f"It has over {MAX_ENTRIES} entries.")
    if total > MAX_ARTIFACT_BYTES:
        limits.append(f"It holds over {MAX_ARTIFACT_BYTES:,} bytes.")
    artifact.findings += findings_of("folder", "size", limits)
    missing = [name for name in REQUIRED if name not in {entry.name for entry in entries}]
    artifact.findings += findings_of(
        "folder", "required files", (f"{n} is missing." for n in missing)
    )

    room = MAX_ARTIFACT_BYTES
    for number, entry in enumerate(entries[:MAX_ENTRIES], start=1):
        plain = scan is None and re.fullmatch(r"[\w. -]{1,80}", entry.name, re.ASCII)
        subject = entry.name if kind_of(entry.name) or plain else f"entry {number} (name withheld)"
        room -= _open_entry(artifact, Path(entry.path), subject, room, scan)
    allowed = {entry.name for entry in entries if kind_of(entry.name)}
    artifact.complete = not missing and allowed == set(artifact.documents)
    return artifact


def peek(folder: Path, *names: str) -> list[Document]:
    """Return those of the named files that are well-formed, with the care of `open_artifact`."""
    artifact = Artifact()
    for name in names:
        if os.path.lexists(folder / name):
            _open_entry(artifact, folder / name, name, MAX_ARTIFACT_BYTES, None)
    return list(artifact.documents.values())


def _open_entry(artifact: Artifact, path: Path, subject: str, room: int, scan: Scan | None) -> int:
    """Check one entry against every rule that can apply, and return the bytes that were read."""

    def check(rule: str, faults: list[str]) -> bool:
        artifact.findings += findings_of(subject, rule, faults)
        return not faults

    kind, info = kind_of(path.name), path.lstat()
    check("name", [] if kind else [_why_denied(path.name)])
    if not check("ordinary file", list(_type_faults(path, info))):
        return 0
    limit = min((kind or Document).MAX_BYTES, room)
    if not check("size", [f"It is over {limit:,} bytes."] if info.st_size > limit else []):
        return 0
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with os.fdopen(os.open(path, flags), "rb") as file:
        content = file.read(limit)
    if scan is not None:
        check("no leak", [f"It holds {what}." for what in scan(content)])
    if kind is not None:
        artifact.digests[path.name] = hashlib.sha256(content).hexdigest()
        rule = "strict JSON"
        try:
            data = parse_json(content.decode(), subject)
            check(rule, [])
            rule = "schema"
            document = to_document(kind, data, subject, quote=False)
        except UnicodeDecodeError:
            check(rule, ["It is not UTF-8."])
        except DocumentError as error:
            check(rule, list(error.faults))
        else:
            misnamed = file_name(document) != path.name
            if check(rule, ["Its index is not its name's."] if misnamed else []):
                artifact.documents[path.name] = document
    return len(content)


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
    for name in sorted(digests.keys() - {MANIFEST_FILE}):
        if name not in listed:
            yield f"{name} is not listed."
        elif listed[name] != digests[name]:
            yield f"{name} does not match its checksum."
    for name in sorted(listed.keys() - (digests.keys() - {MANIFEST_FILE})):
        yield f"{name if kind_of(name) else 'A listed file'} is listed, but is not here."


def unpack(archive: bytes, folder: Path) -> str | None:
    """Unpack a downloaded zip's allow-listed files, or return why it is refused."""
    if len(archive) > MAX_ARCHIVE_BYTES:
        return f"The archive is over {MAX_ARCHIVE_BYTES:,} bytes."
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as zipped:
            entries = zipped.infolist()
            if fault := _archive_fault(entries):
                return fault
            for entry in entries:
                with zipped.open(entry) as file:
                    # One byte more, or a file that claims to be empty would skip its checksum.
                    (folder / entry.filename).write_bytes(file.read(entry.file_size + 1))
    except _DAMAGE:
        return "The archive is not a sound zip file."
    return None


def _archive_fault(entries: list[zipfile.ZipInfo]) -> str | None:
    if len(entries) > MAX_ENTRIES or sum(entry.file_size for entry in entries) > MAX_ARTIFACT_BYTES:
        return "The archive unpacks to more than a public folder may hold."
    if len({entry.filename for entry in entries}) != len(entries):
        return "The archive holds a name twice."
    for entry in entries:
        if kind_of(entry.filename) is None:
            return "The archive holds a name that is not on the allow-list."
        if stat.S_IFMT(entry.external_attr >> 16) not in (0, stat.S_IFREG):
            return "The archive holds something that is not an ordinary file."
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            return "The archive uses a compression whose output cannot be bounded."
    return None
