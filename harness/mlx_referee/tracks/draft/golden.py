"""Records the target's greedy continuations. The challenge's baseline is the target's runtime."""

import json
from collections.abc import Collection, Sequence

from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.conversations import Conversation, DraftGolden
from mlx_referee.formats.golden import case_name
from mlx_referee.formats.private import DraftBundle, Sources
from mlx_referee.formats.questions import Question
from mlx_referee.tracks.draft.overlap import Tokens, first_overlap
from mlx_referee.tracks.runtime import (
    LOAD_WORK,
    PREFILL_TOKEN_WORK,
    load_runtime,
)
from mlx_referee.tracks.tokenizer import open_tokenizer
from mlx_referee.tracks.track import Arena, GoldenOrder


def make_golden(arena: Arena, order: GoldenOrder) -> DraftGolden:
    rules, prompts = arena.challenge.draft, dict[str, Tokens]()
    arena.progress.stage("Tokenizing the conversations")
    with open_tokenizer(arena) as tokenizer:
        encoded = tokenizer.converse([json.loads(text) for text in order.texts.values()])
        stop = tokenizer.stop_tokens()
    for name, prompt in zip(order.texts, encoded, strict=True):
        if len(prompt) <= rules.prompt_tokens:
            prompts[case_name(name, prompts)] = tuple(prompt)
        else:
            limit = f"draft.prompt_tokens is {rules.prompt_tokens}"
            arena.progress.warn(f"{name!a} is skipped: it has {len(prompt)} tokens, and {limit}.")
    if len(prompts) < 2:
        raise UsageError(f"An interval needs 2 conversations, and {len(prompts)} fit. Add more.")
    _refuse_overlap(list(prompts), [(prompt, ()) for prompt in prompts.values()])  # before the work
    answers = continue_prompts(arena, list(prompts.values()), rules.continuation_tokens, stop)
    _refuse_overlap(list(prompts), list(zip(prompts.values(), answers, strict=True)))
    cases = tuple(
        Conversation(name=name, prompt_tokens=prompts[name], continuation_tokens=answer)
        for name, answer in zip(prompts, answers, strict=True)
    )
    return DraftGolden(model_sha256=arena.model_sha256, device=arena.machine.device, cases=cases)


def bundle_order(challenge: Challenge, sources: Sources, cases: int | None) -> GoldenOrder:
    texts = dict(list(sources.by_name.items())[:cases])
    if len(texts) < 2:
        raise UsageError("An interval needs 2 conversations. Add more, or raise --cases.")
    return GoldenOrder(texts, len(texts), min_prompts=2)


def make_bundle(arena: Arena, order: GoldenOrder, asked: Sequence[Question]) -> DraftBundle:
    golden = make_golden(arena, order)
    parts = [part for c in golden.cases for part in (c.prompt_tokens, c.continuation_tokens)]
    with open_tokenizer(arena) as tokenizer:
        return DraftBundle(golden=golden, texts=tuple(tokenizer.decode(parts)))


def continue_prompts(
    arena: Arena, prompts: Sequence[Sequence[int]], max_tokens: int, stop: Collection[int]
) -> list[Tokens]:
    """A continuation ends with its stop token."""
    work = sum(len(prompt) * PREFILL_TOKEN_WORK + max_tokens for prompt in prompts)
    arena.progress.stage(f"Running the target on {len(prompts)} prompts", LOAD_WORK + work)
    continuations = []
    with load_runtime(arena, arena.baseline) as runtime:
        for prompt in prompts:
            continuations.append(runtime.continue_greedily(prompt, max_tokens, stop).tokens)
            arena.progress.advance(len(prompt) * PREFILL_TOKEN_WORK + max_tokens)
    return continuations


def _refuse_overlap(names: Sequence[str], cases: Sequence[tuple[Tokens, Tokens]]) -> None:
    if found := first_overlap(cases):
        raise UsageError(
            f"Conversations {names[found[0]]} and {names[found[1]]} overlap: a request for the"
            " first would give away the answer of the second. Remove one."
        )
