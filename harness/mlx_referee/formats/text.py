"""Reads text as people save it, and makes a stranger's text safe to show."""

import codecs
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from mlx_referee.errors import UsageError
from mlx_referee.storage.files import read_file_up_to

T = TypeVar("T")
MAX_DETAIL_CHARACTERS = 6000
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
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
    return content


def read_text(path: Path, max_bytes: int) -> str:
    """Read UTF-8, UTF-16, UTF-32 or Windows-1252, as text with `\\n` line ends."""
    content = read_bytes(path, max_bytes)
    marked = [encoding for mark, encoding in _MARKS if content.startswith(mark)]
    for encoding in marked[:1] or _likely_encodings(content):
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    raise UsageError(f"{path}: is not a text file. Save it as plain UTF-8 text.")


def _likely_encodings(content: bytes) -> list[str]:
    start = content[:200]
    for encoding, high_bytes in (("utf-16-le", start[1::2]), ("utf-16-be", start[::2])):
        if high_bytes.count(0) > len(high_bytes) / 2:
            return [encoding]
    return ["utf-8", "cp1252"]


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
    """Every stretch of `length` neighbours."""
    return zip(*(items[offset:] for offset in range(length)), strict=False)


def read_texts(paths: Sequence[Path]) -> dict[str, str]:
    """Read each named file, and each text file in a named folder, by its stem."""
    texts: dict[str, str] = {}
    total = 0
    for path in (file for given in paths for file in files_at(given, SUFFIXES)):
        text = tidy(read_text(path, MAX_TOTAL_BYTES))
        total += len(text.encode())
        if total > MAX_TOTAL_BYTES:
            raise UsageError(f"The texts are over {MAX_TOTAL_BYTES:,} bytes in all. Use fewer.")
        name = f"{path.stem}-{len(texts)}" if path.stem in texts else path.stem
        texts[name] = text
    return texts


def files_at(path: Path, suffixes: Sequence[str]) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = [
        file
        for file in sorted(path.rglob("*"))
        if file.suffix.lower() in suffixes and file.is_file() and not file.name.startswith(".")
    ]
    if not found:
        raise UsageError(f"{path}: holds no {' or '.join(suffixes)} file. Add your texts there.")
    return found
