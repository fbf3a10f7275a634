"""The commands under `referee board`."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from mlx_referee.cli.parameters import HERE, ChallengeOperand, GivenTerminal, OfficialWorkflowFlag
from mlx_referee.cli.terminal import Terminal
from mlx_referee.errors import Exit, UsageError
from mlx_referee.flags import FIELDS_ARE_FLAGS, at_least_one, at_most_one, exactly_one, flag
from mlx_referee.formats.text import neutralise
from mlx_referee.storage.files import expand_home

if TYPE_CHECKING:
    from mlx_referee.formats.board import Origin
    from mlx_referee.leaderboard.update import Board

RulingAction = Literal["approve", "withdraw", "excuse"]
RULING_SUMMARIES: dict[RulingAction, str] = {
    "approve": "Rank an entry that is held as implausible, or was withdrawn.",
    "withdraw": "Stop ranking an entry.",
    "excuse": "Give back the attempt that a run without a score cost.",
}
_LOCATION = at_most_one()
_RUN_SOURCE = exactly_one()


@dataclass(frozen=True)
class BoardLocation:
    data: Annotated[
        str | None, flag("PATH", "the board's folder (default: DIR/board)", group=_LOCATION)
    ] = None
    branch: Annotated[str | None, flag("NAME", "or its branch, on origin", group=_LOCATION)] = None

    def folder(self, source: Path) -> Path:
        return expand_home(self.data) if self.data else source / "board"


@dataclass(frozen=True)
class OriginFlags:
    """What the user says about a run that comes from a folder."""

    author: Annotated[str | None, flag("LOGIN", "with --from: whose submission it is")] = None
    title: Annotated[str | None, flag("TEXT", "with --from: what it does")] = None
    pull_request: Annotated[
        int | None, flag("N", "with --from: its number", parse=at_least_one)
    ] = None
    url: Annotated[str | None, flag("URL", "with --from: where the run's log is")] = None


_LocationFlags = Annotated[BoardLocation, FIELDS_ARE_FLAGS]
_DEFAULT_LOCATION = BoardLocation()
_NO_ORIGIN = OriginFlags()


def add(
    source: ChallengeOperand = HERE,
    /,
    *,
    location: _LocationFlags = _DEFAULT_LOCATION,
    run_id: Annotated[
        int | None, flag("N", "a finished workflow run", parse=at_least_one, group=_RUN_SOURCE)
    ] = None,
    folder: Annotated[
        Path | None, flag("PATH", "or a public folder", name="--from", group=_RUN_SOURCE)
    ] = None,
    official_workflow: OfficialWorkflowFlag = None,
    origin: Annotated[OriginFlags, FIELDS_ARE_FLAGS] = _NO_ORIGIN,
    terminal: GivenTerminal,
) -> int:
    """Validate an official run, and add it."""
    from mlx_referee.leaderboard import intake

    board = _open(source, location, terminal)
    if folder is not None:
        run = intake.from_folder(source, folder, _checked_origin(origin))
        lines = board.add([run], may_revise=True)
    elif run_id is not None and origin == _NO_ORIGIN:
        runs = intake.from_github(source, run_id, official_workflow, terminal)
        lines = board.add(runs, may_revise=False)
    else:
        raise UsageError("With --run-id, GitHub says whose run it is. Leave out the other details.")
    _print(lines, terminal)
    _point_to_site(board, source, location, terminal)
    return Exit.PASSED


def ruling_command(action: RulingAction) -> Callable[..., int]:
    """Make the command that records a ruling of this kind."""

    def rule(
        source: ChallengeOperand = HERE,
        /,
        *,
        location: _LocationFlags = _DEFAULT_LOCATION,
        run_id: Annotated[str, flag("ID", "the run's id on the board", name="--id")],
        reason: Annotated[str, flag("TEXT", "shown on its page")],
        by: Annotated[str | None, flag("LOGIN", "who rules (default: $GITHUB_ACTOR)")] = None,
        terminal: GivenTerminal,
    ) -> int:
        from mlx_referee.formats.board import MAX_NAME, MAX_REASON, BoardRuling
        from mlx_referee.formats.types import now

        board = _open(source, location, terminal)
        ruling = BoardRuling(
            id=run_id.strip().lower(),
            action=action,
            reason=_checked_text("--reason", reason, MAX_REASON),
            by=_checked_text("--by", by or os.environ.get("GITHUB_ACTOR"), MAX_NAME),
            time=now(),
        )
        _print(board.rule(ruling), terminal)
        _point_to_site(board, source, location, terminal)
        return Exit.PASSED

    return rule


def admit(
    source: ChallengeOperand = HERE,
    /,
    *,
    location: _LocationFlags = _DEFAULT_LOCATION,
    pull_request: Annotated[int, flag("N", "its number", parse=at_least_one)],
    ref: Annotated[str, flag("SHA", "the commit to be run")],
    runner: Annotated[str, flag("LABEL", "the run's runner label")] = "",
    terminal: GivenTerminal,
) -> int:
    """Exit 1 if a pull request's author has no attempt left."""
    from mlx_referee.isolation.git import GitError
    from mlx_referee.leaderboard import intake
    from mlx_referee.services.github import GitHubError
    from mlx_referee.storage.runner_files import add_to_summary, set_output

    board = _open(source, location, terminal)
    commit = ref.strip().lower()
    try:
        run = intake.dispatched(source, pull_request, commit, runner)
        refusal = board.refusal(run)
    except (GitError, GitHubError, UsageError) as error:  # the board applies the limit in any case
        terminal.warn(f"The check of the author's attempts is skipped. {error}")
        return Exit.PASSED
    if not refusal:
        _print(["This run can count."], terminal)
        return Exit.PASSED
    _print([refusal], terminal)
    add_to_summary(refusal)
    set_output("refused", 1)
    return Exit.FAILED


