"""Searches a submission's names and text for leads that the reviewer should follow."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from mlx_referee.contest.tracks.review.files import File, Observation
from mlx_referee.formats.review import FindingCode
from mlx_referee.storage.files import read_file_up_to

MAX_FILE_BYTES = 1 << 18
MAX_TOTAL_BYTES = 1 << 24
MAX_HINTS_OF_A_CODE = 10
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


def find_hints(
    files: Iterable[File], paths: Mapping[str, Path], dataset: str | None
) -> tuple[Observation, ...]:
    """Find leads, which decide nothing. One with no `line` is in a file's name or its kind."""
    sources = dict(_PATTERNS)
    if dataset:
        sources[FindingCode.PINNED_DATASET] = re.escape(dataset)
    patterns = {sign: re.compile(source, re.IGNORECASE) for sign, source in sources.items()}

    by_code: dict[FindingCode, list[Observation]] = {sign: [] for sign in patterns}
    room = MAX_TOTAL_BYTES
    for file in sorted(files, key=lambda file: file.size):  # code is small, and data is not
        content = b""
        if file.kind == "text" and room > 0:
            content = read_file_up_to(paths[file.name], MAX_FILE_BYTES)
            room -= len(content)
        for hint in _hints_in(file, content.decode(errors="replace"), patterns):
            by_code[hint.sign].append(hint)

    kept = []
    for hints in by_code.values():
        kept.extend(hints[:MAX_HINTS_OF_A_CODE])
    return tuple(kept)


def _hints_in(
    file: File, text: str, patterns: Mapping[FindingCode, re.Pattern[str]]
) -> Iterator[Observation]:
    for sign, pattern in patterns.items():
        if sign in _ONLY_IF_SERVED and file.in_trajectory:
            continue
        is_compiled_code = sign is FindingCode.DYNAMIC_CODE and file.kind == "program"
        if match := pattern.search(text):
            line = text.count("\n", 0, match.start()) + 1
            yield Observation(sign, file.name, line=line)
        elif pattern.search(file.name) or is_compiled_code:
            yield Observation(sign, file.name)
