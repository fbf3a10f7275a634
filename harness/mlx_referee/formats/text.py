"""Reads text as people save it, and makes a stranger's text safe to show."""

import codecs
import json
import re
import unicodedata
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from mlx_referee.errors import UsageError
from mlx_referee.formats.input_warnings import listed, warn
from mlx_referee.storage.files import read_file_up_to

T = TypeVar("T")
MAX_DETAIL_CHARACTERS = 6000
LFS_POINTER = b"version https://git-lfs.github.com/spec/"
"""How the stand-in begins that git leaves for a large file which it has not fetched."""
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_STRAY = re.compile("[\udc80-\udcff]")
"""What `surrogateescape` makes of a byte that is not UTF-8."""
_WINDOWS_1252 = dict(enumerate(bytes(range(128, 256)).decode("cp1252", "replace"), start=0xDC80))
_REMEDY = (
    "save the file as UTF-8. For texts, conversations and questions, you can instead name the"
    " encoding, as in --encoding cp1251."
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
MAX_TOTAL_BYTES = 32 << 20
SUFFIXES = (".txt", ".md")


def read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        content = read_file_up_to(path, max_bytes + 1)
    except OSError as error:
        raise UsageError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if len(content) > max_bytes:
        raise UsageError(f"{path}: is over the limit of {max_bytes:,} bytes. Make it smaller.")
    if content.startswith(LFS_POINTER):
        raise UsageError(f"{path}: is only a git LFS pointer. Fetch the file with `git lfs pull`.")
    return content


def read_text(path: Path, max_bytes: int, encoding: str | None = None) -> str:
    """Read a file as text with `\\n` line ends. A byte-order mark overrules `encoding`.

    With no encoding named, a byte that is not UTF-8 is read as Windows-1252, with a warning.
    That reads what Excel saves, and one damaged byte does no harm to the text around it.
    """
    content = read_bytes(path, max_bytes)
    codec: str = json.detect_encoding(content)  # always one of UTF-8, UTF-16 and UTF-32
    if encoding and codec not in _MARKED:
        codec = encoding
    errors = "surrogateescape" if codec.startswith("utf-8") and not encoding else "strict"
    try:
        text = _with_plain_line_ends(content.decode(codec, errors).lstrip("\ufeff"))
    except UnicodeDecodeError as error:
        before = _with_plain_line_ends(content[: error.start].decode(codec, "replace"))
        raise _unreadable(path, before, f"is not {codec} text") from None
    except (LookupError, ValueError):
        raise UsageError(
            f"--encoding {codec}: is not a known encoding. Name one such as cp1251 or shift_jis."
        ) from None
    if "\0" in text:
        raise _unreadable(path, text[: text.index("\0")], "has a NUL byte, so it is not plain text")
    if encoding and not codecs.lookup(codec).name.startswith("utf") and _is_also_utf_8(content):
        warn(
            f"{path}: is sound UTF-8, so reading it as {codec} has probably garbled it. Save the"
            " other files as UTF-8 too, and leave out --encoding."
        )
    if not _STRAY.search(text):
        return text
    lines = [number for number, line in enumerate(text.split("\n"), 1) if _STRAY.search(line)]
    warn(
        f"{path}: line{'s' if len(lines) > 1 else ''} {listed(lines)}: bytes that are not UTF-8"
        f" were read as Windows-1252. Check the text there, and {_REMEDY}"
    )
    return text.translate(_WINDOWS_1252)


def _is_also_utf_8(content: bytes) -> bool:
    return not content.isascii() and content.decode(errors="ignore").encode() == content


def _with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _unreadable(path: Path, before: str, fault: str) -> UsageError:
    line = before.count("\n") + 1
    return UsageError(f"{path}: line {line}: {fault}. Check the text there, and {_REMEDY}")


def neutralise(text: str, limit: int = MAX_DETAIL_CHARACTERS) -> str:
    """Bound a text, and disarm terminal escapes and workflow commands in it."""
    if len(text) > limit:
        text = f"{text[: limit // 3]}\n[...]\n{text[-(limit // 2) :]}"
    text = "".join(
        "?" if char != "\n" and unicodedata.category(char).startswith(("C", "Zl", "Zp")) else char
        for char in _COLOUR.sub("", text).replace("\t", " ")
    )
    # The Actions runner obeys `::name::` at the start of a line and `##[name]` anywhere in it.
    return re.sub(r"(?m)^(\s*):(?=:)", r"\1;", text).replace("##[", "#?[").strip("\n")


def tidy(text: str) -> str:
    """Remove the differences that an editor or a spreadsheet adds and nobody sees."""
    lines = unicodedata.normalize("NFC", text).strip().replace("\r\n", "\n").split("\n")
    return "\n".join(line.replace("\xa0", " ").rstrip() for line in lines)


def runs_of(items: Sequence[T], length: int) -> Iterator[tuple[T, ...]]:
    """Yield every stretch of `length` neighbours."""
    return zip(*(items[offset:] for offset in range(length)), strict=False)


def read_texts(paths: Sequence[Path], encoding: str | None = None) -> dict[str, str]:
    """Read each named file, and each text file in a named folder, by its stem."""
    texts: dict[str, str] = {}
    total = 0
    for path in (file for given in paths for file in files_at(given, SUFFIXES)):
        text = tidy(read_text(path, MAX_TOTAL_BYTES, encoding))
        if path.suffix.lower() in (".json", ".jsonl", ".csv", ".html", ".rtf"):
            warn(f"{path}: is read as plain text, with its markup. For prose, save it as .txt.")
        if not text:
            warn(f"{path}: is empty. Fill it, or remove it.")
        total += len(text.encode())
        if total > MAX_TOTAL_BYTES:
            raise UsageError(f"The texts are over {MAX_TOTAL_BYTES:,} bytes in all. Use fewer.")
        texts[unused_name(path.stem, texts, len(texts))] = text
    return texts


def unused_name(wanted: str, taken: Container[str], number: int) -> str:
    while wanted in taken:
        wanted = f"{wanted}-{number}"
    return wanted


def files_at(path: Path, suffixes: Sequence[str]) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = [
        file
        for file in sorted(path.rglob("*"))
        if file.suffix.lower() in suffixes
        and file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if not found:
        raise UsageError(f"{path}: holds no {' or '.join(suffixes)} file. Add your texts there.")
    return found
