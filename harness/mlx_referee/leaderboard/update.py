"""Each change to a board: append what is new to the log, once, then build the site and report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from mlx_referee.errors import UsageError
from mlx_referee.formats.board import BoardRuling, BoardRun, Event
from mlx_referee.formats.challenge import Challenge
from mlx_referee.leaderboard.backends import (
    TOP_PAGE,
    Backend,
    BoardFolder,
    Branch,
    write_if_changed,
)
from mlx_referee.leaderboard.ledger import replay, rival_failed
from mlx_referee.leaderboard.site.explanations import Explainer
from mlx_referee.leaderboard.site.pages import Site, directory_page
from mlx_referee.leaderboard.site.repository import ContestRepository
from mlx_referee.leaderboard.standings import RANKED, Listing, Season, Standing, Standings
from mlx_referee.progress import Progress
from mlx_referee.publish.runs import connect, missing_settings
from mlx_referee.services.github import GitHubError
from mlx_referee.storage.runner_files import add_to_summary

_HELD = (Standing.IMPLAUSIBLE, Standing.AWAITING_REVIEW)
_WITHDRAWABLE = (*RANKED, *_HELD, Standing.DISQUALIFIED)


class _Admitted(NamedTuple):
    run_id: str
    event: Event | None
    """What to append to the log, unless the log already has it."""


_Proposal = Callable[[Sequence[Event]], _Admitted]
"""It is given the log as it is now, and again if another change lands first."""


@dataclass(frozen=True)
class Board:
    challenge: Challenge
    backend: Backend
    progress: Progress
    repository: ContestRepository

    def add(self, runs: Sequence[BoardRun], *, may_revise: bool) -> list[str]:
        if not runs:
            return []
        proposals = [partial(_propose_run, run=run, may_revise=may_revise) for run in runs]
        return self._change(proposals, f"Add {', '.join(run.id for run in runs)}")

    def rule(self, ruling: BoardRuling) -> list[str]:
        subject = f"{ruling.action.capitalize()} {ruling.id}"
        return self._change([partial(_propose_ruling, ruling=ruling)], subject)

    def build(self) -> list[str]:
        return self._change([], "Build the site")

    def refusal(self, run: BoardRun) -> str | None:
        """Say why a run that is about to start could not count, and change nothing."""
        season = replay([*self._read_log(), run]).season_of(run.id)
        if season is None or season.listings[run.id].standing is not Standing.OVER_LIMIT:
            return None
        return (
            f"The author has no attempt left in season {season.number}, of the {run.attempts} that"
            " each has, so nothing is run. A maintainer can excuse a run, or raise board.attempts."
        )

    def standings(self) -> Standings:
        return replay(self._read_log())

    def _read_log(self) -> list[Event]:
        return self.backend.read(lambda root: BoardFolder(root, self.challenge.name).read())

    def _change(self, proposals: Sequence[_Proposal], subject: str) -> list[str]:
        """Apply the proposals, and return what to tell the maintainer."""
        lines = self.backend.change(
            lambda root: self._edit(root, proposals), f"{subject} ({self.challenge.name})"
        )
        add_to_summary("\n\n".join(lines))
        if isinstance(self.backend, Branch) and not missing_settings():
            try:
                connect().rebuild_pages()
            except GitHubError as error:
                self.progress.warn(f"The branch is up to date, but Pages may not be. {error}")
        return lines

    def _edit(self, root: Path, proposals: Sequence[_Proposal]) -> list[str]:
        folder = BoardFolder(root, self.challenge.name)
        log = folder.read()
        run_ids = []
        lines = []
        for propose in proposals:
            run_id, event = propose(log)
            run_ids.append(run_id)
            if event is None:
                lines.append(f"The log already has that, for run {run_id}.")
            else:
                folder.append(event)
                log.append(event)
        # Always, so that a retry mends a site that an interrupted command left behind its log.
        standings = replay(log)
        folder.write_site(Site(self.challenge, standings, self.repository).files())
        write_if_changed(root / TOP_PAGE, directory_page(root, folder.challenges()))
        for run_id in run_ids:
            if season := standings.season_of(run_id):
                lines += describe(season, run_id, current=season is standings.current)
        return list(dict.fromkeys(lines))  # several runs may name the same next step


def _propose_run(log: Sequence[Event], *, run: BoardRun, may_revise: bool) -> _Admitted:
    logged = logged_as(log, run) or run
    return _Admitted(logged.id, admit_run(log, run, may_revise=may_revise))


def _propose_ruling(log: Sequence[Event], *, ruling: BoardRuling) -> _Admitted:
    return _Admitted(ruling.id, admit_ruling(log, ruling))


def logged_as(log: Sequence[Event], run: BoardRun) -> BoardRun | None:
    """Find the latest revision of the same run, however it came to the board."""
    for event in reversed(log):
        if not isinstance(event, BoardRun):
            continue
        if event.id == run.id or (run.fingerprint and event.fingerprint == run.fingerprint):
            return event
    return None


def admit_run(log: Sequence[Event], run: BoardRun, *, may_revise: bool) -> BoardRun | None:
    """Return what to append. Only a maintainer `may_revise`: a job's retry lacks the review."""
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
    """Say why a ruling does not apply to a run, if it does not."""
    standing = listing.standing
    if ruling.action == "withdraw":
        return None if standing in _WITHDRAWABLE else "Name an entry that passed."
    if ruling.action == "excuse":
        if _is_excusable(listing):
            return None
        return "Name a run that cost an attempt and did not pass."
    if standing is Standing.AWAITING_REVIEW:
        return (
            "Add a review to its public folder and add that again, or run it again with a review."
        )
    if standing in (Standing.IMPLAUSIBLE, Standing.WITHDRAWN):
        return None
    return "Name an entry that is held as implausible, or withdrawn."


