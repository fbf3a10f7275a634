"""Makes goldens by running the reference, step by step, in the same kind of worker as a run."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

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
from mlx_referee.measure.bench import LOAD_WORK, PREFILL_TOKEN_WORK
from mlx_referee.measure.drivers.fed_tokens.feeder import TokenFeeder
from mlx_referee.measure.drivers.fed_tokens.logits import Reading
from mlx_referee.measure.drivers.fed_tokens.requests import FedRequest, Step
from mlx_referee.measure.reference import load_reference
from mlx_referee.measure.tokenizer import open_tokenizer
from mlx_referee.storage.trees import digest_of

EQUALLY_LIKELY = 16
"""No token is fed more often than the one of this rank, so no guess is right over 1 time in 16."""


class _Chooser(Protocol):
    def choose(self, reading: Reading) -> int:
        """Return the token to feed after this reply."""


class _Fixed:
    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = iter(tokens)

    def choose(self, reading: Reading) -> int:
        return next(self._tokens)


class _Sampler:
    """Draws the fed token from the reference's logits, but never one that copying predicts."""

    def __init__(self, prompt: Sequence[int], special: frozenset[int], seed: int) -> None:
        self._random = random.Random(digest_of([seed, prompt]))  # as secret as the text is
        self._copier = Copier(prompt)
        self._special = special

    def choose(self, reading: Reading) -> int:
        banned = self._special.union(self._copier.guesses())
        logits = dict(zip(reading.ids, reading.logits, strict=True))
        allowed = [token for token in reading.ids if token not in banned] or list(reading.ids)
        cap = logits[allowed[:EQUALLY_LIKELY][-1]]
        weights = [math.exp(min(logits[token] - cap, 0)) for token in allowed]
        (token,) = self._random.choices(allowed, weights)
        self._copier.append(token)
        return token


@dataclass(frozen=True)
class _PlannedCase:
    name: str
    prompt: tuple[int, ...]
    steps: int
    chooser: _Chooser

    @classmethod
    def fixed(cls, name: str, prompt: tuple[int, ...], fed: Sequence[int]) -> "_PlannedCase":
        return cls(name, prompt, len(fed), _Fixed(fed))


def make_golden(context: RunContext, options: RecordingPlan) -> Golden:
    """Record the first prompts as full cases, and some of the rest as prefill-only ones."""
    challenge = context.challenge
    gpu_cases = options.gpu_cases if context.on_gpu else 0
    full_cases = max(options.cases, gpu_cases)
    prefills = max(
        each.prefills for each in (challenge.official, challenge.preview, challenge.quick)
    )
    most = full_cases * prefills
    length = challenge.workload.prompt_tokens
    context.progress.stage("Tokenizing the texts")
    with open_tokenizer(context) as tokenizer:
        wanted = max(most, options.min_prompts)
        prompts = cut_prompts(tokenizer, options.texts, length, wanted, progress=context.progress)
        special = tokenizer.special_tokens()
    _check_count(context, prompts, options.min_prompts, gpu_cases)

    planned = []
    for number, name in enumerate(list(prompts)[: min(most, MAX_CASES)]):
        steps = challenge.golden_steps if number < full_cases else 1
        sampler = _Sampler(prompts[name], special, options.seed)
        planned.append(_PlannedCase(name, prompts[name], steps, sampler))
    _check_size(planned, options.hidden)
    return _record(context, planned, _sketch_seed(list(prompts.values())))


def import_golden(context: RunContext, old: MlxfastGolden) -> Golden:
    """Add the reference's logits to an mlxfast golden, whose expected tokens are the fed ones."""
    planned: dict[str, _PlannedCase] = {}
    for given in old.cases:
        name = case_name(given.name, planned)
        planned[name] = _PlannedCase.fixed(name, given.prompt_tokens, given.expected_tokens)
    cases = list(planned.values())
    _check_size(cases, hidden=False)
    golden = _record(context, cases, _sketch_seed([case.prompt for case in cases]))
    for case in golden.cases:
        differing = sum(step.expected != step.fed for step in case.steps)
        counts = f"{differing} of {len(case.steps)} steps"
        note = f"Case {case.name}: the baseline chooses another token at {counts}."
        if differing > len(case.steps) / 4:
            raise UsageError(f"{note} Check that the golden is for this model.")
        if differing:
            context.progress.warn(f"{note} The baseline's choice is now the expected one.")
    return golden


def record_again(context: RunContext, old: Golden) -> Golden:
    """Record the same prompts and the same fed tokens anew."""
    planned = [
        _PlannedCase.fixed(case.name, case.prompt_tokens, [step.fed for step in case.steps])
        for case in old.cases
    ]
    return _record(context, planned, _sketch_seed([case.prompt for case in planned]))


def _check_count(
    context: RunContext, prompts: Mapping[str, object], needed: int, gpu_cases: int
) -> None:
    if len(prompts) < needed:
        length = context.challenge.workload.prompt_tokens
        raise UsageError(
            f"The texts give {len(prompts)} distinct prompts of {length} tokens, and"
            f" {needed} are needed. Add more text."
        )
    for_a_gpu = gpu_cases * context.challenge.official.prefills
    if len(prompts) < for_a_gpu:
        context.progress.warn(
            f"The texts give {len(prompts)} prompts. With {for_a_gpu}, an official run on a GPU"
            f" would have all of its {gpu_cases} sessions, and a narrower interval."
        )


def _check_size(planned: Sequence[_PlannedCase], hidden: bool) -> None:
    size = sum(len(str(case.prompt)) + STEP_BYTES * (case.steps + 1) for case in planned)
    if not hidden:
        check_size(Golden, size)
        return
    spelled_out = sum(TEXT_BYTES * (len(case.prompt) + case.steps) for case in planned)
    check_size(Bundle, size + spelled_out)


def _sketch_seed(prompts: Sequence[Sequence[int]]) -> str:
    """Return a seed that is as secret as the prompts are."""
    return digest_of(["sketch", prompts])


def _record(context: RunContext, planned: Sequence[_PlannedCase], sketch_seed: str) -> Golden:
    work = sum(len(case.prompt) * PREFILL_TOKEN_WORK + case.steps - 1 for case in planned)
    context.progress.stage("Recording the baseline", LOAD_WORK + work)
    with load_reference(context, context.reference) as reference:
        feeder = TokenFeeder(reference, sketch_seed)
        cases = [_record_case(context, feeder, case) for case in planned]
    for case in cases:
        if warning := degeneracy_warning(case):
            context.progress.warn(warning)
    return Golden(
        model_sha256=context.model_sha256,
        device=context.machine.device,
        sketch_seed=sketch_seed,
        cases=tuple(cases),
    )


def _record_case(context: RunContext, feeder: TokenFeeder, case: _PlannedCase) -> Case:
    to_feed = FedRequest(case.name, case.prompt).steps(context.chunk_tokens)
    recorded = []
    for _ in range(case.steps):
        reading = feeder.last_reading(to_feed)
        context.progress.advance(sum(step.work for step in to_feed))
        fed = case.chooser.choose(reading)
        sketch = tuple(round(number, 5) for number in reading.sketch)
        recorded.append(GoldenStep(**asdict(choice_of(reading, fed)), sketch=sketch))
        to_feed = [Step([fed], prefill=False)]
    return Case(name=case.name, prompt_tokens=case.prompt, steps=tuple(recorded))