def build(
    source: ChallengeOperand = HERE,
    /,
    *,
    location: _LocationFlags = _DEFAULT_LOCATION,
    terminal: GivenTerminal,
) -> int:
    """Only build the site and the badge again."""
    board = _open(source, location, terminal)
    _print(board.build(), terminal)
    _point_to_site(board, source, location, terminal)
    return Exit.PASSED


def show(
    source: ChallengeOperand = HERE,
    /,
    *,
    location: _LocationFlags = _DEFAULT_LOCATION,
    terminal: GivenTerminal,
) -> int:
    """Print the current season's runs."""
    from mlx_referee.leaderboard.update import next_step, summary_of

    board = _open(source, location, terminal)
    season = board.standings().current
    if season is None:
        _print(["The board has no runs yet."], terminal)
    else:
        _print([neutralise(season.name)], terminal)
        unranked = [listing for listing in season.listings.values() if listing.rank is None]
        listings = [*season.ranking, *unranked]
        terminal.table((listing.run.id, summary_of(listing), None) for listing in listings)
        _print(next_step(season), terminal)
    _point_to_site(board, source, location, terminal)
    return Exit.PASSED


def _open(source: Path, location: BoardLocation, terminal: Terminal) -> "Board":
    from mlx_referee.formats.challenge import read_challenge
    from mlx_referee.leaderboard.backends import Branch, LocalFolder
    from mlx_referee.leaderboard.site.repository import contest_repository
    from mlx_referee.leaderboard.update import Board

    challenge = read_challenge(source)
    backend: LocalFolder | Branch
    if location.branch is None:
        backend = LocalFolder(location.folder(source))
    else:
        backend = Branch.of(source, location.branch)
    return Board(challenge, backend, terminal, contest_repository(source, challenge.name))


def _print(lines: Sequence[str], terminal: Terminal) -> None:
    for line in lines:
        terminal.out.print(line, soft_wrap=True)


def _point_to_site(
    board: "Board", source: Path, location: BoardLocation, terminal: Terminal
) -> None:
    """Say where the site's first page is, if the board is a folder that has one."""
    from mlx_referee.leaderboard.backends import BoardFolder

    page = BoardFolder(location.folder(source), board.challenge.name).site / "index.html"
    if location.branch is None and page.exists():
        terminal.note(f"The site is at {page}")


def _checked_origin(given: OriginFlags) -> "Origin":
    from mlx_referee.formats.board import MAX_NAME, MAX_TITLE, URL_PATTERN, Origin

    if given.url is not None and not re.fullmatch(URL_PATTERN, given.url):
        raise UsageError("--url: must be an http or https address of up to 500 ASCII characters.")
    if given.pull_request is not None and given.pull_request >= 10**9:
        raise UsageError("--pull-request: must be a pull request's number.")
    return Origin(
        author=_checked_text("--author", given.author, MAX_NAME),
        title=_checked_text("--title", given.title, MAX_TITLE) if given.title else "",
        pull_request=given.pull_request,
        run_url=given.url,
    )


def _checked_text(flag_name: str, given: str | None, limit: int) -> str:
    one_line = " ".join((given or "").split())
    # Bytes that are not UTF-8 reach Python as half characters, which no file can hold.
    text = one_line.encode(errors="replace").decode()
    if not 0 < len(text) <= limit:
        raise UsageError(f"{flag_name}: is needed, with 1 to {limit:,} characters.")
    return text
