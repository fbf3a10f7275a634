"""Gathers the facts about one submission, for the run folder's private half. Needs no secret."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlx_referee.contest.tracks.draft.review.behaviour import Behaviour, Pair, make_pairs, observe
from mlx_referee.contest.tracks.draft.review.inventory import Inventory, take_inventory
from mlx_referee.contest.tracks.draft.review.lineage import Lineage
from mlx_referee.contest.tracks.draft.review.scan.held_out import Exchange, HeldOut, Passage
from mlx_referee.contest.tracks.review.files import File
from mlx_referee.contest.tracks.track import RunContext
from mlx_referee.formats.conversations import Conversation
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.review import FindingCode
from mlx_referee.formats.submission import FILE_NAME, Submission
from mlx_referee.formats.types import Part
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.tokenizer import Tokenizer, open_tokenizer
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
    patterns = {
        **_PATTERNS,
        **({FindingCode.PINNED_DATASET: re.escape(dataset)} if dataset else {}),
    }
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


class Facts(Part, frozen=True, kw_only=True):
    """`held_out_missing` is true if the challenge pins a held-out set that was not given."""

    declared: Submission
    inventory: Inventory
    hints: tuple[Hint, ...]
    lineage: Lineage
    behaviour: Behaviour
    held_out_missing: bool


@dataclass(frozen=True)
class Probe:
    """What a submission is searched for and tried on. None of it depends on the submission."""

    held_out: HeldOut
    public: Sequence[Conversation]
    pairs: Sequence[Pair]


def make_probe(
    context: RunContext, hidden: Sequence[Conversation], public: Sequence[Conversation]
) -> Probe:
    if not hidden:
        return Probe(HeldOut([], []), public, [])
    context.progress.stage("Indexing the held-out conversations")
    with open_tokenizer(context) as tokenizer:
        held_out = HeldOut(_spell(hidden, tokenizer), _spell(public, tokenizer))
        stop = tokenizer.stop_tokens()
    return Probe(held_out, public, make_pairs(context, hidden, public, stop))


def _spell(cases: Sequence[Conversation], tokenizer: Tokenizer) -> list[Exchange]:
    exchanges = []
    for case in cases:
        sides = case.prompt_tokens, case.continuation_tokens
        exchanges.append(Exchange(*map(Passage, sides, tokenizer.decode(sides))))
    return exchanges


def read_declaration(code: Path) -> Submission:
    path = code / FILE_NAME
    return read_document(Submission, path) if path.exists() else Submission()


def gather_facts(
    context: RunContext,
    candidate: Engine,
    paths: Mapping[str, Path],
    declared: Submission,
    lineage: Lineage,
    probe: Probe,
) -> Facts:
    challenge = context.challenge
    inventory = take_inventory(paths, probe.held_out, challenge.review, context.progress)
    bundled = {file.name: paths[file.name] for file in inventory.files if file.bundled}
    return Facts(
        declared=declared,
        inventory=inventory,
        hints=find_hints(inventory.files, paths, challenge.review.dataset),
        lineage=lineage,
        behaviour=observe(context, candidate, bundled, probe.public, probe.pairs),
        held_out_missing=not probe.held_out.count and challenge.private.sha256 is not None,
    )
