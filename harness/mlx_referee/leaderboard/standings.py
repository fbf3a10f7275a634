"""What the log comes to: which score beats which, and where each run stands in its season."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Self

from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.wording import HOLDS
from mlx_referee.formats.board import BoardRuling, BoardRun, Conditions
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.score import Score


class MeasuredValue(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


PARITY = MeasuredValue(1, low=1, high=1)


def starting_line(document: Challenge | Score) -> MeasuredValue:
    """Return what a season's first record has to beat."""
    par = track_of(document).par
    return MeasuredValue(par, low=par, high=par)


def measure_of(score: Score | None) -> MeasuredValue | None:
    if score is None or score.score is None:
        return None
    if score.score_ci95 is None:
        return MeasuredValue(score.score, low=score.score, high=score.score)
    low, high = score.score_ci95
    return MeasuredValue(score.score, low, high)


def beats(one: MeasuredValue, other: MeasuredValue, widening: float = 1) -> bool:
    """Say whether the 95% interval of the difference, widened, lies above zero.

    The runs are independent, so the two margins that face each other add in quadrature.
    """
    margin = math.hypot(one.value - one.low, other.high - other.value)
    return one.value - other.value > widening * margin


def widening_for(confirmation: int) -> float:
    """Return how much wider the margin is for the nth confirmation against one holder.

    At a fixed margin, enough tries make a lucky one certain. This one grows fast enough that,
    with five degrees of freedom or more, the chances of all possible tries sum to under 5%.
    """
    return math.sqrt(confirmation)


def shared_ranks(measures: Sequence[MeasuredValue]) -> list[int]:
    """Rank measures that are in the board's order. Each shares the rank of its group's first.

    "Within the noise" is not transitive. Comparing neighbours would chain a whole board into one
    rank, so a group ends at the first measure that its leader beats.
    """
    ranks = []
    leader = 0
    for place, measure in enumerate(measures):
        if beats(measures[leader], measure):
            leader = place
        ranks.append(leader + 1)
    return ranks


class Standing(StrEnum):
    """Where a run stands. The value is its label on the site, and `meaning` explains it."""

    meaning: str

    def __new__(cls, label: str, meaning: str) -> Self:
        member = str.__new__(cls, label)
        member._value_ = label
        member.meaning = meaning
        return member

    RECORD = ("Record", "It holds the record.")
    CHALLENGER = ("Challenger", "It beats the record by more than the noise, if a run confirms it.")
    UNCONFIRMED = ("Not confirmed", "It seemed to beat the record, but a second run did not agree.")
    RANKED = ("Ranked", "It is ranked.")
    IMPLAUSIBLE = ("Held", HOLDS["implausible"])
    AWAITING_REVIEW = ("Awaiting review", HOLDS["awaiting_review"])
    WITHDRAWN = ("Withdrawn", "A maintainer withdrew it.")
    DISQUALIFIED = ("Disqualified", "The same submission failed in another official run.")
    FAILED = ("Failed", "It failed, so it has no score.")
    INCOMPLETE = ("Incomplete", "It ended without a verdict.")
    LOST = ("No result", "It left no valid artifact.")
    OVER_LIMIT = ("Over the limit", "Its author had no attempt left in this season.")
    REPEAT = ("Repeat", "This submission already has a result, and the first one stands.")
    CONFIRMED = ("Confirmed a record", "The challenger won again, and took the record.")
    REFUTED = ("Challenge failed", "The challenger did not win again by more than the noise.")
    NOT_DUE = ("Not counted", "It was no match between a challenger and the holder of the time.")


RANKED = (Standing.RECORD, Standing.CHALLENGER, Standing.UNCONFIRMED, Standing.RANKED)


@dataclass(frozen=True)
class Listing:
    """A run in its latest revision."""

    run: BoardRun
    standing: Standing
    rank: int | None
    attempt: int | None
    """Which of its author's attempts it was, if it cost one."""
    widening: float | None
    """For a confirmation, how much its margin was widened."""
    rulings: tuple[BoardRuling, ...]
    related: tuple[str, ...]
    """For an entry, the later runs of its submission; for each of those, the entry."""

    @property
    def title(self) -> str:
        return self.run.origin.title or f"Run {self.run.id}"

    @property
    def measure(self) -> MeasuredValue | None:
        """The score against the baseline. A head-to-head run has none."""
        return None if rival_of(self.run) else measure_of(self.run.score)


@dataclass(frozen=True)
class Reign:
    """From this time on, the entry with this id held the record; or none did."""

    since: str
    holder: str | None


@dataclass(frozen=True)
class Season:
    number: int
    name: str
    conditions: Conditions
    listings: dict[str, Listing]
    """Every run by its id, in the order of the log."""
    ranking: tuple[Listing, ...]
    reigns: tuple[Reign, ...]

    @property
    def holder(self) -> Listing | None:
        if self.ranking and self.ranking[0].standing is Standing.RECORD:
            return self.ranking[0]
        return None

    @property
    def last_started(self) -> str:
        return max(listing.run.started for listing in self.listings.values())

    @property
    def challengers(self) -> list[Listing]:
        return [listing for listing in self.ranking if listing.standing is Standing.CHALLENGER]


@dataclass(frozen=True)
class Standings:
    seasons: tuple[Season, ...]

    @property
    def current(self) -> Season | None:
        """The season of the run that started last, so a late arrival reopens no old one."""
        if not self.seasons:
            return None
        return max(self.seasons, key=lambda season: (season.last_started, season.number))

    def season_of(self, run_id: str) -> Season | None:
        return next((season for season in self.seasons if run_id in season.listings), None)


def submission_of(run: BoardRun) -> str | None:
    if run.score is None or run.score.digests is None:
        return None
    return run.score.digests.submission


def rival_of(run: BoardRun) -> str | None:
    """Return the digest of what took the baseline's side, even if the run ended without a ratio."""
    if run.score is None:
        return None
    if run.score.head_to_head is not None:
        return run.score.head_to_head.rival
    return run.score.digests.rival if run.score.digests else None
