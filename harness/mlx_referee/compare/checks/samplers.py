"""Holds an engine's samplers to their definitions, through its real loop, on a known table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mlx_referee.compare.checks import draws, names
from mlx_referee.compare.checks.case import CheckCase, SideReading
from mlx_referee.compare.checks.checked_side import CheckedSide, CheckSubject
from mlx_referee.compare.checks.sampler_definitions import Scores, penalised, probabilities
from mlx_referee.compare.checks.token_table import FLAT, PEAKED, TokenGroup, token_table
from mlx_referee.completions import CompletionRequest, EngineSetup, SamplerSettings

_BATCH = EngineSetup(batched=True)


@dataclass(frozen=True)
class Drawing:
    """Some requests that draw from one group of tokens, in one way."""

    group: TokenGroup
    settings: SamplerSettings
    requests: int


@dataclass(frozen=True)
class Drawn:
    texts: Sequence[tuple[int, ...]]
    chances: Scores
    """The right ones, for the order in which that engine applies the settings."""

    @property
    def counts(self) -> list[int]:
        tokens = np.array([token for text in self.texts for token in text], np.intp)
        return list(np.bincount(tokens, minlength=len(self.chances)).tolist())


@dataclass(frozen=True, kw_only=True, eq=False)
class SamplerCase(CheckCase[list[Drawn]]):
    drawings: Sequence[Drawing]
    writes: int
    setup: EngineSetup

    def describe(self) -> str:
        together = "in one batch" if self.setup.batched else "one at a time"
        drafts = (
            f", with {self.setup.draft_tokens} drafted a step" if self.setup.draft_tokens else ""
        )
        lines = [f"Requests of {self.writes} tokens, {together}{drafts}."]
        for each in self.drawings:
            lines.append(f"{each.requests} with {describe_settings(each.settings)},")
            lines.append(f"where the model's chances are {each.group.describe()}")
        return "\n".join(lines)

    def observe(self, side: CheckedSide) -> list[Drawn]:
        requests = []
        for each in self.drawings:
            prompt = each.group.tokens[:2]
            request = CompletionRequest(
                tokens=prompt, max_tokens=self.writes, sampling=each.settings
            )
            requests += [request] * each.requests
        replies = iter(side.complete(self.subject, self.setup, requests))
        traits = side.traits(self.subject)
        found = []
        for each in self.drawings:
            logits = token_table()[each.group.tokens[0]].astype(np.float64)
            scores = penalised(logits, each.group.tokens[:1], each.settings, traits)
            texts = [next(replies).tokens for _ in range(each.requests)]
            found.append(Drawn(texts, probabilities(scores, each.settings, traits)))
        return found

    def read(
        self, seen: list[Drawn], base: list[Drawn] | None, head: list[Drawn] | None
    ) -> SideReading:
        for drawn in seen:
            if any(len(text) != self.writes for text in drawn.texts):
                return SideReading(right=False, account="writes a reply of another length")
            if fault := draws.counts_fault(drawn.counts, drawn.chances):
                return SideReading(right=False, account=fault)
            if draws.has_twins(drawn.texts, drawn.chances):
                return SideReading(right=False, account="draws the same text for two requests")
        return SideReading(right=True, account="draws each token as often as is right")

    def difference(self, base: list[Drawn], head: list[Drawn]) -> str:
        for by_base, by_head in zip(base, head, strict=True):
            if difference := draws.counts_difference(by_base.counts, by_head.counts):
                return difference
        return ""

    def smaller(self) -> Iterator[Self]:
        if len(self.drawings) > 1:
            yield from (replace(self, drawings=[each]) for each in self.drawings)


def describe_settings(settings: SamplerSettings) -> str:
    return settings.describe() or "no settings"


def _warm(**settings: object) -> SamplerSettings:
    """The temperature hardly varies, because mlx-lm compiles its sampler anew for each."""
    return SamplerSettings(temperature=0.7, **settings)  # type: ignore[arg-type]


_XTC = {"xtc_probability": 1.0, "xtc_threshold": 0.115}
_IN_A_BATCH = (
    SamplerSettings(top_k=3),
    SamplerSettings(temperature=1.6),
    _warm(top_k=1),
    _warm(top_k=3),
    _warm(top_p=0.82),
    _warm(top_p=0.1),
    _warm(min_p=0.28),
    _warm(min_p=0.9, min_tokens_to_keep=3),
    _warm(typical_p=0.55),
    _warm(epsilon_cutoff=0.085),
    _warm(eta_cutoff=0.4),
    _warm(**_XTC),
    _warm(**_XTC, xtc_special_tokens=(PEAKED.tokens[0], FLAT.tokens[1])),
    _warm(top_k=4, top_p=0.6),
    _warm(top_k=6, top_p=0.82, min_p=0.28),
    _warm(top_k=3, top_p=0.82, min_p=0.28, **_XTC),
)
_ONE_AT_A_TIME = (
    _warm(top_k=4, top_p=0.6),
    _warm(xtc_probability=0.25, xtc_threshold=0.115),  # a batch's rows would share its coin
    _warm(top_k=3, logit_bias=((PEAKED.tokens[9], 3.0), (PEAKED.tokens[0], -4.0))),
)


def sampler_cases(stand_in: CheckSubject) -> list[SamplerCase]:
    def case(setup: EngineSetup, writes: int, *drawings: Drawing) -> SamplerCase:
        return SamplerCase(
            check=names.SAMPLER, subject=stand_in, drawings=drawings, writes=writes, setup=setup
        )

    speculating = EngineSetup(draft_tokens=2, drafter_noise=1.0)
    return [
        case(_BATCH, 192, Drawing(PEAKED, _warm(), 32)),
        *(
            case(_BATCH, 32, Drawing(PEAKED, each, 12), Drawing(FLAT, each, 12))
            for each in _IN_A_BATCH
        ),
        *(case(EngineSetup(), 80, Drawing(PEAKED, each, 2)) for each in _ONE_AT_A_TIME),
        case(
            _BATCH,
            48,
            Drawing(PEAKED, _warm(top_k=3), 3),
            Drawing(FLAT, SamplerSettings(), 1),
            Drawing(FLAT, _warm(min_p=0.28), 3),
        ),
        case(speculating, 64, Drawing(PEAKED, _warm(top_k=3), 2)),
    ]
