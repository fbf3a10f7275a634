"""Why a run stands where it does, and who held a season's record. No stranger's text is quoted."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

from mlx_referee.leaderboard.standings import (
    Listing,
    Measure,
    Season,
    Standing,
    beats,
    rival_of,
    submission_of,
)


@dataclass(frozen=True)
class Tenure:
    """One entry's time with the record. It is `restored` if its successor lost the record."""

    listing: Listing
    since: str
    until: str | None
    before: Measure | None
    restored: bool

    def gain(self, par: float) -> str:
        """Say how far it moved the record, or the starting line `par`."""
        if self.restored or self.listing.measure is None:
            return "restored" if self.restored else ""
        new, old = self.listing.measure.value, self.before.value if self.before else par
        return f"{new / old - 1:+.1%}" if old else f"{new:+.3f}"


@dataclass(frozen=True)
class Explainer:
    """Answers questions about one season's runs, each in constant time."""

    season: Season
    current: bool

    @cached_property
    def tenures(self) -> list[Tenure]:
        reigns, found, seen, before = self.season.reigns, [], set(), None
        for reign, following in zip_longest(reigns, reigns[1:]):
            if reign.holder is None:
                before = None
                continue
            listing = self.season.listings[reign.holder]
            until = following.since if following else None
            found.append(Tenure(listing, reign.since, until, before, reign.holder in seen))
            seen.add(reign.holder)
            before = listing.measure
        return found

    def rank(self, listing: Listing) -> str:
        return f"={listing.rank}" if self._sharing[listing.rank] > 1 else str(listing.rank)

    def label(self, listing: Listing) -> str:
        won = listing.standing is Standing.RECORD and not self.current
        return "Season winner" if won else listing.standing

    def rival(self, listing: Listing) -> Listing | None:
        """Find the entry that a head-to-head run faced."""
        digest = rival_of(listing.run)
        return self._entries.get(digest) if digest else None

    def why(self, listing: Listing) -> str:
        """Say what a run's standing means, and why it does or does not hold the record."""
        standing, holder = listing.standing, self.season.holder
        if standing is Standing.RECORD:
            held = "holds the record" if self.current else "held the record when the season ended"
            return f"It {held}. It won by more than the noise, and a second run confirmed that."
        if standing is Standing.CHALLENGER:
            if not self.current:
                return "The season ended before a second run confirmed it."
            claim = "It beats the record" if holder else "It is above the starting line"
            prize = "it" if holder else "the first record"
            return f"{claim} by more than the noise, and takes {prize} if a run confirms that."
        if standing is Standing.UNCONFIRMED and holder is None:
            return "It seemed to earn the first record, but a second run did not agree."
        if standing is not Standing.RANKED:
            return standing.meaning
        if (tenure := self._last_tenures.get(listing.run.id)) and tenure.until:
            return f"It held the record from {tenure.since[:10]} to {tenure.until[:10]}."
        if holder is None or holder.measure is None or listing.measure is None:
            return "It does not beat the starting line by more than the noise, as a record has to."
        if beats(holder.measure, listing.measure):
            return "Its score is under the record by more than the noise."
        return "Its score is within the noise of the record, which only a clear win takes."

    @cached_property
    def _sharing(self) -> Counter[int | None]:
        return Counter(listing.rank for listing in self.season.ranking)

    @cached_property
    def _last_tenures(self) -> dict[str, Tenure]:
        return {tenure.listing.run.id: tenure for tenure in self.tenures}

    @cached_property
    def _entries(self) -> dict[str | None, Listing]:
        """Each submission's ranked run, or else its first with a score, or else its first."""
        runs = list(reversed(self.season.listings.values()))
        scored = [listing for listing in runs if listing.measure]
        return {submission_of(item.run): item for item in (*runs, *scored, *self.season.ranking)}
