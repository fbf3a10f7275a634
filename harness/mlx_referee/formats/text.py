"""Reads text as people save it, and makes a stranger's text safe to show."""

import codecs
import re
import unicodedata
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from mlx_referee.errors import UsageError
from mlx_referee.formats.input_warnings import warn
from mlx_referee.storage.files import read_file_up_to

T = TypeVar("T")
MAX_DETAIL_CHARACTERS = 6000
LFS_POINTER = b"version https://git-lfs.github.com/spec/"
"""How the stand-in begins that git leaves for a large file which it has not fetched."""
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_SAVE_AS_UTF_8 = "Check the text there, and save the file as UTF-8."
_OR_NAME_THE_ENCODING = (
    " If you name the file on the command line and it has no byte-order mark, you can instead give"
    " its encoding, as in --encoding cp1251."
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
"""Half of a character, which UTF-7 and the escape codecs let through."""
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
    """Read texts, conversations or questions, which `--encoding` may say are not UTF-8."""
    remedy = _SAVE_AS_UTF_8 + _OR_NAME_THE_ENCODING
    return _read(path, max_bytes, encoding=encoding or "utf-8", remedy=remedy)


def read_unicode(path: Path, max_bytes: int) -> str:
    """Read a file that no `--encoding` applies to, such as challenge.toml."""
    return _read(path, max_bytes, encoding="utf-8", remedy=_SAVE_AS_UTF_8)


def _read(path: Path, max_bytes: int, *, encoding: str, remedy: str) -> str:
    """Decode a file strictly, with `\\n` line ends. A byte-order mark overrules `encoding`."""
    content = read_bytes(path, max_bytes)
    marked = (codec for mark, codec in _BYTE_ORDER_MARKS.items() if content.startswith(mark))
    codec = next(marked, encoding)
    try:
        "".encode(codec, "replace")  # a codec that is not for files, such as idna, refuses this
        text = content.decode(codec)
    except UnicodeDecodeError as error:
        line = _last_line(content[: error.start].decode(codec, "replace"))
        raise UsageError(f"{path}: line {line}: is not {codec} text. {remedy}") from None
    except (LookupError, ValueError):
        raise UsageError(
            f"--encoding {codec}: is not a known encoding. Name one such as cp1251 or shift_jis."
        ) from None
    if half := _SURROGATE.search(text):
        line = _last_line(text[: half.start()])
        raise UsageError(f"{path}: line {line}: is not {codec} text. {remedy}")
    if "\0" in text:
        line = _last_line(text[: text.index("\0")])
        raise UsageError(f"{path}: line {line}: has a NUL byte, so it is not plain text. {remedy}")
    return _with_plain_line_ends(text.lstrip("\ufeff"))


def _with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _last_line(text: str) -> int:
    return _with_plain_line_ends(text).count("\n") + 1


def neutralise(text: str, limit: int = MAX_DETAIL_CHARACTERS) -> str:
    """Bound a text, and disarm terminal escapes and workflow commands in it."""
    if len(text) > limit:
        text = f"{text[: limit // 3]}\n[...]\n{text[-(limit // 2) :]}"
    text = _COLOUR.sub("", text).replace("\t", " ")
    text = "".join("?" if _is_unsafe(character) else character for character in text)
    # The Actions runner obeys `::name::` at the start of a line and `##[name]` anywhere in it.
    text = re.sub(r"(?m)^(\s*):(?=:)", r"\1;", text)
    text = text.replace("##[", "#?[")
    return text.strip("\n")


def _is_unsafe(character: str) -> bool:
    """Say whether it is a control character, or breaks a line in another way than `\\n` does."""
    return character != "\n" and unicodedata.category(character).startswith(("C", "Zl", "Zp"))


def tidy(text: str) -> str:
    """Remove the differences that an editor or a spreadsheet adds and nobody sees."""
    lines = unicodedata.normalize("NFC", text).strip().replace("\r\n", "\n").split("\n")
    return "\n".join(line.replace("\xa0", " ").rstrip() for line in lines)


def runs_of(items: Sequence[T], length: int) -> Iterator[tuple[T, ...]]:
    """Yield every stretch of `length` neighbours."""
    shifted = [items[offset:] for offset in range(length)]
    return zip(*shifted, strict=False)


def read_texts(paths: Sequence[Path], encoding: str | None = None) -> dict[str, str]:
    """Read each named file, and each text file in a named folder, by its stem."""
    texts: dict[str, str] = {}
    total = 0
    files = (file for given in paths for file in files_at(given, SUFFIXES))
    for path in files:
        text = tidy(read_text(path, MAX_TOTAL_BYTES, encoding))
        if path.suffix.lower() in (".json", ".jsonl", ".csv", ".html", ".rtf"):
            warn(f"{path}: is read as plain text, with its markup. For prose, save it as .txt.")
        if not text:
            warn(f"{path}: is empty. Fill it, or remove it.")
        total += len(text.encode())
        if total > MAX_TOTAL_BYTES:
            raise UsageError(f"The texts are over {MAX_TOTAL_BYTES:,} bytes in all. Use fewer.")
        texts[unused_name(path.stem, taken=texts, number=len(texts))] = text
    return texts


def unused_name(wanted: str, taken: Container[str], number: int) -> str:
    while wanted in taken:
        wanted = f"{wanted}-{number}"
    return wanted


def files_at(path: Path, suffixes: Sequence[str]) -> list[Path]:
    """Return a file itself, or each file with such a suffix under a folder, unless it is hidden."""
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
