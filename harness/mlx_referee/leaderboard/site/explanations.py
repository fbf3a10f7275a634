"""Why a run stands where it does, and who held a season's record. No stranger's text is quoted."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

from mlx_referee.leaderboard.standings import (
    Listing,
    MeasuredValue,
    Season,
    Standing,
    beats,
    rival_of,
    submission_of,
)

_KEPT_OUT = (
    Standing.IMPLAUSIBLE,
    Standing.AWAITING_REVIEW,
    Standing.WITHDRAWN,
    Standing.DISQUALIFIED,
    Standing.FAILED,
)


@dataclass(frozen=True)
class Tenure:
    """One entry's time with the record. It is `restored` if its successor lost the record."""

    listing: Listing
    since: str
    until: str | None
    successor: Listing | None
    before: MeasuredValue | None
    restored: bool

    def gain(self, par: float) -> str:
        """Say how far it moved the record, or the starting line `par`."""
        if self.restored:
            return "restored"
        if self.listing.measure is None:
            return ""
        new = self.listing.measure.value
        old = self.before.value if self.before else par
        return f"{new / old - 1:+.1%}" if old else f"{new:+.3f}"


@dataclass(frozen=True)
class Explainer:
    """Answers questions about one season's runs, each in constant time."""

    season: Season
    current: bool

    @cached_property
    def tenures(self) -> list[Tenure]:
        reigns = self.season.reigns
        tenures = []
        earlier_holders = set()
        before = None
        for reign, following in zip_longest(reigns, reigns[1:]):
            if reign.holder is None:
                before = None
                continue
            listing = self.season.listings[reign.holder]
            successor = following.holder if following else None
            tenure = Tenure(
                listing=listing,
                since=reign.since,
                until=following.since if following else None,
                successor=self.season.listings[successor] if successor else None,
                before=before,
                restored=reign.holder in earlier_holders,
            )
            tenures.append(tenure)
            earlier_holders.add(reign.holder)
            before = listing.measure
        return tenures

    @cached_property
    def waiting(self) -> list[Listing]:
        """The challengers that a second run can still confirm, the best first."""
        return self.season.challengers if self.current else []

    @cached_property
    def unranked(self) -> Counter[str]:
        """How many runs have each standing that keeps an entry out of the ranking."""
        standings = (listing.standing for listing in self.season.listings.values())
        return Counter(standing.lower() for standing in standings if standing in _KEPT_OUT)

    def is_pending(self, listing: Listing) -> bool:
        """Say whether it is clearly above the holder, so that "=1" would misstate both."""
        challenges = listing.standing is Standing.CHALLENGER
        return challenges and self.current and self.season.holder is not None

    def remark(self, listing: Listing) -> str:
        """Say in a few words why an entry at the top of the ranking does not hold the record."""
        if listing.standing is Standing.CHALLENGER:
            return (
                "Waiting for a second run"
                if self.current
                else "Not confirmed before the season ended"
            )
        if listing.standing is Standing.UNCONFIRMED:
            return "A second run did not agree"
        if listing.standing is Standing.RANKED and listing.rank == 1 and self.season.holder:
            return "Within the noise of the record"
        return ""

    def past_tenure(self, listing: Listing) -> Tenure | None:
        """Return a former holder's last time with the record."""
        tenure = self._last_tenures.get(listing.run.id)
        return tenure if tenure and tenure.until else None

    def rank(self, listing: Listing) -> str:
        if self.is_pending(listing):
            return "pending"
        shared = self._entries_at_rank[listing.rank] > 1
        return f"={listing.rank}" if shared else str(listing.rank)

    def label(self, listing: Listing) -> str:
        won = listing.standing is Standing.RECORD and not self.current
        return "Season winner" if won else listing.standing

    def rival(self, listing: Listing) -> Listing | None:
        """Find the entry that a head-to-head run faced."""
        digest = rival_of(listing.run)
        return self._entries.get(digest) if digest else None

    def why(self, listing: Listing) -> str:
        """Say what a run's standing means, and why it does or does not hold the record."""
        standing = listing.standing
        if standing is Standing.RECORD:
            held = "holds the record" if self.current else "held the record when the season ended"
            return f"It {held}. It won by more than the noise, and a second run confirmed that."
        if standing is Standing.CHALLENGER:
            return self._why_a_challenger()
        if standing is Standing.UNCONFIRMED and self.season.holder is None:
            return "It seemed to earn the first record, but a second run did not agree."
        if standing is Standing.RANKED:
            return self._why_only_ranked(listing)
        return standing.meaning

    def _why_a_challenger(self) -> str:
        if not self.current:
            return "The season ended before a second run confirmed it."
        if self.season.holder:
            return (
                "It beats the record by more than the noise, and takes it if a run confirms that."
            )
        return (
            "It is above the starting line by more than the noise, and takes the first record if"
            " a run confirms that."
        )

    def _why_only_ranked(self, listing: Listing) -> str:
        tenure = self.past_tenure(listing)
        if tenure and tenure.until:
            return f"It held the record from {tenure.since[:10]} to {tenure.until[:10]}."
        holder = self.season.holder
        if holder is None or holder.measure is None or listing.measure is None:
            return "It does not beat the starting line by more than the noise, as a record has to."
        if beats(holder.measure, listing.measure):
            return "Its score is under the record by more than the noise."
        return "Its score is within the noise of the record, which only a clear win takes."

    @cached_property
    def _entries_at_rank(self) -> Counter[int | None]:
        ranking = self.season.ranking
        return Counter(listing.rank for listing in ranking if not self.is_pending(listing))

    @cached_property
    def _last_tenures(self) -> dict[str, Tenure]:
        return {tenure.listing.run.id: tenure for tenure in self.tenures}

    @cached_property
    def _entries(self) -> dict[str | None, Listing]:
        """Each submission's ranked run, or else its first with a score, or else its first."""
        listings = self.season.listings.values()
        scored = [listing for listing in listings if listing.measure]
        entries: dict[str | None, Listing] = {}
        for listing in (*self.season.ranking, *scored, *listings):
            entries.setdefault(submission_of(listing.run), listing)
        return entries
