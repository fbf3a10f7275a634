import io
import json
import re
import shutil
import time
import zipfile
from types import SimpleNamespace

import pytest
from markdown_it import MarkdownIt

from mlx_referee.cli import main
from support.challenges import commit_all, git, referee
from support.github import FORK, HOME, TOKEN, reply, zipped

pytestmark = pytest.mark.xdist_group("comment")
NEWER = "b" * 40
HOSTILE = "\n```\n````\n@everyone <img src=x> [link](http://x) #1\n::error::x\n<!-- mlx-referee contest official "
PREVIEW, OFFICIAL = "referee/contest/preview", "referee/contest/official"


@pytest.fixture(scope="module")
def runs(_official, tmp_path_factory):
    """Real artifacts: a preview and an official run of one commit, and a crash of another."""
    root = tmp_path_factory.mktemp("runs")
    challenge, store = _official[0].copy(root / "contest"), _official[1]
    trusted = commit_all(challenge.path)
    challenge.append("# faster")
    good = commit_all(challenge.path)
    challenge.on_step(f"print('x' * 100_000); raise ValueError({HOSTILE!r})")
    bad = commit_all(challenge.path)
    git(challenge.path, "checkout", "--quiet", trusted)
    for name, flags, expect in (
        ("preview", [good], 0),
        ("official", [good, "--private", store], 0),
        ("crash", [bad], 1),
    ):
        referee("run", challenge.path, "--out", root / name, "--ref", *flags, expect=expect)
    archives = {name: zipped(root / name) for name in ("preview", "official", "crash")}
    return SimpleNamespace(challenge=challenge, root=root, good=good, bad=bad, **archives)


@pytest.fixture
def publish(github, runs, monkeypatch, tmp_path):
    for name, value in {
        **github.env,
        "GITHUB_TOKEN": TOKEN,
        "GITHUB_STEP_SUMMARY": tmp_path / "summary",
    }.items():
        monkeypatch.setenv(name, str(value))
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    github.add_pull(7, runs.good)

    def publish(run, *flags, expect=0, challenge=runs.challenge):
        assert main(["comment", str(challenge.path), "--run-id", str(run), *flags]) == expect
        return waits

    return publish


def test_each_kind_of_run_keeps_one_comment_and_one_status(github, runs, publish, tmp_path):
    for _ in range(2):
        publish(github.add_preview(runs.good, runs.preview))
        publish(last := github.add_official(7, runs.good, runs.official))
    preview, official = github.bodies()
    score = json.loads((runs.root / "official/score.json").read_text())
    assert "### contest: preview (unofficial)" in preview
    for part in (
        "### contest: official result",
        f"a score of {score['score']:.3f} (95% interval {score['score_ci95'][0]:.3f} to",
        *(
            "| Decode floor |",
            "| Prefill floor |",
            "| First token | 6 of 6",
            "| Short answers | collected, and kept private |  |",
            "| Semantic | the short answers were not judged | skipped |",
            "| Fidelity | mean logit error ",
            "- **Lengths:** 40 prompt tokens, then 24 decoded, in 2 sessions",
        ),
        *(
            "<details><summary>Diagnostics",
            f"https://github.example/runs/{last}",
            f"referee run . --ref {runs.good}",
        ),
    ):
        assert part in official
    assert (
        github.statuses == [(runs.good, PREVIEW, "success"), (runs.good, OFFICIAL, "success")] * 2
    )
    assert official.split("\n", 1)[1] in (tmp_path / "summary").read_text()


def test_a_failure_says_whose_fault_it_is_and_its_text_stays_text(github, runs, publish, capsys):
    github.add_pull(7, runs.bad, branch=HOSTILE)
    publish(
        github.add_preview(
            runs.bad, runs.crash, conclusion="failure", head_branch=HOSTILE, display_title=HOSTILE
        )
    )
    (body,) = github.bodies()
    assert "Failed at the benchmark job (crashed)" in body
    assert "The fault is in the submission.\n\nWhat to try:" in body
    assert "@everyone" in body
    outside_code = re.sub(r"(?s)<pre>.*?</pre>", "", MarkdownIt().render(body))
    assert not any(
        part in outside_code for part in ("@everyone", "<img", "http://x", "#1", "contest official")
    )
    assert not re.search(r"(?m)^\s*::", "".join(capsys.readouterr()))
    assert github.statuses == [(runs.bad, PREVIEW, "failure")]


