import json
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import jsonschema
import pytest

from mlx_referee.cli import main
from mlx_referee.formats.faults import load_schema
from mlx_referee.isolation.git import GitError
from mlx_referee.leaderboard.backends import MAX_PUSHES, BoardFolder, Branch
from mlx_referee.leaderboard.ledger import replay
from mlx_referee.leaderboard.standings import Standing
from support.board import Contest, sha
from support.challenges import REFEREE, commit_all, git, referee
from support.github import FORK, TOKEN, reply, zipped

BRANCH = ("--branch", "leaderboard")


@pytest.fixture
def contest(tmp_path):
    return Contest.at(tmp_path / "contest")


@pytest.fixture
def origin(contest, tmp_path):
    commit_all(contest.path)
    git(tmp_path, "clone", "--quiet", "--bare", contest.path, "origin.git")
    git(contest.path, "remote", "add", "origin", "../origin.git")
    return tmp_path / "origin.git"


@pytest.fixture
def board(contest, capsys):
    def board(action, *flags, expect=0):
        code = main(["board", action, str(contest.path), *map(str, flags)])
        text = "".join(capsys.readouterr())
        assert code == expect, text
        return text

    board.add = lambda folder, *flags, **options: board(
        "add", "--from", folder, "--author", "author-1", *flags, **options
    )
    board.folder = BoardFolder(contest.path / "board", "contest")
    board.season = lambda: replay(board.folder.read()).current
    return board


@pytest.fixture
def hosted(github, monkeypatch, tmp_path):
    settings = {**github.env, "GITHUB_TOKEN": TOKEN, "GITHUB_STEP_SUMMARY": tmp_path / "summary"}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    github.add_pull(7, sha("a"), title="@everyone <b>")
    return github


def on_branch(contest):
    return Branch.of(contest.path, "leaderboard").read(lambda r: BoardFolder(r, "contest").read())


def test_a_plain_folder_takes_a_run_its_confirmation_and_a_withdrawal(contest, board):
    first = contest.result("a", 1.2)
    assert f"start an official run of {sha('a')} once more" in board.add(first)
    assert "already has that" in board.add(first)
    assert "took the record" in board.add(contest.result("a", 1.2))
    assert f"of {sha('b')} against {sha('a')}" in board.add(contest.result("b", 1.3))
    assert "1.200×" in (board.folder.site / "badge.svg").read_text()
    run = board.season().holder.run.id
    assert f"{run} │ #1, Record, 1.200" in board("show")
    for _ in range(2):
        board("withdraw", "--id", run, "--reason", "It skips a layer.", "--by", "maintainer-1")
    assert "none yet" in (board.folder.site / "badge.svg").read_text()
    assert "It skips a layer." in (board.folder.site / f"runs/{run}.html").read_text()

    files = sorted((board.folder.site / "log").iterdir())
    assert [path.stem[7:] for path in files] == ["run", "run", "run", "ruling"]
    for path in files:
        jsonschema.validate(json.loads(path.read_text()), load_schema(f"board-{path.stem[7:]}"))


def test_a_head_to_head_run_moves_the_record_and_is_no_entry(contest, board):
    for code, speedup in (("a", 1.2), ("a", 1.2), ("b", 1.3)):
        board.add(contest.result(code, speedup))
    assert "took the record" in board.add(contest.result("b", 1.08, rival="a"))
    ranking = [(listing.rank, listing.run.commit) for listing in board.season().ranking]
    assert ranking == [(1, sha("b")), (2, sha("a"))]
    match = board.folder.site / f"runs/{board.season().holder.related[0]}.html"
    assert "Against its rival" in match.read_text()


def test_merging_a_winner_keeps_the_season_and_a_new_baseline_ends_it(contest, board):
    for _ in range(2):
        board.add(contest.result("a", 1.2))
    contest.use("faster", "submission")
    board.add(contest.result("b", 1.1))
    assert (board.season().number, len(board.season().ranking)) == (1, 2)
    assert board.season().holder is not None

    contest.use("faster", "baseline")
    contest.set(board={"season": "Fused baseline"})
    board.add(contest.result("b", 1.05))
    assert (board.season().name, len(board.season().ranking)) == ("Fused baseline", 1)
    assert "Past season" in (board.folder.site / "season-1.html").read_text()


def test_the_challenge_sets_the_limit_on_attempts(contest, board):
    contest.set(board={"attempts": 1})
    board.add(contest.result("a", 1.1))
    assert "no attempt left" in board.add(contest.result("b", 1.2))


