"""Records the target's continuations, and checks that a set of them can serve a challenge."""

import json
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlx_referee.contest.tracks.track import GoldenOptions, RunContext
from mlx_referee.errors import DocumentError, UsageError
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.conversations import Conversation, DraftGolden
from mlx_referee.formats.documents import check_size, read_document
from mlx_referee.formats.golden import case_name
from mlx_referee.formats.private import TEXT_BYTES, DraftBundle
from mlx_referee.formats.records import Records
from mlx_referee.formats.text import runs_of
from mlx_referee.formats.types import Mode
from mlx_referee.measure.runtime import LOAD_WORK, PREFILL_TOKEN_WORK, load_runtime
from mlx_referee.measure.tokenizer import open_tokenizer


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


_ID_BYTES = 7


def make_golden(context: RunContext, order: GoldenOptions) -> DraftGolden:
    rules, prompts = context.challenge.draft, dict[str, Tokens]()
    context.progress.stage("Tokenizing the conversations")
    with open_tokenizer(context) as tokenizer:
        encoded = tokenizer.converse([json.loads(text) for text in order.texts.values()])
        stop = tokenizer.stop_tokens()
    for name, prompt in zip(order.texts, encoded, strict=True):
        if len(prompt) <= rules.prompt_tokens:
            prompts[case_name(name, prompts)] = tuple(prompt)
        else:
            limit = f"draft.prompt_tokens is {rules.prompt_tokens}"
            context.progress.warn(f"{name!a} is skipped: it has {len(prompt)} tokens, and {limit}.")
    if len(prompts) < 2:
        raise UsageError(f"An interval needs 2 conversations, and {len(prompts)} fit. Add more.")
    _refuse_overlap(list(prompts), [(prompt, ()) for prompt in prompts.values()])  # before the work
    # Each reply may run to its full length, and a bundle also spells out every token.
    tokens = sum(len(prompt) + rules.continuation_tokens for prompt in prompts.values())
    check_size(DraftGolden, tokens * (_ID_BYTES + (TEXT_BYTES if order.hidden else 0)))
    answers = continue_prompts(context, list(prompts.values()), rules.continuation_tokens, stop)
    _refuse_overlap(list(prompts), list(zip(prompts.values(), answers, strict=True)))
    cases = tuple(
        Conversation(name=name, prompt_tokens=prompts[name], continuation_tokens=answer)
        for name, answer in zip(prompts, answers, strict=True)
    )
    return DraftGolden(
        model_sha256=context.model_sha256, device=context.machine.device, cases=cases
    )


def plan_hidden(challenge: Challenge, texts: Mapping[str, str], cases: int | None) -> GoldenOptions:
    texts = dict(list(texts.items())[:cases])
    if len(texts) < 2:
        raise UsageError("An interval needs 2 conversations. Add more, or raise --cases.")
    return GoldenOptions(texts, len(texts), min_prompts=2, hidden=True)


def continue_prompts(
    context: RunContext, prompts: Sequence[Sequence[int]], max_tokens: int, stop: Collection[int]
) -> list[Tokens]:
    """Return each prompt's greedy continuation, with its stop token."""
    work = sum(len(prompt) * PREFILL_TOKEN_WORK + max_tokens for prompt in prompts)
    context.progress.stage(f"Running the target on {len(prompts)} prompts", LOAD_WORK + work)
    continuations = []
    with load_runtime(context, context.baseline) as runtime:
        for prompt in prompts:
            continuations.append(runtime.continue_greedily(prompt, max_tokens, stop).tokens)
            context.progress.advance(len(prompt) * PREFILL_TOKEN_WORK + max_tokens)
    return continuations


def _refuse_overlap(names: Sequence[str], cases: Sequence[tuple[Tokens, Tokens]]) -> None:
    if found := first_overlap(cases):
        raise UsageError(
            f"Conversations {names[found[0]]} and {names[found[1]]} overlap: a request for the"
            " first would give away the answer of the second. Remove one."
        )
