from dataclasses import replace

import pytest

from mlx_referee.publish.comments import Destination, RunReport, comment_marker, post_report
from mlx_referee.services.github import GitHub, GitHubError
from support.github import BOT, REPOSITORY, TOKEN

COMMIT = "c" * 40
NEWER = "d" * 40
PASSED = RunReport(text="Passed.", state="success", description="Passed.", has_result=True)
NO_RESULT = RunReport(text="No result.", state="error", description="No result.", has_result=False)


@pytest.fixture
def post(github):
    github.add_pull(7, COMMIT)
    api = GitHub(github.env["GITHUB_API_URL"], TOKEN, REPOSITORY)
    any_run = api.run(github.add_preview(COMMIT, None))

    def post(report, *, run, attempt=1, **fields):
        destination = Destination(
            pull=api.pull(7),
            commit=COMMIT,
            author=BOT,
            marker=comment_marker("contest", "preview"),
            status_context="referee/test",
        )
        return post_report(
            api, replace(any_run, id=run, attempt=attempt), report, replace(destination, **fields)
        )

    return post


def states(github):
    return [state for _, _, state in github.statuses]


@pytest.mark.parametrize(
    ("name", "kind"), [("contest", "preview"), ("contest", "official"), ("compare", "comparison")]
)
def test_a_comment_from_an_earlier_release_is_ranked_and_updated(github, post, name, kind):
    earlier = f"<!-- mlx-referee {name} {kind} run=20 attempt=1 commit={COMMIT} result=1 -->\nOld."
    comment = github.add_comment(7, earlier)
    marker = comment_marker(name, kind)
    assert not post(PASSED, run=19, marker=marker)
    assert github.bodies() == [earlier]
    assert post(PASSED, run=21, marker=marker)
    assert github.comments == [comment]
    assert comment["body"] == (
        f"<!-- mlx-referee {name} {kind} run=21 attempt=1 commit={COMMIT} result=1 -->\nPassed."
    )


def test_a_comment_whose_stamp_cannot_be_read_is_replaced(github, post):
    github.add_comment(7, "<!-- mlx-referee contest preview run=99 -->\nOld.")
    assert post(NO_RESULT, run=1)
    (body,) = github.bodies()
    assert body.endswith("No result.")


def test_runs_are_ordered_by_number_and_then_by_attempt(github, post):
    assert post(PASSED, run=9, attempt=5)
    assert post(PASSED, run=10, attempt=2)
    assert not post(PASSED, run=10, attempt=1)
    (body,) = github.bodies()
    assert "run=10 attempt=2" in body
    assert len(github.statuses) == 2


@pytest.mark.parametrize("commit", [COMMIT, None], ids=["dead", "misdirected"])
def test_a_later_run_with_no_result_hides_none(github, post, commit):
    post(PASSED, run=1)
    post(NO_RESULT, run=2, commit=commit)
    (body,) = github.bodies()
    assert body.endswith("Passed.")
    assert states(github) == ["success"]


def test_a_newer_commit_with_no_result_replaces_an_older_commits_result(github, post):
    post(PASSED, run=1)
    github.add_pull(7, NEWER)
    post(NO_RESULT, run=2, commit=NEWER)
    (body,) = github.bodies()
    assert body.endswith("No result.")


@pytest.mark.parametrize(("after_a_push", "comments"), [(False, 0), (True, 1)])
def test_a_superseded_commit_gets_its_status_and_a_comment_only_if_asked(
    github, post, after_a_push, comments
):
    github.add_pull(7, NEWER)
    post(PASSED, run=1, comments_after_a_push=after_a_push)
    assert len(github.bodies()) == comments
    assert github.statuses == [(COMMIT, "referee/test", "success")]


def test_a_locked_pull_request_gets_its_status_and_the_refusal_is_raised(github, post):
    github.locked.add(7)
    with pytest.raises(GitHubError):
        post(PASSED, run=1)
    assert states(github) == ["success"]