def test_a_preview_a_forgery_and_another_challenges_run_are_refused(contest, board):
    assert "never ranks" in board.add(contest.result("a", 1.2, "preview"), expect=2)
    forged, stale = contest.result("a", 1.2), contest.result("a", 1.2)
    score = json.loads((forged / "score.json").read_text())
    (forged / "score.json").write_text(json.dumps({**score, "score": 9.0}))
    assert "score is not what the records give" in board.add(forged, expect=1)
    contest.append("time.sleep(1)", "baseline/runtime.py")
    assert "The baseline digest differs" in board.add(stale, expect=1)
    assert not board.folder.root.exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--author", " "], "--author: is needed"),
        (["--title", "x" * 257], "1 to 256 characters"),
        (["--url", "javascript:alert(1)"], "--url: must be"),
        (["--pull-request", "1000000000"], "--pull-request: must be"),
        (["--data", "{}"], "holds other files"),
        (["--data", "{}/challenge.toml"], "Name a writable folder"),
        (BRANCH, "no repository with an origin"),
    ],
)
def test_bad_input_names_its_flag(contest, board, flags, message):
    flags = [flag.format(contest.path) for flag in flags]
    assert message in board.add(contest.result("a", 1.2), *flags, expect=2)


def test_a_build_mends_the_site_from_the_log_and_names_a_damaged_file(contest, board):
    board.add(contest.result("a", 1.2))
    site = board.folder.site
    before = {path: path.read_bytes() for path in site.rglob("*.html")}
    shutil.rmtree(site / "runs")
    (site / "season-9.html").touch()
    board("build")
    assert {path: path.read_bytes() for path in site.rglob("*.html")} == before
    (site / "log/000001-run.json").write_text("{")
    assert "000001-run.json: line 1" in board("build", expect=2)


@pytest.mark.parametrize("home", [(), BRANCH], ids=["folder", "branch"])
@pytest.mark.slow
def test_runs_that_finish_together_all_land_once(contest, origin, board, home):
    folders = [contest.result(code, 1.2) for code in "abc"]
    command = [*REFEREE, "board", "add", contest.path, *home, "--author", "author-1", "--from"]
    processes = [subprocess.Popen([*command, folder]) for folder in (*folders, folders[0])]
    assert [process.wait() for process in processes] == [0] * 4
    log = on_branch(contest) if home else board.folder.read()
    assert sorted(run.commit for run in log) == sorted(map(sha, "abc"))


def test_the_loser_of_a_race_starts_again_from_the_winners_commit(contest, origin, board):
    board.add(contest.result("a", 1.2), *BRANCH)
    seen = []

    def edit(root):
        seen.append(len(BoardFolder(root, "contest").read()))
        if len(seen) == 1:
            board.add(contest.result("b", 1.1), *BRANCH)
        (root / "note").touch()

    Branch.of(contest.path, "leaderboard").change(edit, "Add a note")
    assert (seen, git(origin, "rev-list", "--count", "leaderboard")) == ([1, 2], "3")


def test_a_change_that_always_loses_the_race_waits_between_tries_and_then_gives_up(
    contest, origin, monkeypatch
):
    branch = Branch.of(contest.path, "leaderboard")
    pauses = []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=pauses.append))

    def edit(root):
        branch.change(lambda other: (other / f"winner-{len(pauses)}").touch(), "Win")
        (root / "loser").touch()

    with pytest.raises(GitError, match=f"reached leaderboard first, {MAX_PUSHES} times"):
        branch.change(edit, "Lose")
    assert len(pauses) == MAX_PUSHES - 1
    assert pauses[0] <= 0.2 < max(pauses) <= 10
    assert "loser" not in git(origin, "ls-tree", "--name-only", "leaderboard")


def test_the_branch_holds_only_the_board_and_a_retry_adds_no_commit(contest, origin, board):
    folder = contest.result("a", 1.2)
    for _ in range(2):
        board.add(folder, *BRANCH)
    assert git(origin, "rev-list", "--count", "leaderboard") == "1"
    names = git(origin, "ls-tree", "--name-only", "leaderboard").split()
    assert names == [".nojekyll", ".referee-board", "contest", "index.html"]
    assert git(contest.path, "status", "--porcelain") == ""
    assert "holds other files" in board.add(folder, "--branch", "main", expect=2)


def test_a_refused_push_is_explained(contest, origin, board):
    (hook := origin / "hooks/pre-receive").write_text("#!/bin/sh\necho protected branch; exit 1")
    hook.chmod(0o755)
    text = board.add(contest.result("a", 1.2), *BRANCH, expect=3)
    assert "protected branch" in text
    assert "contents: write" in text


@pytest.mark.parametrize("is_github", [True, False])
def test_git_gives_the_token_only_to_githubs_own_address(
    contest, origin, board, httpserver, monkeypatch, is_github
):
    url = httpserver.url_for("/contest.git")
    httpserver.expect_request("/contest.git/info/refs").respond_with_data("", 403)
    git(contest.path, "remote", "set-url", "origin", url)
    monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
    monkeypatch.setenv(
        "GITHUB_SERVER_URL", httpserver.url_for("" if is_github else "/other").rstrip("/")
    )
    assert TOKEN not in board("show", *BRANCH, expect=3)
    ((request, _),) = httpserver.log
    assert (request.authorization and request.authorization.password) == (
        TOKEN if is_github else None
    )


