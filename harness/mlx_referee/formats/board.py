"""What a leaderboard stores: a log of runs and rulings, one file each, that only ever grows."""

from typing import Annotated, Literal

from msgspec import Meta

from mlx_referee.formats.challenge import Attempts, SeasonName
from mlx_referee.formats.score import Score
from mlx_referee.formats.types import Commit, Count, Document, Label, Part, Sha256, Timestamp

MAX_NAME = 100
MAX_TITLE = 256
MAX_REASON = 1000
URL_PATTERN = "^https?://[!-~]{1,500}$"

Person = Annotated[str, Meta(min_length=1, max_length=MAX_NAME)]
RunId = Annotated[str, Meta(pattern="^[0-9a-f][0-9a-f-]{0,39}$", description="a run's id")]
Url = Annotated[str, Meta(pattern=URL_PATTERN, description="an http or https address")]


class Origin(Part, frozen=True, kw_only=True):
    """Whose run it was, by GitHub's word or a maintainer's, never by the artifact's.

    `account` is GitHub's number for the author, which outlasts a change of login.
    """

    author: Person
    account: Count | None = None
    title: Annotated[str, Meta(max_length=MAX_TITLE)] = ""
    pull_request: Count | None = None
    pull_request_url: Url | None = None
    run_url: Url | None = None


class Conditions(Part, frozen=True, kw_only=True):
    """What the runs of one season share. Only an artifact tells which runner it was.

    `rules` is a digest of all else that gives a score its meaning. Version 1 did not record it.
    """

    baseline: Sha256
    bundle: Sha256 | None
    runner: Label | None
    rules: Sha256 | None = None


class Fact(Part, frozen=True, kw_only=True):
    """One row of what a score is about, as its track described it."""

    name: Annotated[str, Meta(max_length=200)]
    result: Annotated[str, Meta(max_length=2000)]


class BoardRun(Document, frozen=True, kw_only=True):
    """One official run, with the [board] rules in force. A later file with its id revises it.

    `score` is null if it left no valid artifact. `fingerprint` is a digest of what it measured,
    which a review leaves as it is.
    """

    SCHEMA = "board-run"

    id: RunId
    started: Timestamp
    commit: Commit | None
    origin: Origin
    conditions: Conditions
    attempts: Attempts
    season: SeasonName
    fingerprint: Sha256 | None
    score: Score | None
    about: Annotated[tuple[Fact, ...], Meta(max_length=200)] = ()

    @property
    def dispatch(self) -> str:
        """From GitHub, an id is the workflow run's number, a dash and the attempt's."""
        return self.id.partition("-")[0]


class BoardRuling(Document, frozen=True, kw_only=True):
    """A maintainer's ruling on the run with this id."""

    SCHEMA = "board-ruling"

    id: RunId
    action: Literal["approve", "withdraw", "excuse"]
    reason: Annotated[str, Meta(min_length=1, max_length=MAX_REASON)]
    by: Person
    time: Timestamp


Event = BoardRun | BoardRuling
DOCUMENTS: tuple[type[Event], ...] = (BoardRun, BoardRuling)
