"""The organiser's texts, from which a golden's prompts are cut."""

from collections.abc import Sequence
from pathlib import Path

from mlx_referee.errors import UsageError
from mlx_referee.formats.text import read_text, tidy

MAX_TOTAL_BYTES = 32 << 20
SUFFIXES = (".txt", ".md")


def read_texts(paths: Sequence[Path]) -> dict[str, str]:
    """Each named file, and each text file in a named folder, by its name without the suffix."""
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
