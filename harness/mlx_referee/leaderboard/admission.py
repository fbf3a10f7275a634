"""What may join the log. Whatever is asked twice is appended once."""

from collections.abc import Sequence

from msgspec.structs import replace

from mlx_referee.errors import UsageError
from mlx_referee.formats.board import BoardRuling, BoardRun, Event
from mlx_referee.leaderboard.replay import replay
from mlx_referee.leaderboard.standings import RANKED, Listing, Standing

_HELD = (Standing.IMPLAUSIBLE, Standing.AWAITING_REVIEW)
_WITHDRAWABLE = (*RANKED, *_HELD, Standing.DISQUALIFIED)


def logged_as(log: Sequence[Event], run: BoardRun) -> BoardRun | None:
    """The latest revision of the same run, however it came to the board."""
    for event in reversed(log):
        if isinstance(event, BoardRun) and (
            event.id == run.id or (run.fingerprint and event.fingerprint == run.fingerprint)
        ):
            return event
    return None


def admit_run(log: Sequence[Event], run: BoardRun, *, may_revise: bool) -> BoardRun | None:
    """Only a maintainer `may_revise`: a job's retry brings the artifact from before a review."""
    earlier = logged_as(log, run)
    if earlier is None or (earlier.score is None and run.score is not None):
        return run
    if not may_revise or run.score is None or run.score == earlier.score:
        return None
    if run.score.hold == "awaiting_review":
        return None  # a copy from before the review
    return replace(earlier, score=run.score)


def admit_ruling(log: Sequence[Event], ruling: BoardRuling) -> BoardRuling | None:
    season = replay(log).season_of(ruling.id)
    if season is None:
        raise UsageError(
            f"--id {ruling.id!a}: is not on the board. `referee board show` lists the ids."
        )
    listing = season.listings[ruling.id]
    refusal = _refusal(listing, ruling)
    if refusal is None:
        return ruling
    if listing.rulings and listing.rulings[-1].action == ruling.action:
        return None
    raise UsageError(f'--id {ruling.id}: stands as "{listing.standing}". {refusal}')


def _refusal(listing: Listing, ruling: BoardRuling) -> str | None:
    standing, score = listing.standing, listing.run.score
    if ruling.action == "withdraw":
        return None if standing in _WITHDRAWABLE else "Name an entry that passed."
    if ruling.action == "excuse":
        excusable = listing.attempt is not None and not (score and score.passed)
        return None if excusable else "Name a run that cost an attempt and did not pass."
    if standing is Standing.AWAITING_REVIEW:
        return (
            "Add a review to its public folder and add that again, or run it again with a review."
        )
    if standing in (Standing.IMPLAUSIBLE, Standing.WITHDRAWN):
        return None
    return "Name an entry that is held as implausible, or withdrawn."
