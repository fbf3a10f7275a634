"""The words for where a run stands, and the address that the site links to."""

import pytest
from msgspec.structs import replace

from mlx_referee.contest.tracks import track_of
from mlx_referee.errors import Code
from mlx_referee.formats.score import Gates
from mlx_referee.leaderboard.ledger import replay
from mlx_referee.leaderboard.site.explanations import Explainer
from mlx_referee.leaderboard.site.repository import contest_repository, repository_url, web_address
from mlx_referee.leaderboard.site.skips import skip_reason
from mlx_referee.leaderboard.update import describe
from support.board import Log
from support.challenges import git


def why(log, run, current=True):
    return Explainer(replay(log).current, current).why(log(run))


def test_no_entry_is_said_to_beat_a_record_that_does_not_exist():
    log = Log()
    first, level = log.run("a", 1.3), log.run("b", 1.0)
    assert why(log, first).startswith("It is above the starting line by more than the noise")
    assert "beats the record" not in describe(replay(log).current, first)[0]
    assert why(log, level).startswith("It does not beat the starting line")
    again = log.run("a", 1.0)
    assert why(log, first).startswith("It seemed to earn the first record")
    assert log(again).standing == "Challenge failed"


def test_each_ranked_entry_is_told_why_it_does_or_does_not_hold_the_record():
    log = Log()
    former, holder = log.record("a", 1.2), log.record("b", 1.4, rival="a")
    under, challenger = log.run("c", 1.3), log.run("d", 1.6)
    assert why(log, former) == "It held the record from 2026-01-01 to 2026-01-01."
    assert why(log, holder).startswith("It holds the record.")
    assert why(log, under) == "Its score is under the record by more than the noise."
    assert why(log, challenger).startswith("It beats the record by more than the noise")
    assert why(log, holder, current=False).startswith("It held the record when the season ended.")
    assert why(log, challenger, current=False).startswith("The season ended before")


def test_a_first_draft_record_gains_in_points_and_a_restored_one_gains_nothing():
    log = Log("draft")
    log.record("a", 0.25)
    log.rule("withdraw", log.record("b", 0.5, rival="a"))
    tenures = Explainer(replay(log).current, current=True).tenures
    assert [tenure.gain(0) for tenure in tenures] == ["+0.250", "+100.0%", "restored"]


@pytest.mark.parametrize(
    ("remote", "address"),
    [
        ("https://git.example/owner/name.git", "https://git.example/owner/name"),
        ("https://me:p@ss@git.example:8443/a/b.c/", "https://git.example:8443/a/b.c"),
        ("git@git.example:owner/name.git", "https://git.example/owner/name"),
        ("ssh://git@git.example:22/owner/name", "https://git.example/owner/name"),
        ("https://git.example/owner/name?token=secret", None),
        ("javascript://git.example/owner/name", None),
        ("/srv/owner/name.git", None),
        ("", None),
    ],
)
def test_a_remote_becomes_a_web_address_without_its_secrets(remote, address):
    assert web_address(remote) == address


def test_the_repository_is_the_workflows_or_else_the_origin(tmp_path, monkeypatch):
    assert repository_url(tmp_path) is None
    git(tmp_path, "init", "--quiet")
    git(tmp_path, "remote", "add", "origin", "git@git.example:fork/name.git")
    assert repository_url(tmp_path) == "https://git.example/fork/name"
    monkeypatch.setenv("GITHUB_SERVER_URL", "https://git.example")
    monkeypatch.setenv("GITHUB_REPOSITORY", "owner/name")
    assert repository_url(tmp_path) == "https://git.example/owner/name"


COMMIT = "a" * 40
WHEEL = ".github/referee/mlx_referee-1-py3-none-any.whl"


@pytest.mark.parametrize(
    ("uses", "file", "requirement"),
    [
        (
            f"owner/tool/actions/board@{COMMIT}",
            WHEEL,
            f"git+https://github.com/owner/tool@{COMMIT}",
        ),
        ("./tool/actions/board", "tool/pyproject.toml", "./tool"),
        ("./.github/referee", WHEEL, WHEEL),
        ("./.github/referee/actions/board", ".github/referee/LICENSE", None),
    ],
)
def test_a_visitor_is_told_to_install_the_referee_that_judges(tmp_path, uses, file, requirement):
    git(tmp_path, "init", "--quiet")
    for name in (".github/workflows/fast-board.yml", "contest/challenge.toml", file):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"- uses: {uses}\n")
    repository = contest_repository(tmp_path / "contest", "fast")
    assert repository.requirement == requirement
    assert repository.command("check") == "referee check contest"


def test_a_challengers_rank_is_pending_only_while_it_can_take_a_record():
    log = Log()
    holder = log.record("a", 1.2)
    challenger = log.run("b", 1.4)
    season = replay(log).current
    for current, ranks in ((True, ["1", "pending"]), (False, ["=1", "=1"])):
        explain = Explainer(season, current)
        assert [explain.rank(log(run)) for run in (holder, challenger)] == ranks
    assert "Its rank is" not in describe(season, challenger)[0]


def reasons(score):
    rows = track_of(score).summarise(score)
    return {row.name: skip_reason(row, score) for row in rows if row.outcome == "skipped"}


def test_a_skipped_gate_says_why():
    log = Log()
    passed = log(log.run("a", 1.2)).run.score
    unasked = replace(passed, gates=Gates(correctness="passed", fidelity="passed"))
    assert set(reasons(unasked).values()) == {"This run asked no questions."}

    answered = replace(unasked.gates, first_token="passed", short_answers="passed")
    for verdicts, reason in ((None, "The judge had no API key"), (3, "Too few answers")):
        metrics = replace(passed.metrics, semantic_gpqa_case_count=verdicts)
        assert reasons(replace(passed, gates=answered, metrics=metrics))["Semantic"].startswith(
            reason
        )

    crashed = replace(log(log.run("b", fault=Code.CRASHED)).run.score, gates=Gates())
    assert set(reasons(crashed).values()) == {"The run ended before this was decided."}

    drafts = Log("draft")
    unreviewed = drafts(drafts.run("c", 0.5, hold="awaiting_review")).run.score
    assert reasons(unreviewed) == {"Review": "No review has decided it for this run."}
