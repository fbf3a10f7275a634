"""Times sessions of the generate track, and keeps what both sides wrote."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.bench import GENERATE
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.generate.corpus import read_corpus
from mlx_referee.contest.tracks.runtimes.rules import budget_rule, session_settings
from mlx_referee.formats.challenge import PUBLIC_GOLDEN
from mlx_referee.formats.timings import Session
from mlx_referee.measure.accuracy import RequestErrors
from mlx_referee.measure.driver import ErrorCollector, SessionPlan
from mlx_referee.measure.drivers.shared_noise.driver import SharedNoise
from mlx_referee.measure.engine import Contenders, Engine
from mlx_referee.measure.scenarios.prompts import TokenizedCorpus, tokenize_corpora
from mlx_referee.measure.scenarios.turns import Completion, Turn, TurnResult, completions_of
from mlx_referee.measure.sessions import time_sessions


class BothReplies(NamedTuple):
    """What each side wrote for one request."""

    baseline: Completion
    candidate: Completion


@dataclass(frozen=True)
class KeptSessions:
    sessions: list[Session]
    replies: list[list[BothReplies]]
    """For each session."""


class _Keeper:
    """Keeps the completions that it hands on to the driver's own collector."""

    def __init__(self, collector: ErrorCollector[TurnResult]) -> None:
        self._collector = collector
        self.replies: list[list[BothReplies]] = []

    def add(
        self, noise_seed: str, baseline: Sequence[TurnResult], given: Sequence[TurnResult]
    ) -> None:
        self._collector.add(noise_seed, baseline, given)
        pairs = zip(completions_of(baseline), completions_of(given), strict=True)
        self.replies.append([BothReplies(*pair) for pair in pairs])

    def errors(self) -> list[RequestErrors]:
        return self._collector.errors()


def public_corpus(context: RunContext) -> TokenizedCorpus:
    (corpus,) = tokenize_corpora(context, read_corpus(GENERATE / PUBLIC_GOLDEN))
    return corpus


def time_and_keep(
    context: RunContext, candidate: Engine, plans: Mapping[int, SessionPlan[Turn]]
) -> KeptSessions:
    """Raises RunError if the candidate does not pass the replay."""
    driver = SharedNoise(context, context.reference)
    keeper = _Keeper(driver.collector())
    sessions = time_sessions(
        context,
        driver,
        Contenders(context.baseline, candidate),
        plans,
        settings=session_settings(context, official=False),
        collectors={candidate: keeper},
    )
    judgement = driver.judge(budget_rule(context), keeper.errors(), hidden=False)
    if judgement.failure is not None:
        raise judgement.failure
    return KeptSessions(list(sessions.values()), keeper.replies)
