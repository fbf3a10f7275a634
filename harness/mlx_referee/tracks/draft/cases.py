"""Which conversations a run replays, and whether a set of them can serve a challenge."""

from collections.abc import Sequence
from pathlib import Path

from mlx_referee.errors import DocumentError
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.conversations import Conversation, DraftGolden
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.private import DraftBundle
from mlx_referee.formats.records import Records
from mlx_referee.formats.types import Mode
from mlx_referee.tracks.draft.overlap import first_overlap


def read_golden(path: Path) -> DraftGolden:
    if not path.exists():
        raise DocumentError(path, "not found. Make it with `referee golden`.")
    return read_document(DraftGolden, path)


def chosen(challenge: Challenge, golden: DraftGolden, mode: Mode) -> Sequence[Conversation]:
    return golden.cases[: challenge.draft.quick_conversations if mode == "quick" else None]


def describe(golden: DraftGolden) -> str:
    tokens = sum(len(case.continuation_tokens) for case in golden.cases)
    return f"{len(golden.cases):,} conversations with {tokens:,} tokens to draft"


def golden_faults(challenge: Challenge, golden: DraftGolden) -> list[str]:
    return _faults(challenge, golden.cases, ())


def bundle_faults(challenge: Challenge, bundle: DraftBundle, public: DraftGolden) -> list[str]:
    return _faults(challenge, bundle.golden.cases, public.cases)


def coverage_faults(records: Records, public: DraftGolden, bundle: DraftBundle | None) -> list[str]:
    setup, replay = records.setup, records.benchmark.replay if records.benchmark else None
    golden = (bundle.golden if bundle else None) if setup.hidden else public
    if golden is None or replay is None:
        return []
    cases, sums = chosen(setup.challenge, golden, setup.mode), replay.tokens_over_steps
    whole = (sums.count, sums.x) == (len(cases), sum(len(c.continuation_tokens) for c in cases))
    return [] if whole else ["The replay did not cover every conversation."]


def _faults(
    challenge: Challenge, cases: Sequence[Conversation], others: Sequence[Conversation]
) -> list[str]:
    faults = [
        f"cases: one has more {key} than draft.{key} allows."
        for key in ("prompt_tokens", "continuation_tokens")
        if max(len(getattr(case, key)) for case in cases) > getattr(challenge.draft, key)
    ]
    pairs = [(case.prompt_tokens, case.continuation_tokens) for case in (*cases, *others)]
    if found := first_overlap(pairs):
        first, second = (f"cases[{n}]" if n < len(cases) else "a public case" for n in found)
        faults.append(f"{first} gives away the answer of {second}.")
    return faults