def _is_excusable(listing: Listing) -> bool:
    score = listing.run.score
    if score and score.passed:
        return False
    if score and (score.noise or rival_failed(score)):  # it may bear on a margin or a holder
        return all(ruling.action != "excuse" for ruling in listing.rulings)
    return listing.attempt is not None


def summary_of(listing: Listing) -> str:
    facts = []
    if listing.rank:
        facts.append(f"#{listing.rank}")
    facts.append(listing.standing)
    if measure := listing.measure:
        facts.append(f"{measure.value:.3f} ({measure.low:.3f} to {measure.high:.3f})")
    facts.append(listing.run.origin.author)
    if listing.attempt:
        facts.append(f"attempt {listing.attempt} of {listing.run.attempts}")
    return ", ".join(facts)


def describe(season: Season, run_id: str, current: bool = True) -> list[str]:
    """Say where a run stands. This is shown as Markdown, so it quotes no stranger's text."""
    listing = season.listings[run_id]
    explain = Explainer(season, current)
    facts = [f"Run {run_id}, in season {season.number}: {explain.why(listing)}"]
    if listing.rank is not None and not explain.is_pending(listing):
        facts.append(f"Its rank is {listing.rank} of {len(season.ranking)}.")
    if listing.attempt is not None:
        facts.append(f"It is attempt {listing.attempt} of {listing.run.attempts} for its author.")
    return [" ".join(facts), *next_step(season)]


def next_step(season: Season) -> list[str]:
    """Say how to confirm the best challenger. If it wins, the others face a new holder."""
    if not season.challengers:
        return []
    challenger = season.challengers[0]
    code = _name_of_code(challenger.run)
    how = f"against {_name_of_code(season.holder.run)}" if season.holder else "once more"
    return [f"To confirm {challenger.run.id}, start an official run of {code} {how}."]


def _name_of_code(run: BoardRun) -> str:
    name = run.commit or f"the submission of {run.id}"
    if run.origin.pull_request:
        return f"{name} (pull request {run.origin.pull_request})"
    return name
