"""Searches a submission's names and text for leads that the reviewer should follow."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from mlx_referee.contest.tracks.review.files import File
from mlx_referee.formats.review import FindingCode
from mlx_referee.formats.types import Part
from mlx_referee.storage.files import read_file_up_to

MAX_FILE_BYTES, MAX_TOTAL_BYTES = 1 << 18, 1 << 24
MAX_HINTS = 10
"""Of each code."""
_PATTERNS = {
    FindingCode.EVALUATION_SPLIT: r"split\W{1,6}(?:test|val|dev)|\[\W(?:test|validation)\W\]"
    r"|\b(?:test|validation)[\w-]{0,40}\.(?:jsonl?|parquet|csv|arrow)",
    FindingCode.BENCHMARK: r"\b(?:mt.?bench|spec.?bench|humaneval|gsm8k|mmlu|mbpp|alpaca.?eval"
    r"|lm.eval)",
    FindingCode.SPECIALIST_NAME: r"(?<![a-z])(?:eagle|medusa|hydra|hass|glide|fastdraft|mtp)"
    r"(?![a-z])",
    FindingCode.NETWORK_CODE: r"\b(?:urlopen|requests\.(?:get|post)|httpx|http\.client"
    r"|create_connection|curl|wget|snapshot_download|hf_hub_download)\b|\.connect\(",
    FindingCode.DYNAMIC_CODE: r"(?<![\w.])(?:exec|eval)\(|\b(?:marshal|pickle)\.load"
    r"|b(?:32|64|85)decode",
}
_ONLY_IF_SERVED = (FindingCode.NETWORK_CODE, FindingCode.DYNAMIC_CODE)


class Hint(Part, frozen=True, kw_only=True):
    """A lead for the reviewer, which decides nothing. With no `line`, it is the name or kind."""

    sign: FindingCode
    file: str
    line: int | None


def find_hints(
    files: Iterable[File], paths: Mapping[str, Path], dataset: str | None
) -> tuple[Hint, ...]:
    patterns = dict(_PATTERNS)
    if dataset:
        patterns[FindingCode.PINNED_DATASET] = re.escape(dataset)
    wanted = {sign: re.compile(pattern, re.IGNORECASE) for sign, pattern in patterns.items()}
    hints: dict[FindingCode, list[Hint]] = {sign: [] for sign in wanted}
    room = MAX_TOTAL_BYTES
    for file in sorted(files, key=lambda file: file.size):  # code is small, and data is not
        content = b""
        if file.kind == "text" and room > 0:
            room -= len(content := read_file_up_to(paths[file.name], MAX_FILE_BYTES))
        for hint in _hints_in(file, content.decode(errors="replace"), wanted):
            hints[hint.sign].append(hint)
    return tuple(hint for found in hints.values() for hint in found[:MAX_HINTS])


def _hints_in(
    file: File, text: str, wanted: Mapping[FindingCode, re.Pattern[str]]
) -> Iterator[Hint]:
    for sign, pattern in wanted.items():
        if sign in _ONLY_IF_SERVED and file.in_trajectory:
            continue
        if match := pattern.search(text):
            yield Hint(sign=sign, file=file.name, line=text.count("\n", 0, match.start()) + 1)
        elif pattern.search(file.name) or (
            sign is FindingCode.DYNAMIC_CODE and file.kind == "program"
        ):
            yield Hint(sign=sign, file=file.name, line=None)
