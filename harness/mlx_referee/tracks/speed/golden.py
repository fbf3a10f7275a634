"""Makes goldens by running the baseline, step by step, in the same kind of worker as a run."""

import math
import random
from collections.abc import Collection, Mapping, Sequence
from itertools import zip_longest

from mlx_referee.errors import UsageError
from mlx_referee.formats.golden import TOP_LOGITS, Case, Golden, MlxfastGolden, Step, case_name
from mlx_referee.stats import significant
from mlx_referee.storage.trees import digest_of
from mlx_referee.tracks.runtime import (
    LOAD_WORK,
    PREFILL_TOKEN_WORK,
    LoadedRuntime,
    Top,
    Turn,
    load_runtime,
    turns_of,
)
from mlx_referee.tracks.speed.copying import Copier, degeneracy_warning
from mlx_referee.tracks.tokenizer import open_tokenizer
from mlx_referee.tracks.track import Arena, GoldenOrder

SAMPLED_FROM = 40
EQUALLY_LIKELY = 16
"""No token is fed more often than the one of this rank, so no guess is right over 1 time in 16."""
Prompts = dict[str, tuple[int, ...]]


def make_golden(arena: Arena, order: GoldenOrder) -> Golden:
    """The first prompts become full cases, and some of the rest prefill-only ones."""
    challenge, cases, seed = arena.challenge, order.cases, order.seed
    prompts, special = _cut_prompts(arena, order.texts)
    if len(prompts) < order.min_prompts:
        raise UsageError(
            f"The texts give {len(prompts)} distinct prompts of {challenge.workload.prompt_tokens}"
            f" tokens, and {order.min_prompts} are needed. Add more text."
        )
    most = cases * max(p.prefills for p in (challenge.official, challenge.preview, challenge.quick))
    names = list(prompts)[:most]
    steps = {name: challenge.golden_steps if n < cases else 1 for n, name in enumerate(names)}
    _begin_stage(arena, steps.values())
    with load_runtime(arena, arena.baseline) as runtime:
        made = [
            _record(arena, runtime, name, prompts[name], _Sampler(prompts[name], special, seed), n)
            for name, n in steps.items()
        ]
    return _finished(arena, made)


def upgrade_golden(arena: Arena, old: MlxfastGolden) -> Golden:
    """Add the baseline's logits to an mlxfast golden, whose expected tokens are the fed ones."""
    _begin_stage(arena, [len(case.expected_tokens) for case in old.cases])
    made: dict[str, Case] = {}
    with load_runtime(arena, arena.baseline) as runtime:
        for case in old.cases:
            name, fed = case_name(case.name, made), case.expected_tokens
            made[name] = _record(arena, runtime, name, case.prompt_tokens, _Script(fed), len(fed))
            differing = sum(step.expected != step.fed for step in made[name].steps)
            note = f"Case {name}: the baseline chooses another token at {differing} of {len(fed)}"
            if differing > len(fed) / 4:
                raise UsageError(f"{note} steps. Check that the golden is for this model.")
            if differing:
                arena.progress.warn(f"{note} steps. The baseline's choice is now the expected one.")
    return _finished(arena, list(made.values()))


def golden_step(top: Top, fed: int) -> Step:
    logits = tuple(significant(logit, 7) for logit in top.logits[:TOP_LOGITS])
    return Step(expected=top.ids[0], fed=fed, top_ids=top.ids[:TOP_LOGITS], top_logits=logits)


class _Script:
    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = iter(tokens)

    def choose(self, top: Top) -> int:
        return next(self._tokens)


class _Sampler:
    """Draws the fed token from the baseline's distribution, but never one that copying predicts."""

    def __init__(self, prompt: Sequence[int], special: frozenset[int], seed: int) -> None:
        self._random = random.Random(digest_of([seed, prompt]))  # as secret as the text is
        self._copier, self._special = Copier(prompt), special

    def choose(self, top: Top) -> int:
        banned = self._special.union(self._copier.guesses())
        logits = dict(zip(top.ids, top.logits, strict=True))
        allowed = [token for token in top.ids if token not in banned] or list(top.ids)
        cap = logits[allowed[:EQUALLY_LIKELY][-1]]
        weights = [math.exp(min(logits[token] - cap, 0)) for token in allowed]
        (token,) = self._random.choices(allowed, weights)
        self._copier.append(token)
        return token


def _record(
    arena: Arena,
    runtime: LoadedRuntime,
    name: str,
    prompt: tuple[int, ...],
    feeder: _Sampler | _Script,
    count: int,
) -> Case:
    turns, steps = turns_of(prompt, (), arena.challenge.workload.chunk_tokens), []
    for _ in range(count):
        for turn in turns:
            top = runtime.take(turn, SAMPLED_FROM)
            arena.progress.advance(turn.work)
        fed = feeder.choose(top)
        steps.append(golden_step(top, fed))
        turns = [Turn([fed], prefill=False)]
    return Case(name=name, prompt_tokens=prompt, steps=tuple(steps))


def _cut_prompts(arena: Arena, texts: Mapping[str, str]) -> tuple[Prompts, frozenset[int]]:
    """Distinct, non-overlapping stretches of the texts: every first one, then every second."""
    arena.progress.stage("Tokenizing the texts")
    with open_tokenizer(arena) as tokenizer:
        prefix, encoded = tokenizer.prefix(), tokenizer.encode(list(texts.values()))
        special = tokenizer.special_tokens()
    size = max(arena.challenge.workload.prompt_tokens - len(prefix), 1)
    by_text = []
    for name, tokens in zip(texts, encoded, strict=True):
        starts = range(0, len(tokens) - size + 1, size)
        by_text.append([(name, (*prefix, *tokens[start : start + size])) for start in starts])
        if not starts:
            arena.progress.warn(f"{name!a} is skipped: it has {len(tokens)} of {size} tokens.")
    prompts: Prompts = {}
    seen = set()
    for stretches in zip_longest(*by_text):
        for name, prompt in filter(None, stretches):
            if prompt not in seen:
                seen.add(prompt)
                prompts[case_name(name, prompts)] = prompt
    return prompts, special


def _begin_stage(arena: Arena, steps: Collection[int]) -> None:
    prefills = len(steps) * arena.challenge.workload.prompt_tokens * PREFILL_TOKEN_WORK
    arena.progress.stage("Recording the baseline", LOAD_WORK + prefills + sum(steps) - len(steps))


def _finished(arena: Arena, cases: Sequence[Case]) -> Golden:
    for warning in filter(None, map(degeneracy_warning, cases)):
        arena.progress.warn(warning)
    return Golden(model_sha256=arena.model_sha256, device=arena.machine.device, cases=tuple(cases))
