"""Makes goldens by running the baseline, step by step, in the same kind of worker as a run."""

import math
import random
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager

from msgspec.structs import asdict

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.questions import choice_of
from mlx_referee.contest.tracks.speed.copying import Copier, degeneracy_warning
from mlx_referee.contest.tracks.speed.prompts import cut_prompts
from mlx_referee.contest.tracks.track import RecordingPlan
from mlx_referee.errors import UsageError
from mlx_referee.formats.documents import check_size
from mlx_referee.formats.golden import (
    MAX_CASES,
    STEP_BYTES,
    Case,
    Golden,
    GoldenStep,
    MlxfastGolden,
    case_name,
)
from mlx_referee.formats.private import TEXT_BYTES, Bundle
from mlx_referee.measure.logits import Reading
from mlx_referee.measure.runtime import (
    LOAD_WORK,
    PREFILL_TOKEN_WORK,
    LoadedRuntime,
    Turn,
    for_the_reference,
    load_runtime,
    turns_of,
)
from mlx_referee.measure.tokenizer import open_tokenizer
from mlx_referee.storage.trees import digest_of

EQUALLY_LIKELY = 16
"""No token is fed more often than the one of this rank, so no guess is right over 1 time in 16."""


def make_golden(context: RunContext, options: RecordingPlan) -> Golden:
    """Record the first prompts as full cases, and some of the rest as prefill-only ones."""
    challenge = context.challenge
    seed = options.seed
    gpu_cases = 0 if context.device == "cpu" else options.gpu_cases
    cases = max(options.cases, gpu_cases)
    most = cases * max(p.prefills for p in (challenge.official, challenge.preview, challenge.quick))
    length = challenge.workload.prompt_tokens
    context.progress.stage("Tokenizing the texts")
    with open_tokenizer(context) as tokenizer:
        wanted = max(most, options.min_prompts)
        prompts = cut_prompts(tokenizer, options.texts, length, wanted, context.progress)
        special = tokenizer.special_tokens()
    if len(prompts) < options.min_prompts:
        raise UsageError(
            f"The texts give {len(prompts)} distinct prompts of {length} tokens, and"
            f" {options.min_prompts} are needed. Add more text."
        )
    if len(prompts) < (for_a_gpu := gpu_cases * challenge.official.prefills):
        context.progress.warn(
            f"The texts give {len(prompts)} prompts. With {for_a_gpu}, an official run on a GPU"
            f" would have all of its {gpu_cases} sessions, and a narrower interval."
        )
    names = list(prompts)[: min(most, MAX_CASES)]
    steps = {name: challenge.golden_steps if n < cases else 1 for n, name in enumerate(names)}
    size = sum(len(str(prompts[name])) + STEP_BYTES * (count + 1) for name, count in steps.items())
    if options.hidden:  # a bundle also spells out its cases
        check_size(Bundle, size + sum(TEXT_BYTES * (len(prompts[n]) + steps[n]) for n in names))
    else:
        check_size(Golden, size)
    _begin_stage(context, steps.values())
    sketch_seed = _sketch_seed(context, list(prompts.values()))
    with _load_reference(context, sketch_seed) as runtime:
        made = [
            _record(
                context, runtime, name, prompts[name], _Sampler(prompts[name], special, seed), n
            )
            for name, n in steps.items()
        ]
    return _finished(context, made, sketch_seed)


def import_golden(context: RunContext, old: MlxfastGolden) -> Golden:
    """Add the baseline's logits to an mlxfast golden, whose expected tokens are the fed ones."""
    steps = [len(case.expected_tokens) for case in old.cases]
    check_size(Golden, sum(len(str(c.prompt_tokens)) for c in old.cases) + STEP_BYTES * sum(steps))
    _begin_stage(context, steps)
    made: dict[str, Case] = {}
    sketch_seed = _sketch_seed(context, [case.prompt_tokens for case in old.cases])
    with _load_reference(context, sketch_seed) as runtime:
        for case in old.cases:
            name, fed = case_name(case.name, made), case.expected_tokens
            made[name] = _record(context, runtime, name, case.prompt_tokens, _Fixed(fed), len(fed))
            differing = sum(step.expected != step.fed for step in made[name].steps)
            note = f"Case {name}: the baseline chooses another token at {differing} of {len(fed)}"
            if differing > len(fed) / 4:
                raise UsageError(f"{note} steps. Check that the golden is for this model.")
            if differing:
                context.progress.warn(
                    f"{note} steps. The baseline's choice is now the expected one."
                )
    return _finished(context, list(made.values()), sketch_seed)