def test_it_finds_its_own_comment_among_hundreds_and_ignores_a_pasted_marker(github, runs, publish):
    pasted = github.add_comment(
        7, "<!-- mlx-referee contest preview run=999 attempt=1 commit=x result=1 -->", "someone"
    )
    for number in range(350):
        github.add_comment(7, f"comment {number}", "someone")
    publish(github.add_preview(runs.good, None))
    publish(github.add_preview(runs.good, runs.preview))
    assert ["Passed" in body for body in github.bodies()] == [True]
    assert pasted["body"].endswith("commit=x result=1 -->")


def test_a_post_whose_reply_is_lost_is_not_doubled(github, runs, publish):
    posts = []

    def lose_the_reply(request, answer):
        response = answer()
        if request.method == "POST" and request.path.endswith("comments"):
            posts.append(request)
            return reply({"message": "Bad Gateway"}, 502)
        return response

    github.intercept = lose_the_reply
    publish(github.add_preview(runs.good, runs.preview))
    assert (len(posts), len(github.bodies()), len(github.statuses)) == (1, 1, 1)


def test_two_bots_that_post_at_once_leave_one_comment_with_the_later_result(github, runs, publish):
    def rival_posts_first(request, answer):
        if request.method == "POST" and request.path.endswith("comments"):
            github.add_comment(
                7, "<!-- mlx-referee contest preview run=0 attempt=1 commit=x result=1 -->\nolder"
            )
        return answer()

    github.intercept = rival_posts_first
    publish(github.add_preview(runs.good, runs.preview))
    assert ["Passed" in body for body in github.bodies()] == [True]


def test_a_late_result_never_replaces_a_newer_one(github, runs, publish):
    superseded, older = (
        github.add_preview(runs.bad, runs.crash),
        github.add_preview(runs.good, None),
    )
    cancelled = github.add_preview(runs.bad, None, conclusion="cancelled")
    publish(github.add_preview(runs.good, runs.preview))
    before = github.bodies()
    for run in (superseded, older, cancelled):
        publish(run)
    assert github.bodies() == before
    assert github.statuses == [(runs.good, PREVIEW, "success"), (runs.bad, PREVIEW, "failure")]


@pytest.mark.parametrize("order", [1, -1])
def test_a_cancelled_or_misdirected_dispatch_never_hides_a_result(github, runs, publish, order):
    real = github.add_official(7, runs.good, runs.official)
    others = [
        github.add_official(7, sha, None, conclusion="cancelled")
        for sha in (runs.good, NEWER, "abc1234")
    ]
    for run in [real, *others][::order]:
        publish(run)
    assert ["Passed" in body for body in github.bodies()] == [True]
    assert github.statuses[-1] == (runs.good, OFFICIAL, "success")
    assert {sha for sha, _, _ in github.statuses} == {runs.good}


def test_a_run_over_the_limit_of_attempts_says_so_and_a_preview_cannot(github, runs, publish):
    for run in (github.add_preview(runs.good, None), github.add_official(7, runs.good, None)):
        github.other_artifacts[run] = ["no-attempt-left-1"]
        publish(run)
    preview, official = github.bodies()
    assert "left no artifact" in preview
    assert "has used all of their attempts" in official


def test_a_dispatch_with_a_short_sha_is_explained(github, runs, publish):
    publish(github.add_official(7, runs.good[:7], None, conclusion="failure"))
    assert "was not given the full SHA" in github.bodies()[0]


def test_a_locked_pull_request_still_gets_its_status(github, runs, publish):
    def locked(request, answer):
        refused = request.method == "POST" and request.path.endswith("comments")
        return reply({"message": "issue is locked"}, 403) if refused else answer()

    github.intercept = locked
    publish(github.add_preview(runs.good, runs.preview), expect=3)
    assert github.statuses == [(runs.good, PREVIEW, "success")]


def test_an_official_result_stands_for_its_commit_after_a_further_push(github, runs, publish):
    github.add_pull(7, NEWER)
    publish(github.add_official(7, runs.good, runs.official))
    assert "has changed since this commit" in github.bodies()[0]
    assert github.statuses == [(runs.good, OFFICIAL, "success")]


@pytest.mark.parametrize("fork", [FORK, None], ids=["closed", "deleted fork"])
def test_the_pull_request_is_found_and_a_copy_of_its_commit_is_not_mistaken_for_it(
    github, runs, publish, fork
):
    github.add_pull(7, runs.good, repo=fork, state="closed")
    github.add_pull(8, runs.good, repo={"id": 3, "owner": {"login": "author"}})
    publish(github.add_preview(runs.good, runs.preview, head_repository=fork))
    assert (len(github.bodies(7)), github.bodies(8)) == (1, [])


