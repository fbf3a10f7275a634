import os
import re
import subprocess
import time

import pytest

from mlx_referee.cli import main
from mlx_referee.contest.comment.conflicts import POLL_SECONDS, POLLS, notice
from support.board import Contest, sha
from support.challenges import commit_all, git
from support.github import TOKEN, reply


@pytest.fixture
def tell(github, monkeypatch, tmp_path):
    for name, value in {**github.env, "GITHUB_TOKEN": TOKEN}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    contest = Contest.at(tmp_path / "contest")

    def tell():
        assert main(["comment", str(contest.path), "--conflicts"]) == 0

    return tell


def test_only_open_entries_that_conflict_are_told(github, tell):
    fields = {3: {"state": "closed"}, 4: {"base": {"ref": "other"}}}
    for number in range(1, 8):
        github.add_pull(number, sha(str(number)), **fields.get(number, {}))
    github.conflicting, github.locked = {1, 3, 4, 5, 6, 7}, {6}
    github.files = {5: ["README.md"], 7: [*(f"docs/{n}.md" for n in range(150)), "submission/a"]}
    tell()
    assert [comment["pull"] for comment in github.comments] == [1, 7]
    assert "git fetch https://github.example/c.git main" in github.bodies(1)[0]


def test_a_notice_is_given_once_for_each_commit_and_goes_when_the_conflict_does(github, tell):
    github.add_pull(7, sha("a"))
    github.conflicting = {7}
    result = github.add_comment(7, "<!-- mlx-referee contest preview run=1 -->")
    tell()
    (first,) = github.comments[1:]
    pasted = github.add_comment(7, first["body"], "someone")
    tell()
    assert github.comments == [result, first, pasted]

    github.add_pull(7, sha("b"))
    tell()
    assert github.comments[:2] == [result, pasted]
    assert [sha("b") in comment["body"] for comment in github.comments[2:]] == [True]

    github.conflicting = set()
    tell()
    assert github.comments == [result, pasted]


def test_a_pull_request_that_github_never_decides_delays_no_other_and_is_given_up_on(
    github, tell, monkeypatch, capsys
):
    github.add_pull(7, sha("a"))
    github.add_pull(8, sha("b"))
    github.conflicting = {7, 8}

    def never_decide(request, answer):
        if request.path.endswith("/pulls/7"):
            return reply({"mergeable": None})
        return answer()

    notices_at_each_wait = []

    def sleep(seconds):
        if seconds == POLL_SECONDS:
            notices_at_each_wait.append(len(github.comments))

    github.intercept = never_decide
    monkeypatch.setattr(time, "sleep", sleep)
    tell()
    assert notices_at_each_wait == [0] + [1] * (POLLS - 2)
    assert [comment["pull"] for comment in github.comments] == [8]
    assert "has not yet said whether 1 pull requests" in capsys.readouterr().err


def test_the_notices_commands_end_the_conflict_and_keep_the_entry_as_it_was(tmp_path):
    def write(root, **files):
        for name, text in files.items():
            (root / "contest/submission").mkdir(parents=True, exist_ok=True)
            (root / "contest/submission" / name).write_text(text)
        return commit_all(root)

    home, entry = tmp_path / "home", tmp_path / "entry"
    write(home, runtime="baseline", transform="baseline")
    git(tmp_path, "clone", "--quiet", "--bare", home, "fork.git")
    git(tmp_path, "clone", "--quiet", "fork.git", entry)
    before = write(entry, runtime="mine", kernel="mine")
    (home / "NEWS").write_text("A winner")
    winner = write(home, runtime="winner", transform="winner", extra="winner")

    script = re.search(r"(?s)```sh\n(.*?)```", notice("c", "contest/submission", str(home), "main"))
    people = {
        f"GIT_{who}_{what}": "t" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")
    }
    subprocess.run(
        ["sh", "-c", script[1]], cwd=entry / "contest", env=os.environ | people, check=True
    )

    fork = tmp_path / "fork.git"
    assert git(fork, "merge-base", "main", winner) == winner
    assert git(fork, "diff", "--name-only", before, "main") == "NEWS"
