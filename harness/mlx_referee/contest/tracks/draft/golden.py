"""Records the target's continuations, and checks that a set of them can serve a challenge."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.draft.overlaps import CaseTokens, first_overlap, without_overlaps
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
from mlx_referee.formats.types import Mode
from mlx_referee.measure.alternation import run_alone
from mlx_referee.measure.driver import SessionPlan
from mlx_referee.measure.drivers.fed_tokens.driver import FedTokens
from mlx_referee.measure.runtime import load_runtime
from mlx_referee.measure.tokenizer import open_tokenizer
from mlx_referee.measure.untimed import untimed_work

_ID_BYTES = 7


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
    if found is None or (setup.hidden and bundle is None):
        return []
    golden = bundle.golden if setup.hidden and bundle else public
    cases = chosen(setup.challenge, golden, setup.mode)
    tokens = sum(len(case.continuation_tokens) for case in cases)
    whole = found.conversations == len(cases) and found.tokens == tokens
    return [] if whole else ["The replay did not cover every conversation."]


def data_faults(challenge: Challenge, public: DraftGolden, bundle: DraftBundle | None) -> list[str]:
    cases = bundle.golden.cases if bundle else public.cases
    others = public.cases if bundle else ()
    faults = [
        f"cases: one has more {key} than draft.{key} allows."
        for key in ("prompt_tokens", "continuation_tokens")
        if max(len(getattr(case, key)) for case in cases) > getattr(challenge.draft, key)
    ]
    if found := first_overlap([_tokens_of(case) for case in (*cases, *others)]):
        first, second = (f"cases[{n}]" if n < len(cases) else "a public case" for n in found)
        faults.append(f"{first} gives away the answer of {second}.")
    return faults


def plan_hidden(challenge: Challenge, texts: Mapping[str, str], cases: int | None) -> RecordingPlan:
    texts = dict(list(texts.items())[:cases])
    if len(texts) < 2:
        raise UsageError("An interval needs 2 conversations. Add more, or raise --cases.")
    return RecordingPlan(texts, len(texts), min_prompts=2, hidden=True)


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
    rules = context.challenge.draft
    context.progress.stage("Tokenizing the conversations")
    with open_tokenizer(context) as tokenizer:
        conversations = [json.loads(text) for text in options.texts.values()]
        encoded = tokenizer.converse(conversations, most=rules.prompt_tokens)
        stop_tokens = tokenizer.stop_tokens()
    asked = {}
    for name, prompt in zip(options.texts, encoded, strict=True):
        if not prompt:
            unused["Refused by the model's chat template"].append(ascii(name))
        elif len(prompt) > rules.prompt_tokens:
            unused[f"Over the {rules.prompt_tokens} of draft.prompt_tokens"].append(ascii(name))
        else:
            asked[name] = CaseTokens(tuple(prompt), continuation=())
    asked = _kept_apart(asked, options, unused)  # before the work, as far as prompts can show it
    prompts = [case.prompt for case in asked.values()]
    # Each reply may run to its full length, and a bundle also spells out every token.
    tokens = sum(len(prompt) + rules.continuation_tokens for prompt in prompts)
    check_size(DraftGolden, tokens * (_ID_BYTES + (TEXT_BYTES if options.hidden else 0)))
    continuations = continue_prompts(context, prompts, rules.continuation_tokens, stop_tokens)
    answered = {
        name: CaseTokens(prompt, continuation)
        for name, prompt, continuation in zip(asked, prompts, continuations, strict=True)
    }
    cases: dict[str, Conversation] = {}
    for given, case in _kept_apart(answered, options, unused).items():
        name = case_name(given, cases)
        cases[name] = Conversation(
            name=name, prompt_tokens=case.prompt, continuation_tokens=case.continuation
        )
    return DraftGolden(
        model_sha256=context.model_sha256,
        device=context.machine.device,
        cases=tuple(cases.values()),
    )


def continue_prompts(
    context: RunContext,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    stop_tokens: Sequence[int],
) -> list[tuple[int, ...]]:
    """Return each prompt's greedy continuation, with its stop token."""
    driver = FedTokens(context)
    tasks = [driver.greedy_task("prompt", each, max_tokens, stop_tokens) for each in prompts]
    context.progress.stage(
        f"Running the target on {len(prompts)} prompts", untimed_work(SessionPlan(tasks=tasks))
    )
    with load_runtime(context, context.baseline) as runtime:
        continuations = []
        for task in tasks:  # one at a time, since all of a result takes far more than its tokens
            (result,) = run_alone(driver, runtime, [task])
            continuations.append(tuple(result.output_tokens))
            context.progress.advance(task.work)
    return continuations


def _tokens_of(case: Conversation) -> CaseTokens:
    return CaseTokens(case.prompt_tokens, case.continuation_tokens)


def _kept_apart(
    cases: Mapping[str, CaseTokens], options: RecordingPlan, unused: dict[str, list[str]]
) -> dict[str, CaseTokens]:
    known = options.public.cases if isinstance(options.public, DraftGolden) else ()
    public = [_tokens_of(case) for case in known]
    kept = {name: cases[name] for name in without_overlaps(cases, public)}
    for name in cases:
        if name not in kept:
            unused["Overlaps an earlier or a public one"].append(ascii(name))
    if len(kept) < 2:
        raise UsageError(f"An interval needs 2 conversations, and {len(kept)} can serve. Add more.")
    return kept
