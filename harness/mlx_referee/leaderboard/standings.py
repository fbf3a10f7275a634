"""What the log comes to: seasons, and where each run stands in its own."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from mlx_referee.contest.wording import HOLDS
from mlx_referee.formats.board import BoardRuling, BoardRun, Conditions
from mlx_referee.leaderboard.comparison import Measure, measure_of


class Standing(StrEnum):
    """A closed list, each with its words."""

    meaning: str

    def __new__(cls, label: str, meaning: str) -> Self:
        member = str.__new__(cls, label)
        member._value_, member.meaning = label, meaning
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
    REFUTED = ("Refuted a record", "The challenger did not win again by more than the noise.")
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
    def measure(self) -> Measure | None:
        """Against the baseline. A head-to-head run has none."""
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
        first = self.ranking[0] if self.ranking else None
        return first if first and first.standing is Standing.RECORD else None

    @property
    def challengers(self) -> list[Listing]:
        return [listing for listing in self.ranking if listing.standing is Standing.CHALLENGER]


@dataclass(frozen=True)
class Standings:
    seasons: tuple[Season, ...]

    @property
    def current(self) -> Season | None:
        """That of the run which started last, so a late arrival does not reopen an old season."""
        return max(
            self.seasons,
            key=lambda s: (max(item.run.started for item in s.listings.values()), s.number),
            default=None,
        )

    def season_of(self, run: str) -> Season | None:
        return next((season for season in self.seasons if run in season.listings), None)


def submission_of(run: BoardRun) -> str | None:
    return run.score.digests.submission if run.score and run.score.digests else None


def rival_of(run: BoardRun) -> str | None:
    """The digest of what took the baseline's side, even if the run ended without a ratio."""
    if run.score is None:
        return None
    if run.score.head_to_head is not None:
        return run.score.head_to_head.rival
    return run.score.digests.rival if run.score.digests else None
