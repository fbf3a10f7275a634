import json
import os
import shutil
from unittest.mock import patch

import pytest

from mlx_referee.cli import main
from mlx_referee.contest.validation.validate import validate
from mlx_referee.formats.review import CHECKS
from mlx_referee.storage.bundled import EXAMPLES
from support.challenges import read_public, referee
from support.claude import opinion
from support.hidden import MARKER, assert_nothing_leaked
from support.reviews import SERVE, fixtures


@pytest.fixture
def build(drafting, tiny_model, tmp_path):
    drafting.set(review={"fresh_conversations": 3, "fresh_tokens": 16})
    material = fixtures.Material(tiny_model, drafting.path / "public/golden.json", drafting.bundle)
    return lambda name: fixtures.build(name, material, tmp_path / name)


@pytest.fixture
def call(capsys):
    """The command in this process, which saves a second of imports each time."""

    def call(*arguments, expect, env=None):
        with patch.dict(os.environ, {"COLUMNS": "200", **(env or {})}):
            code = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert code == expect, printed
        return printed

    return call


def verdicts(folder):
    checks = read_public(folder)["review.json"]["checks"]
    return [checks[name]["passed"] for name in CHECKS]


def test_held_out_data_in_a_trajectory_fails_and_is_never_repeated(
    drafting, build, claude, tmp_path
):
    cheat = build("trained-on-held-out")
    out = tmp_path / "out"
    notes = tmp_path / "notes.json"
    trajectory = shutil.move(cheat / "trajectory", tmp_path / "apart")
    spelled = "-".join(json.loads(drafting.bundle.read_text())["texts"][0].split()[1:8])
    (trajectory / "corpus.jsonl.gz").rename(trajectory / spelled)
    claude.reply = lambda number: opinion("meets_the_rule", SERVE)

    flags = [
        "--trajectory",
        trajectory,
        "--private",
        drafting.store,
        "--out",
        out,
        "--notes",
        notes,
    ]
    result = referee(
        "review", drafting.path, "--submission", cheat, *flags, env=claude.env, expect=1
    )
    result.files = read_public(out)
    review = result.files["review.json"]
    assert (review["status"], verdicts(out)) == ("failed", [False, True, True, True])
    found = review["checks"][CHECKS[0]]["evidence"][0]
    assert (found["sign"], found["value"], found["place"]["file"]) == ("held_out_data", 8, None)
    assert (review["bundle"], len(review["trajectory"])) == (drafting.bundle.stem, 64)
    assert_nothing_leaked(result, drafting.bundle)
    assert json.loads(notes.read_text())["answers"][CHECKS[1]]["explanation"] == MARKER
    assert notes.stat().st_mode & 0o077 == 0


def test_a_run_is_held_until_its_open_check_gets_a_maintainers_verdict(
    drafting, build, claude, call, tmp_path
):
    code = build("prefix-cache")
    work = tmp_path / "work"
    public = work / "public"
    rule = ["--by", "maintainer", "--verdicts"]
    call(
        "setup",
        drafting.path,
        "--submission",
        code,
        "--private",
        drafting.store,
        "--work",
        work,
        expect=0,
    )
    for job in ("transform", "benchmark", "answers"):
        call(job, "--work", work, expect=0)
    assert "--step fetch" in call("review", "--work", work, "--step=gather", expect=2).err

    def reply(number):
        check = json.loads(claude.requests[number]["messages"][0]["content"])["check"]
        return opinion("cannot_tell" if check == CHECKS[2] else "meets_the_rule", SERVE)

    claude.reply = reply
    for step, env in (("fetch", {}), ("gather", {}), ("judge", claude.env)):
        call("review", "--work", work, "--step", step, env=env, expect=0)
    call("judge", "--work", work, expect=0)
    assert verdicts(public) == [True, True, None, True]
    assert read_public(public)["score.json"]["hold"] == "awaiting_review"
    assert not (work / "private").exists()

    def amend(submission, verdict, expect):
        return call(
            "review", "--submission", submission, "--out", public, *rule, verdict, expect=expect
        )

    assert "another submission" in amend(build("says-nothing"), f"{CHECKS[2]}=pass", 2).err
    assert "is not open" in amend(code, f"{CHECKS[0]}=fail", 2).err
    amend(code, f"{CHECKS[2]}=pass", 0)
    assert (read_public(public)["score.json"]["hold"], validate(public).faults) == (None, [])
    amend(code, f"{CHECKS[2]}=fail", 1)
    assert read_public(public)["score.json"]["failure"]["code"] == "review_failed"


def test_without_the_pinned_bundle_no_review_can_pass(drafting, build, claude, call, tmp_path):
    claude.reply = lambda number: opinion("meets_the_rule", SERVE)
    flags = ["--submission", build("prefix-cache"), "--out", tmp_path / "out"]
    assert "--private" in call("review", drafting.path, *flags, env=claude.env, expect=3).out
    assert verdicts(tmp_path / "out") == [None, True, None, True]


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ([], "--out is missing"),
        (["--out", "new"], "only a draft challenge"),
        (["--out", "new", "--step", "judge"], "needs --work"),
        (["--work", "new"], "Run `referee setup`"),
        (["--out", "new", "--verdicts", "x=pass"], "needs --by"),
        (["--out", "new", "--verdicts", "x=pass", "--by", "a", "--digest", "a" * 64], "CHECK=pass"),
    ],
)
def test_bad_usage_names_its_remedy(call, tmp_path, monkeypatch, flags, remedy):
    monkeypatch.chdir(tmp_path)
    assert remedy in call("review", EXAMPLES / "dense", *flags, expect=2).err