def test_github_says_whose_run_it_is_and_pages_is_asked_to_build(
    contest, origin, board, hosted, tmp_path
):
    hosted.has_pages, folder = True, contest.result("a", 1.2)
    run = hosted.add_official(7, sha("a"), zipped(folder))
    board("add", "--run-id", run, *BRANCH)
    assert hosted.pages_builds == 1
    hosted.intercept = lambda request, answer: (
        answer() if request.method == "GET" else reply({"message": "no"}, 403)
    )
    assert "pages: write" in board("add", "--run-id", run, *BRANCH)
    assert "already has that" in board.add(folder, *BRANCH)
    (entry,) = on_branch(contest)
    assert (entry.id, entry.origin.author, entry.origin.account) == (f"{run}-1", "author", 20)
    assert entry.origin.run_url == f"https://github.example/runs/{run}/attempts/1"
    summary = (tmp_path / "summary").read_text()
    assert ("Its rank is 1 of 1" in summary, "@everyone" in summary) == (True, False)


def test_only_what_github_calls_official_reaches_the_board(contest, board, hosted):
    archive = zipped(contest.result("a", 1.2))
    for run in (
        hosted.add_preview(sha("a"), archive),
        hosted.add_official(7, sha("a"), archive, head_repository=FORK),
        hosted.add_official(7, sha("a"), archive, status="in_progress"),
        hosted.add_official(7, sha("a")[:7], None),
    ):
        board("add", "--run-id", run)
    assert board.folder.read() == []


def test_a_run_without_a_valid_artifact_costs_an_attempt_even_if_it_is_run_again(
    contest, board, hosted
):
    run = hosted.add_official(7, sha("a"), None, conclusion="cancelled")
    hosted.run_again(run, zipped(contest.result("a", 1.2, "preview")))
    hosted.run_again(run, zipped(contest.result("another commit", 1.2)))
    hosted.run_again(run, zipped(contest.result("a", 1.2)), conclusion="success")
    board("add", "--run-id", run)
    assert [(item.standing, item.attempt) for item in board.season().listings.values()] == [
        *((Standing.LOST, attempt) for attempt in (1, 2, 3)),
        (Standing.CHALLENGER, 4),
    ]
    board("excuse", "--id", f"{run}-1", "--reason", "The runner died.", "--by", "maintainer-1")
    assert board.season().listings[f"{run}-1"].attempt is None


def test_an_artifact_that_turns_up_replaces_its_loss_and_one_that_expires_does_not(
    contest, board, hosted
):
    run = hosted.add_official(7, sha("a"), None)
    board("add", "--run-id", run)
    hosted.artifacts[run, 1] = zipped(contest.result("a", 1.2))
    board("add", "--run-id", run)
    hosted.artifacts.clear()
    board("add", "--run-id", run)
    (listing,) = board.season().listings.values()
    assert (listing.rank, listing.attempt) == (1, 1)


def test_the_board_never_imports_mlx(contest):
    command = [sys.executable, "-X", "importtime", "-m", "mlx_referee"]
    flags = ["--from", contest.result("a", 1.2), "--author", "author-1"]
    log = referee("board", "add", contest.path, *flags, command=command, expect=0).stderr
    imported = {line.split("|")[-1].strip().split(".")[0] for line in log.split(os.linesep)}
    assert "jinja2" in imported
    assert not imported & {"mlx", "mlx_lm", "huggingface_hub", "tomlkit", "transformers"}


def test_swapping_the_weights_starts_a_season_and_more_attempts_do_not(contest, board):
    board.add(contest.result("a", 1.2))
    contest.set(board={"attempts": 30})
    board.add(contest.result("b", 1.2))
    contest.set(score={"decode_weight": 0.25, "prefill_weight": 0.75})
    board.add(contest.result("a", 1.2))
    assert [len(season.ranking) for season in replay(board.folder.read()).seasons] == [2, 1]


def test_a_challenge_named_like_the_top_page_gets_a_site_beside_it(contest, board):
    file, root = contest.path / "challenge.toml", contest.path / "board"
    file.write_text(file.read_text().replace('name = "contest"', 'name = "index.html"'))
    for _ in range(2):
        told = board.add(contest.result("a", 1.2))
    assert "took the record" in told
    (link,) = re.findall(r'<a href="([^"]+)">index\.html</a>', (root / "index.html").read_text())
    assert "author-1" in (root / link).read_text()


def test_an_author_over_the_limit_is_told_at_dispatch(contest, board, hosted, tmp_path):
    def admit(code, expect, runner="timing", pull=7):
        flags = ["--pull-request", pull, "--ref", sha(code), "--runner", runner]
        return board("admit", *flags, expect=expect)

    contest.set(board={"attempts": 1})
    admit("a", 0)
    board("add", "--from", contest.result("a", 1.2), "--author", "author")
    assert "no attempt left" in admit("b", 1)
    assert "no attempt left" in (tmp_path / "summary").read_text()
    admit("a", 0)  # its confirmation
    admit("b", 0, runner="another season")
    assert "is skipped" in admit("b", 0, pull=8)
    assert len(board.folder.read()) == 1