def record_again(context: RunContext, old: Golden) -> Golden:
    """Record the same prompts and the same fed tokens, as the challenge's rule now needs them."""
    _begin_stage(context, [len(case.steps) for case in old.cases])
    sketch_seed = _sketch_seed(context, [case.prompt_tokens for case in old.cases])
    with _load_reference(context, sketch_seed) as runtime:
        made = [
            _record(
                context,
                runtime,
                c.name,
                c.prompt_tokens,
                _Fixed([s.fed for s in c.steps]),
                len(c.steps),
            )
            for c in old.cases
        ]
    return _finished(context, made, sketch_seed)


def _step(context: RunContext, top: Reading, fed: int) -> GoldenStep:
    if context.challenge.fidelity.rule == "tolerance":
        return GoldenStep(**asdict(choice_of(top, fed)))
    if top.kind != "float32":
        raise UsageError(
            f"The baseline gave {top.kind} logits, and the reference must be float32. Make"
            " baseline/runtime.py compute in float32 whenever context.float32 is true."
        )
    return GoldenStep(**asdict(choice_of(top, fed)), sketch=tuple(round(n, 5) for n in top.sketch))


def _sketch_seed(context: RunContext, prompts: Sequence[Sequence[int]]) -> str | None:
    """Return a seed that is as secret as the prompts are, if the golden is to be a reference."""
    return digest_of(["sketch", prompts]) if context.challenge.fidelity.rule == "budget" else None


def _load_reference(context: RunContext, seed: str | None) -> AbstractContextManager[LoadedRuntime]:
    """Load the baseline: as it is for a tolerance, or else in float32."""
    bench = context if seed is None else for_the_reference(context)
    return load_runtime(bench, context.baseline, seed or "")


class _Fixed:
    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = iter(tokens)

    def choose(self, top: Reading) -> int:
        return next(self._tokens)


class _Sampler:
    """Draws the fed token from the baseline's distribution, but never one that copying predicts."""

    def __init__(self, prompt: Sequence[int], special: frozenset[int], seed: int) -> None:
        self._random = random.Random(digest_of([seed, prompt]))  # as secret as the text is
        self._copier, self._special = Copier(prompt), special

    def choose(self, top: Reading) -> int:
        banned = self._special.union(self._copier.guesses())
        logits = dict(zip(top.ids, top.logits, strict=True))
        allowed = [token for token in top.ids if token not in banned] or list(top.ids)
        cap = logits[allowed[:EQUALLY_LIKELY][-1]]
        weights = [math.exp(min(logits[token] - cap, 0)) for token in allowed]
        (token,) = self._random.choices(allowed, weights)
        self._copier.append(token)
        return token


def _record(
    context: RunContext,
    runtime: LoadedRuntime,
    name: str,
    prompt: tuple[int, ...],
    feeder: _Sampler | _Fixed,
    count: int,
) -> Case:
    turns, steps = turns_of(prompt, (), context.challenge.workload.chunk_tokens), []
    for _ in range(count):
        for turn in turns:
            top = runtime.take(turn)
            context.progress.advance(turn.work)
        fed = feeder.choose(top)
        steps.append(_step(context, top, fed))
        turns = [Turn([fed], prefill=False)]
    return Case(name=name, prompt_tokens=prompt, steps=tuple(steps))


def _begin_stage(context: RunContext, steps: Collection[int]) -> None:
    prefills = len(steps) * context.challenge.workload.prompt_tokens * PREFILL_TOKEN_WORK
    context.progress.stage("Recording the baseline", LOAD_WORK + prefills + sum(steps) - len(steps))


def _finished(context: RunContext, cases: Sequence[Case], sketch_seed: str | None) -> Golden:
    for warning in filter(None, map(degeneracy_warning, cases)):
        context.progress.warn(warning)
    return Golden(
        model_sha256=context.model_sha256,
        device=context.machine.device,
        sketch_seed=sketch_seed,
        cases=tuple(cases),
    )
