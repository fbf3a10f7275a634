"""Records the target's continuations, and checks that a set of them can serve a challenge."""

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.draft.totals import figures_of
from mlx_referee.contest.tracks.track import RecordingPlan
from mlx_referee.errors import DocumentError, UsageError
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.conversations import Conversation, DraftGolden
from mlx_referee.formats.documents import check_size, read_document
from mlx_referee.formats.golden import case_name
from mlx_referee.formats.input_warnings import left_out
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
    setup = records.setup
    found = figures_of(setup.challenge.draft, records)
    golden = (bundle.golden if bundle else None) if setup.hidden else public
    if golden is None or found is None:
        return []
    cases = chosen(setup.challenge, golden, setup.mode)
    tokens = sum(len(case.continuation_tokens) for case in cases)
    whole = (found.conversations, found.tokens) == (len(cases), tokens)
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
    return next(_overlaps(cases), None)


def without_overlaps(
    cases: Mapping[str, tuple[Tokens, Tokens]], public: Sequence[tuple[Tokens, Tokens]]
) -> list[str]:
    """Name the cases that can stay. Of two that overlap, a public or else the earlier one does."""
    names = list(cases)
    while True:
        dropped = set[int]()
        for pair in _overlaps([*public, *(cases[name] for name in names)]):
            if max(pair) >= len(public) and dropped.isdisjoint(pair):
                dropped.add(max(pair))
        if not dropped:
            return names
        names = [name for n, name in enumerate(names, start=len(public)) if n not in dropped]


def _overlaps(cases: Sequence[tuple[Tokens, Tokens]]) -> Iterator[tuple[int, int]]:
    whole = sorted((prompt + rest, number) for number, (prompt, rest) in enumerate(cases))
    for number, (prompt, _) in enumerate(cases):
        at = bisect_left(whole, (prompt,))
        for tokens, other in whole[at : at + 2]:
            if other != number and tokens[: len(prompt)] == prompt:
                yield other, number
    answers: dict[int, int] = {}
    for number, (prompt, rest) in enumerate(cases):
        answers |= dict.fromkeys(_stretches(rest) - _stretches(prompt), number)
    for number, (prompt, _) in enumerate(cases):
        if quoted := answers.keys() & _stretches(prompt):
            yield number, answers[min(quoted)]


def _stretches(tokens: Tokens) -> set[int]:
    return set(map(hash, runs_of(tokens, QUOTED_TOKENS)))


_ID_BYTES = 7


def make_golden(context: RunContext, options: RecordingPlan) -> DraftGolden:
    """Record the conversations that can serve, and warn once of all the others."""
    unused = defaultdict[str, list[str]](list)
    try:
        return _record(context, options, unused)
    finally:
        if unused:
            context.progress.warn(left_out("conversation", len(options.texts), unused))


def _record(
    context: RunContext, options: RecordingPlan, unused: dict[str, list[str]]
) -> DraftGolden:
    rules, found = context.challenge.draft, dict[str, tuple[Tokens, Tokens]]()
    context.progress.stage("Tokenizing the conversations")
    with open_tokenizer(context) as tokenizer:
        conversations = [json.loads(text) for text in options.texts.values()]
        encoded = tokenizer.converse(conversations, most=rules.prompt_tokens)
        stop = tokenizer.stop_tokens()
    for name, prompt in zip(options.texts, encoded, strict=True):
        if not prompt:
            unused["Refused by the model's chat template"].append(ascii(name))
        elif len(prompt) > rules.prompt_tokens:
            unused[f"Over the {rules.prompt_tokens} of draft.prompt_tokens"].append(ascii(name))
        else:
            found[name] = tuple(prompt), ()
    found = _kept_apart(found, options, unused)  # before the work, as far as prompts can show it
    prompts = [prompt for prompt, _ in found.values()]
    # Each reply may run to its full length, and a bundle also spells out every token.
    tokens = sum(len(prompt) + rules.continuation_tokens for prompt in prompts)
    check_size(DraftGolden, tokens * (_ID_BYTES + (TEXT_BYTES if options.hidden else 0)))
    answers = continue_prompts(context, prompts, rules.continuation_tokens, stop)
    found = dict(zip(found, zip(prompts, answers, strict=True), strict=True))
    cases: dict[str, Conversation] = {}
    for given, (asked, answer) in _kept_apart(found, options, unused).items():
        name = case_name(given, cases)
        cases[name] = Conversation(name=name, prompt_tokens=asked, continuation_tokens=answer)
    return DraftGolden(
        model_sha256=context.model_sha256,
        device=context.machine.device,
        cases=tuple(cases.values()),
    )


def plan_hidden(challenge: Challenge, texts: Mapping[str, str], cases: int | None) -> RecordingPlan:
    texts = dict(list(texts.items())[:cases])
    if len(texts) < 2:
        raise UsageError("An interval needs 2 conversations. Add more, or raise --cases.")
    return RecordingPlan(texts, len(texts), min_prompts=2, hidden=True)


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


def _kept_apart(
    cases: Mapping[str, tuple[Tokens, Tokens]], options: RecordingPlan, unused: dict[str, list[str]]
) -> dict[str, tuple[Tokens, Tokens]]:
    known = options.public.cases if isinstance(options.public, DraftGolden) else ()
    public = [(case.prompt_tokens, case.continuation_tokens) for case in known]
    kept = {name: cases[name] for name in without_overlaps(cases, public)}
    for name in cases:
        if name not in kept:
            unused["Overlaps an earlier or a public one"].append(ascii(name))
    if len(kept) < 2:
        raise UsageError(f"An interval needs 2 conversations, and {len(kept)} can serve. Add more.")
    return kept
