"""`referee board`: its flags, and what they ask for."""

import os
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from mlx_referee.cli import flags
from mlx_referee.errors import Exit, UsageError

if TYPE_CHECKING:
    from mlx_referee.cli.terminal import Terminal
    from mlx_referee.formats.board import BoardRuling, Origin
    from mlx_referee.leaderboard.update import Board

_RULINGS = {
    "approve": "rank an entry that is held as implausible, or was withdrawn",
    "withdraw": "stop ranking an entry",
    "excuse": "give back the attempt that a run without a score cost",
}
_ORIGIN_FLAGS = ("author", "title", "pull_request", "url")


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)

    def action(name: str, summary: str) -> ArgumentParser:
        own = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        flags.add_challenge(flags.add_verbose(own))
        place = own.add_mutually_exclusive_group()
        place.add_argument("--data", metavar="PATH", help="the board's folder (default: DIR/board)")
        place.add_argument("--branch", metavar="NAME", help="or its branch, on origin")
        return own

    add = action("add", "validate an official run, and add it")
    source = add.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--run-id", metavar="N", type=flags.at_least_one, help="a finished workflow run"
    )
    source.add_argument("--from", dest="folder", metavar="PATH", help="or a public folder")
    add.add_argument("--official-workflow", metavar="FILE", help="default: NAME-official.yml")
    add.add_argument("--author", metavar="LOGIN", help="with --from: whose submission it is")
    add.add_argument("--title", metavar="TEXT", help="with --from: what it does")
    add.add_argument(
        "--pull-request", metavar="N", type=flags.at_least_one, help="with --from: its number"
    )
    add.add_argument("--url", metavar="URL", help="with --from: where the run's log is")
    for name, summary in _RULINGS.items():
        ruling = action(name, summary)
        ruling.add_argument("--id", required=True, help="the run's id on the board")
        ruling.add_argument("--reason", metavar="TEXT", required=True, help="shown on its page")
        ruling.add_argument("--by", metavar="LOGIN", help="who rules (default: $GITHUB_ACTOR)")
    admit = action("admit", "exit 1 if a pull request's author has no attempt left")
    admit.add_argument(
        "--pull-request", metavar="N", type=flags.at_least_one, required=True, help="its number"
    )
    admit.add_argument("--ref", metavar="SHA", required=True, help="the commit to be run")
    admit.add_argument("--runner", metavar="LABEL", default="", help="the run's runner label")
    action("build", "only build the site and the badge again")
    action("show", "print the current season's runs")


def run(arguments: Namespace, terminal: "Terminal") -> int:
    # Imported here and below, because every command loads this module to build its parser.
    from mlx_referee.formats.challenge import read_challenge
    from mlx_referee.leaderboard.backends import BoardFolder, Branch, LocalFolder
    from mlx_referee.leaderboard.site.repository import repository_url
    from mlx_referee.leaderboard.update import Board

    source = Path(arguments.dir)
    challenge = read_challenge(source)
    folder = LocalFolder(Path(arguments.data or source / "board"))
    backend = folder if arguments.branch is None else Branch.of(source, arguments.branch)
    board = Board(challenge, backend, terminal, repository_url(source))
    if arguments.action == "admit":
        return _admit(board, arguments, terminal)
    if arguments.action == "show":
        lines = _show(board, terminal)
    elif arguments.action == "add":
        lines = _add(board, arguments)
    elif arguments.action == "build":
        lines = board.build()
    else:
        lines = board.rule(_ruling(arguments))
    for line in lines:
        terminal.out.print(line, soft_wrap=True)
    page = BoardFolder(folder.path, challenge.name).site / "index.html"
    if backend is folder and page.exists():
        terminal.note(f"The site is at {page}")
    return Exit.PASSED


def _add(board: "Board", arguments: Namespace) -> list[str]:
    from mlx_referee.leaderboard import intake

    source = Path(arguments.dir)
    if arguments.folder is not None:
        added = intake.from_folder(source, Path(arguments.folder), _origin(arguments))
        return board.add([added], may_revise=True)
    if any(getattr(arguments, flag) is not None for flag in _ORIGIN_FLAGS):
        raise UsageError("With --run-id, GitHub says whose run it is. Leave out the other details.")
    runs = intake.from_github(source, arguments.run_id, arguments.official_workflow, board.progress)
    return board.add(runs, may_revise=False)


def _admit(board: "Board", arguments: Namespace, terminal: "Terminal") -> int:
    from mlx_referee.isolation.git import GitError
    from mlx_referee.leaderboard import intake
    from mlx_referee.services.github import GitHubError
    from mlx_referee.storage.runner_files import add_to_summary, set_output

    source, commit = Path(arguments.dir), arguments.ref.strip().lower()
    try:
        run = intake.dispatched(source, arguments.pull_request, commit, arguments.runner)
        refusal = board.refusal(run)
    except (GitError, GitHubError, UsageError) as error:  # the board applies the limit in any case
        terminal.warn(f"The check of the author's attempts is skipped. {error}")
        return Exit.PASSED
    terminal.out.print(refusal or "This run can count.", soft_wrap=True)
    if refusal:
        add_to_summary(refusal)
        set_output("refused", 1)
    return Exit.FAILED if refusal else Exit.PASSED


def _origin(arguments: Namespace) -> "Origin":
    from mlx_referee.formats.board import MAX_NAME, MAX_TITLE, URL_PATTERN, Origin

    if arguments.url is not None and not re.fullmatch(URL_PATTERN, arguments.url):
        raise UsageError("--url: must be an http or https address of up to 500 ASCII characters.")
    if arguments.pull_request is not None and arguments.pull_request >= 10**9:
        raise UsageError("--pull-request: must be a pull request's number.")
    return Origin(
        author=_text("--author", arguments.author, MAX_NAME),
        title=_text("--title", arguments.title, MAX_TITLE) if arguments.title else "",
        pull_request=arguments.pull_request,
        run_url=arguments.url,
    )


def _ruling(arguments: Namespace) -> "BoardRuling":
    from mlx_referee.formats.board import MAX_NAME, MAX_REASON, BoardRuling
    from mlx_referee.formats.types import now

    return BoardRuling(
        id=arguments.id.strip().lower(),
        action=arguments.action,
        reason=_text("--reason", arguments.reason, MAX_REASON),
        by=_text("--by", arguments.by or os.environ.get("GITHUB_ACTOR"), MAX_NAME),
        time=now(),
    )


def _text(flag: str, given: str | None, limit: int) -> str:
    # Bytes that are not UTF-8 reach Python as half characters, which no file can hold.
    text = " ".join((given or "").split()).encode(errors="replace").decode()
    if not 0 < len(text) <= limit:
        raise UsageError(f"{flag}: is needed, with 1 to {limit:,} characters.")
    return text


def _show(board: "Board", terminal: "Terminal") -> list[str]:
    from mlx_referee.formats.text import neutralise
    from mlx_referee.leaderboard.update import next_step, summary_of

    if (season := board.standings().current) is None:
        return ["The board has no runs yet."]
    terminal.out.print(neutralise(season.name), soft_wrap=True)
    unranked = [listing for listing in season.listings.values() if listing.rank is None]
    terminal.table((item.run.id, summary_of(item), None) for item in (*season.ranking, *unranked))
    return next_step(season)
