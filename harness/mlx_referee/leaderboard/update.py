"""Each change to a board: append what is new to the log, then build the site from all of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlx_referee.contest.comment.finished_run import connect, missing_settings
from mlx_referee.contest.tracks import track_of
from mlx_referee.formats.board import BoardRuling, BoardRun, Event
from mlx_referee.formats.challenge import Challenge
from mlx_referee.leaderboard.admission import admit_ruling, admit_run, logged_as
from mlx_referee.leaderboard.backends import Branch, Home
from mlx_referee.leaderboard.folder import BoardFolder, write_if_changed
from mlx_referee.leaderboard.replay import replay
from mlx_referee.leaderboard.report import describe
from mlx_referee.leaderboard.site.pages import Site, directory_page
from mlx_referee.leaderboard.standings import Standings
from mlx_referee.progress import Progress
from mlx_referee.services.github import GitHubError
from mlx_referee.storage.runner_files import add_to_summary

Proposal = Callable[[Sequence[Event]], tuple[str, Event | None]]
"""From the log as it is now, to the id of the run in question and what is new about it."""


@dataclass(frozen=True)
class Board:
    challenge: Challenge
    home: Home
    progress: Progress

    def add(self, runs: Sequence[BoardRun], *, may_revise: bool) -> list[str]:
        def proposal(run: BoardRun) -> Proposal:
            return lambda log: (
                (logged_as(log, run) or run).id,
                admit_run(log, run, may_revise=may_revise),
            )

        subject = f"Add {', '.join(run.id for run in runs)}"
        return self._change(list(map(proposal, runs)), subject) if runs else []

    def rule(self, ruling: BoardRuling) -> list[str]:
        subject = f"{ruling.action.capitalize()} {ruling.id}"
        return self._change([lambda log: (ruling.id, admit_ruling(log, ruling))], subject)

    def build(self) -> list[str]:
        return self._change([], "Build the site")

    def standings(self) -> Standings:
        return self.home.read(lambda root: replay(BoardFolder(root, self.challenge.name).read()))

    def _change(self, proposals: Sequence[Proposal], subject: str) -> list[str]:
        """Returns what to tell the maintainer."""
        lines = self.home.change(
            lambda root: self._edit(root, proposals), f"{subject} ({self.challenge.name})"
        )
        add_to_summary("\n\n".join(lines))
        if isinstance(self.home, Branch) and not missing_settings():
            try:
                connect().rebuild_pages()
            except GitHubError as error:
                self.progress.warn(f"The branch is up to date, but Pages may not be. {error}")
        return lines

    def _edit(self, root: Path, proposals: Sequence[Proposal]) -> list[str]:
        folder = BoardFolder(root, self.challenge.name)
        log, runs, lines = folder.read(), [], []
        for propose in proposals:
            run, event = propose(log)
            runs.append(run)
            if event is None:
                lines.append(f"The log already has that, for run {run}.")
            else:
                folder.append(event)
                log.append(event)
        # Always, so that a retry mends a site that an interrupted command left behind its log.
        standings = replay(log)
        site = Site(self.challenge, standings, lambda score: track_of(score).summarise(score))
        folder.write_site(site.files())
        write_if_changed(root / "index.html", directory_page(folder.challenges()))
        for run in runs:
            if season := standings.season_of(run):
                lines += describe(season, run)
        return list(dict.fromkeys(lines))
