"""The texts that a challenge has published: keeping them, and keeping hidden ones apart."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import count, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mlx_referee.errors import UsageError
from mlx_referee.formats.input_warnings import warn
from mlx_referee.interrupts import uninterrupted
from mlx_referee.storage.files import write_atomically

SHARED_WORDS = 20
"""A hidden text that shares this many words in a row with a public one is not hidden."""
MOST_SHARED = 0.8
"""Up to this share of a text may be a passage such as a licence. With more, it is a copy."""
_SHOWN_CHARACTERS = 160
_MIXER = 0x5851F42D4C957F2D
"""A large odd number, which makes a run's hash depend on the order of its words."""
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


Span = tuple[int, int]
Runs = NDArray[np.int64]


def without_published(
    hidden: Mapping[str, str], public: Iterable[str], where: str
) -> dict[str, str]:
    """Cut out and show the passages that are public. Refuse a text that has little else."""
    known, kept = _all_runs(map(_runs, public)), dict(hidden)
    for name, text in hidden.items():
        if not (spans := _spans(text, _among(_runs(text), known))):
            continue
        if _is_a_copy(text, spans):
            raise UsageError(f"The text {name!a} overlaps {where}. Use unpublished texts.")
        warn(f"{_left_out(name, text, spans)} also in {where}, from {_start(text, spans)}")
        kept[name] = _cut(text, spans)
    return kept


def without_shared(texts: Mapping[str, str]) -> dict[str, str]:
    """Cut out the passages that several texts have, as books have a licence. A copy stays whole."""
    if len(set(texts.values())) < 2:
        return dict(texts)
    runs = {text: _runs(text) for text in texts.values()}
    every, counts = np.unique(_all_runs(map(np.unique, runs.values())), return_counts=True)
    shared, kept = every[counts > 1], dict(texts)
    spans = {text: _spans(text, _among(own, shared)) for text, own in runs.items()}
    copies = {text for text in runs if spans[text] and _is_a_copy(text, spans[text])}
    for name, text in texts.items():
        if spans[text] and text not in copies:
            # What a copy keeps may become hidden data, which no message quotes.
            start = "." if copies else f", from {_start(text, spans[text])}"
            warn(f"{_left_out(name, text, spans[text])} also in another of these texts{start}")
            kept[name] = _cut(text, spans[text])
    return kept


def refuse_overlap(hidden: Mapping[str, str], public: Iterable[str], where: str) -> None:
    known = _all_runs(map(_runs, public))
    for name, text in hidden.items():
        if spans := _spans(text, _among(_runs(text), known)):
            raise UsageError(
                f"The text {name!a} overlaps {where}, from {_start(text, spans)} Remove that"
                " passage, or use unpublished texts."
            )


def _runs(text: str) -> Runs:
    """Hash each run of words, whatever their case and punctuation."""
    words = np.fromiter((hash(word[0].casefold()) for word in _WORD.finditer(text)), np.int64)
    runs = np.zeros(max(len(words) - SHARED_WORDS + 1, 0), np.int64)
    for offset in range(SHARED_WORDS):
        runs *= _MIXER
        runs += words[offset : offset + len(runs)]
    return runs


def _all_runs(each: Iterable[Runs]) -> Runs:
    return np.sort(np.concatenate([np.empty(0, np.int64), *each]))


def _among(runs: Runs, known: Runs) -> list[int]:
    """Return the places of the runs that are in `known`, which is sorted."""
    found = np.searchsorted(known, runs, "right") > np.searchsorted(known, runs, "left")
    return [int(place) for place in np.flatnonzero(found)]


def _spans(text: str, firsts: Sequence[int]) -> list[Span]:
    """Return the characters that these runs cover, with the short gaps that a book's name makes."""
    passages: list[list[int]] = []
    for first in firsts:
        if not passages or first - passages[-1][1] > SHARED_WORDS:
            passages.append([first, first])
        passages[-1][1] = first + SHARED_WORDS
    if not passages:
        return []
    starts = np.fromiter((word.start() for word in _WORD.finditer(text)), np.int64)
    edges = np.append(starts, len(text))
    return [(int(edges[first]), int(edges[end])) for first, end in passages]


def _is_a_copy(text: str, spans: Sequence[Span]) -> bool:
    return sum(end - start for start, end in spans) > MOST_SHARED * len(text)


def _cut(text: str, spans: Sequence[Span]) -> str:
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    parts = (text[start:end].strip() for start, end in zip(edges[::2], edges[1::2], strict=True))
    return "\n\n".join(filter(None, parts))


def _left_out(name: str, text: str, spans: Sequence[Span]) -> str:
    words = sum(len(_WORD.findall(text, start, end)) for start, end in spans)
    return f"Left out {words:,} words of the text {name!a} that are"


def _start(text: str, spans: Sequence[Span]) -> str:
    """Quote the start of the first passage, as far as its first run of words goes."""
    start, end = spans[0]
    words = list(islice(_WORD.finditer(text, start, end), SHARED_WORDS))
    return f'"{" ".join(text[start : words[-1].end()].split())[:_SHOWN_CHARACTERS]} ...".'