def test_two_challenges_in_one_repository_keep_separate_comments(github, runs, publish, tmp_path):
    other = runs.challenge.copy(tmp_path / "other")
    file = other.path / "challenge.toml"
    file.write_text(file.read_text().replace('"contest"', '"contest-2"'))
    run = github.add_preview(runs.good, None, path=".github/workflows/contest-2-preview.yml")
    publish(run, challenge=other)
    publish(run)
    publish(github.add_preview(runs.good, runs.preview))
    assert [re.search("### (.*):", body)[1] for body in github.bodies()] == ["contest-2", "contest"]
    assert [context for _, context, _ in github.statuses] == ["referee/contest-2/preview", PREVIEW]


@pytest.mark.parametrize(
    "fields",
    [
        {"event": "pull_request"},
        {"path": ".github/workflows/imitation.yml"},
        {"head_branch": "feature"},
        {"head_repository": FORK},
        {"head_sha": NEWER, "head_repository": HOME},  # a tag that is named like the default branch
        {"status": "in_progress", "conclusion": None},
    ],
)
def test_only_the_api_can_make_a_run_official(github, runs, publish, fields):
    publish(github.add_official(7, runs.good, runs.official, **fields))
    assert (github.comments, github.statuses) == ([], [])


def archive_of(entries):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return content.getvalue()


def forged(runs, tmp_path):
    shutil.copytree(runs.root / "preview", tmp_path / "forged")
    score = json.loads((path := tmp_path / "forged/score.json").read_text())
    path.write_text(json.dumps({**score, "score": 9.999}))
    return zipped(tmp_path / "forged")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda runs, tmp: None, "left no artifact"),
        (lambda runs, tmp: runs.official, "Its mode is official, but the run's is preview"),
        (lambda runs, tmp: runs.crash, "The run is of another commit"),
        (forged, "score is not what the records give"),
        (lambda runs, tmp: b"no zip", "not a sound zip file"),
        (
            lambda runs, tmp: runs.preview[:300] + bytes(50) + runs.preview[350:],
            "not a sound zip file",
        ),
        (lambda runs, tmp: archive_of({"../score.json": "x"}), "not on the allow-list"),
        (lambda runs, tmp: archive_of({"score.json": bytes(70 << 20)}), "unpacks to more"),
    ],
)
def test_a_missing_or_hostile_artifact_gets_an_explanation_and_no_score(
    github, runs, publish, tmp_path, make, message
):
    publish(github.add_preview(runs.good, make(runs, tmp_path)))
    (body,) = github.bodies()
    assert "**No result.**" in body
    assert message in body
    assert github.statuses == [(runs.good, PREVIEW, "error")]


@pytest.mark.parametrize(
    ("limit", "seconds"),
    [
        (lambda: reply({"message": "slow down"}, 403, Retry_After="17"), 17),
        (lambda: reply({"message": "slow down"}, 429), 60),
        (lambda: reply({"message": "You have exceeded a secondary rate limit."}, 403), 60),
    ],
)
def test_a_short_rate_limit_is_waited_out(github, runs, publish, limit, seconds):
    limits = [limit()]
    github.intercept = lambda request, answer: (
        limits.pop() if limits and request.method == "POST" else answer()
    )
    assert seconds in publish(github.add_preview(runs.good, runs.preview))
    assert len(github.bodies()) == 1


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        ({}, "pull-requests: write"),
        ({"X_RateLimit_Remaining": "0", "X_RateLimit_Reset": "9999999999"}, "rate limit"),
    ],
    ids=["a read-only token", "a long rate limit"],
)
def test_when_it_cannot_write_it_says_why_and_still_writes_the_summary(
    github, runs, publish, tmp_path, capsys, headers, message
):
    github.intercept = lambda request, answer: (
        answer() if request.method == "GET" else reply({"message": "no"}, 403, **headers)
    )
    assert max(publish(github.add_preview(runs.good, runs.preview), expect=3), default=0) < 5
    assert message in capsys.readouterr().err
    assert "Passed, with a score" in (tmp_path / "summary").read_text()


def test_a_local_folder_is_rendered_without_github(runs):
    printed = referee(
        "comment", runs.challenge.path, "--from", runs.root / "preview", expect=0
    ).stdout
    assert printed.startswith("### contest: preview (unofficial)\n\n**Passed, with a score of ")
