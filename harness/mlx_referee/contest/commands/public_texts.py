"""The texts that a challenge has published: keeping them, and keeping hidden ones apart."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path

from mlx_referee.errors import UsageError
from mlx_referee.formats.text import runs_of
from mlx_referee.interrupts import uninterrupted
from mlx_referee.storage.files import write_atomically

SHARED_WORDS = 20
"""A hidden text that shares this many words in a row with a public one is not hidden."""
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
"""In Thai, Japanese and Chinese, which have no spaces, each character counts as a word."""


def write_texts(texts: Mapping[str, str], place: Path) -> None:
    """Write texts as a folder of files, or conversations as one file, in their order."""
    if place.suffix:
        rows = ({"id": name, "messages": json.loads(text)} for name, text in texts.items())
        write_atomically(place, "".join(f"{json.dumps(row)}\n" for row in rows).encode())
        return
    # A folder is read in the order of its names. Where that differs, each text gets a subfolder.
    names = [f"{name.lstrip('.')}.txt" for name in texts]
    in_order = names == sorted(names) and len({name.casefold() for name in names}) == len(names)
    for number, (name, text) in enumerate(zip(names, texts.values(), strict=True), start=1):
        folder = place if in_order else place / f"{number:06}"
        write_atomically(folder / name, f"{text}\n".encode())


def keep_texts(texts: Mapping[str, str], place: Path) -> Path | None:
    """Put the texts in `place`, and return where its earlier ones went."""
    names = (f"{place.stem}.before{f'-{n}' if n > 1 else ''}{place.suffix}" for n in count(1))
    before = next(path for path in map(place.with_name, names) if not path.exists())
    with uninterrupted():
        moved = place.rename(before) if place.exists() else None
        write_texts(texts, place)
    return moved


def published_places(place: Path) -> list[Path]:
    """List the public texts' place, and those of the texts that were public before."""
    return sorted(place.parent.glob(f"{place.stem}.before*")) + ([place] if place.exists() else [])


def refuse_overlap(hidden: Mapping[str, str], public: Iterable[str], where: str) -> None:
    known = {run for text in public for run in _runs(text)}
    for name, text in hidden.items():
        if not known.isdisjoint(_runs(text)):
            raise UsageError(f"The text {name!a} overlaps {where}. Use unpublished texts.")


def _runs(text: str) -> Iterable[tuple[str, ...]]:
    """Yield runs of words, whatever their case and punctuation."""
    return runs_of(_WORD.findall(text.casefold()), SHARED_WORDS)
