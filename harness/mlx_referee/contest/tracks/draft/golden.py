"""Records the target's greedy continuations. The challenge's baseline is the target's runtime."""

import json
from collections.abc import Collection, Mapping, Sequence

from mlx_referee.contest.tracks.draft.cases import Tokens, first_overlap
from mlx_referee.contest.tracks.track import GoldenOptions, RunContext
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.conversations import Conversation, DraftGolden
from mlx_referee.formats.documents import check_size
from mlx_referee.formats.golden import case_name
from mlx_referee.formats.private import TEXT_BYTES
from mlx_referee.measure.runtime import (
    LOAD_WORK,
    PREFILL_TOKEN_WORK,
    load_runtime,
)
from mlx_referee.measure.tokenizer import open_tokenizer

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
