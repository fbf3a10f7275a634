"""The texts that a challenge has published: keeping them, and keeping hidden ones apart."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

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

RunHashes = NDArray[np.int64]
"""A hash for each run of `SHARED_WORDS` words."""


class _TextRange(NamedTuple):
    """A passage of a text, in characters or in words. `end` is the first place after it."""

    start: int
    end: int


def write_texts(texts: Mapping[str, str], place: Path) -> None:
    """Write texts as a folder of files, or conversations as one file, in their order."""
    if place.suffix:
        _write_conversations(texts, place)
        return
    # A folder is read in the order of its names. Where that differs, each text gets a subfolder.
    names = [f"{name.lstrip('.')}.txt" for name in texts]
    distinct = len({name.casefold() for name in names}) == len(names)
    in_order = distinct and names == sorted(names)
    for index, text in enumerate(texts.values()):
        folder = place if in_order else place / f"{index + 1:06}"
        write_atomically(folder / names[index], f"{text}\n".encode())


def _write_conversations(conversations: Mapping[str, str], path: Path) -> None:
    lines = []
    for name, messages in conversations.items():
        row = {"id": name, "messages": json.loads(messages)}
        lines.append(f"{json.dumps(row)}\n")
    write_atomically(path, "".join(lines).encode())


def keep_texts(texts: Mapping[str, str], place: Path) -> Path | None:
    """Put the texts in `place`, and return where its earlier ones went."""
    before = place.with_name(f"{place.stem}.before{place.suffix}")
    number = 1
    while before.exists():
        number += 1
        before = place.with_name(f"{place.stem}.before-{number}{place.suffix}")
    with uninterrupted():
        moved = place.rename(before) if place.exists() else None
        write_texts(texts, place)
    return moved


def published_places(place: Path) -> list[Path]:
    """List the public texts' place, and those of the texts that were public before."""
    places = sorted(place.parent.glob(f"{place.stem}.before*"))
    if place.exists():
        places.append(place)
    return places


def without_published(
    hidden: Mapping[str, str], public: Iterable[str], where: str
) -> dict[str, str]:
    """Cut out and show the passages that are public. Refuse a text that has little else."""
    known = _sorted_together(_hash_runs(text) for text in public)
    kept = dict(hidden)
    for name, text in hidden.items():
        passages = _known_passages(text, _hash_runs(text), known)
        if not passages:
            continue
        if _is_a_copy(text, passages):
            raise UsageError(f"The text {name!a} overlaps {where}. Use unpublished texts.")
        warn(f"{_left_out(name, text, passages)} also in {where}, from {_quote(text, passages)}")
        kept[name] = _cut(text, passages)
    return kept


def without_shared(texts: Mapping[str, str]) -> dict[str, str]:
    """Cut out the passages that several texts have, as books have a licence. A copy stays whole."""
    kept = dict(texts)
    distinct = set(texts.values())
    if len(distinct) < 2:
        return kept
    runs_by_text = {text: _hash_runs(text) for text in distinct}
    once_for_each_text = _sorted_together(np.unique(runs) for runs in runs_by_text.values())
    hashes, text_counts = np.unique(once_for_each_text, return_counts=True)
    shared = hashes[text_counts > 1]
    shared_by_text = {text: _known_passages(text, runs_by_text[text], shared) for text in distinct}
    copies = {text for text in distinct if _is_a_copy(text, shared_by_text[text])}
    for name, text in texts.items():
        passages = shared_by_text[text]
        if not passages or text in copies:
            continue
        # What a copy keeps may become hidden data, which no message quotes.
        ending = "." if copies else f", from {_quote(text, passages)}"
        warn(f"{_left_out(name, text, passages)} also in another of these texts{ending}")
        kept[name] = _cut(text, passages)
    return kept


def refuse_overlap(hidden: Mapping[str, str], public: Iterable[str], where: str) -> None:
    known = _sorted_together(_hash_runs(text) for text in public)
    if len(known) == 0:  # hashing the hidden texts would be work for nothing
        return
    for name, text in hidden.items():
        if passages := _known_passages(text, _hash_runs(text), known):
            raise UsageError(
                f"The text {name!a} overlaps {where}, from {_quote(text, passages)} Remove that"
                " passage, or use unpublished texts."
            )


def _hash_runs(text: str) -> RunHashes:
    """Hash each run of words, whatever their case and punctuation."""
    words = np.fromiter((hash(word.group().casefold()) for word in _WORD.finditer(text)), np.int64)
    runs = np.zeros(max(len(words) - SHARED_WORDS + 1, 0), np.int64)
    for offset in range(SHARED_WORDS):
        runs *= _MIXER
        runs += words[offset : offset + len(runs)]
    return runs


def _sorted_together(each: Iterable[RunHashes]) -> RunHashes:
    return np.sort(np.concatenate([np.empty(0, np.int64), *each]))


def _known_passages(text: str, runs: RunHashes, known: RunHashes) -> list[_TextRange]:
    """Return the characters that the text's runs cover, if they are in `known`, which is sorted."""
    is_known = np.searchsorted(known, runs, "right") > np.searchsorted(known, runs, "left")
    in_words = _join_runs(np.flatnonzero(is_known).tolist())
    if not in_words:
        return []
    word_starts = np.fromiter((word.start() for word in _WORD.finditer(text)), np.int64)
    edges = np.append(word_starts, len(text))
    return [_TextRange(int(edges[words.start]), int(edges[words.end])) for words in in_words]


def _join_runs(first_words: Sequence[int]) -> list[_TextRange]:
    """Join the runs that start at these words, across the short gaps that a book's name makes."""
    passages: list[_TextRange] = []
    for first in first_words:
        start = first
        if passages and first - passages[-1].end <= SHARED_WORDS:
            start = passages.pop().start
        passages.append(_TextRange(start, first + SHARED_WORDS))
    return passages


def _is_a_copy(text: str, passages: Sequence[_TextRange]) -> bool:
    return sum(passage.end - passage.start for passage in passages) > MOST_SHARED * len(text)


def _cut(text: str, passages: Sequence[_TextRange]) -> str:
    """Return the text without these passages. What is left of it is joined by blank lines."""
    parts = []
    place = 0
    for passage in passages:
        parts.append(text[place : passage.start].strip())
        place = passage.end
    parts.append(text[place:].strip())
    return "\n\n".join(part for part in parts if part)


def _left_out(name: str, text: str, passages: Sequence[_TextRange]) -> str:
    words = sum(len(_WORD.findall(text, passage.start, passage.end)) for passage in passages)
    return f"Left out {words:,} words of the text {name!a} that are"


def _quote(text: str, passages: Sequence[_TextRange]) -> str:
    """Quote the start of the first passage, as far as its first run of words goes."""
    passage = passages[0]
    words = list(islice(_WORD.finditer(text, passage.start, passage.end), SHARED_WORDS))
    first_run = text[passage.start : words[-1].end()]
    on_one_line = " ".join(first_run.split())
    return f'"{on_one_line[:_SHOWN_CHARACTERS]} ...".'
