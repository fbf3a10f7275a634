"""The words for where a run stands, and the address that the site links to."""

import pytest

from mlx_referee.leaderboard.ledger import replay
from mlx_referee.leaderboard.site.explanations import Explainer
from mlx_referee.leaderboard.site.repository import repository_url, web_address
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
