"""Which conversations a run replays, and whether a set of them can serve a challenge."""

from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlx_referee.errors import DocumentError
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.conversations import Conversation, DraftGolden
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.private import DraftBundle
from mlx_referee.formats.records import Records
from mlx_referee.formats.text import runs_of
from mlx_referee.formats.types import Mode


def read_golden(path: Path) -> DraftGolden:
    if not path.exists():
        raise DocumentError(path, "not found. Make it with `referee golden`.")
    return read_document(DraftGolden, path)


def chosen(challenge: Challenge, golden: DraftGolden, mode: Mode) -> Sequence[Conversation]:
    return golden.cases[: challenge.draft.quick_conversations if mode == "quick" else None]


def fit_lengths(challenge: Challenge, context_tokens: int) -> dict[str, dict[str, Any]]:
    longest = min(challenge.draft.continuation_tokens, context_tokens // 3)
    prompt = min(challenge.draft.prompt_tokens, context_tokens - longest)
    return {"draft": {"prompt_tokens": prompt, "continuation_tokens": longest}}


def coverage_faults(records: Records, public: DraftGolden, bundle: DraftBundle | None) -> list[str]:
    setup, replay = records.setup, records.benchmark.replay if records.benchmark else None
    golden = (bundle.golden if bundle else None) if setup.hidden else public
    if golden is None or replay is None:
        return []
    cases, sums = chosen(setup.challenge, golden, setup.mode), replay.tokens_over_steps
    whole = (sums.count, sums.x) == (len(cases), sum(len(c.continuation_tokens) for c in cases))
    return [] if whole else ["The replay did not cover every conversation."]


def data_faults(challenge: Challenge, public: DraftGolden, bundle: DraftBundle | None) -> list[str]:
    cases, others = (bundle.golden.cases, public.cases) if bundle else (public.cases, ())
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


Tokens = tuple[int, ...]
QUOTED_TOKENS = 32
"""A prompt that holds this many tokens in a row from another's continuation quotes it."""


def first_overlap(cases: Sequence[tuple[Tokens, Tokens]]) -> tuple[int, int] | None:
    """Find a prompt that gives away another's continuation, and return both their places."""
    whole = sorted((prompt + rest, number) for number, (prompt, rest) in enumerate(cases))
    for number, (prompt, _) in enumerate(cases):
        at = bisect_left(whole, (prompt,))
        for tokens, other in whole[at : at + 2]:
            if other != number and tokens[: len(prompt)] == prompt:
                return other, number
    answers: dict[int, int] = {}
    for number, (prompt, rest) in enumerate(cases):
        answers |= dict.fromkeys(_stretches(rest) - _stretches(prompt), number)
    for number, (prompt, _) in enumerate(cases):
        if quoted := answers.keys() & _stretches(prompt):
            return number, answers[min(quoted)]
    return None


def _stretches(tokens: Tokens) -> set[int]:
    return set(map(hash, runs_of(tokens, QUOTED_TOKENS)))
