"""`referee check-github`, against settings in the shapes that GitHub's REST API gives them."""

import pytest

from mlx_referee.cli import main
from mlx_referee.contest.commands.workflows import KINDS, Hosting, job_minutes, workflow_files
from mlx_referee.formats.settings import Limits
from support.board import Contest
from support.challenges import commit_all, git
from support.github import REPOSITORY, TOKEN

ENVIRONMENT = "environments/contest-official"
BRANCHES, SECRETS = f"{ENVIRONMENT}/deployment-branch-policies", f"{ENVIRONMENT}/secrets"
APPROVAL = "actions/permissions/fork-pr-contributor-approval"
PRIVATE_FORKS = "actions/permissions/fork-pr-workflows-private-repos"
STORE = ["R2_ACCESS_KEY_ID", "R2_SECRET_ACCESS_KEY", "R2_BUCKET_ENDPOINT"]
FORKS = {
    "run_workflows_from_fork_pull_requests": True,
    "send_write_tokens_to_workflows": False,
    "send_secrets_and_variables": False,
    "require_approval_for_fork_pr_workflows": False,
}


def named(*names, **fields):
    return [{"name": name, **fields} for name in names]


def workflows(*kinds, state="active"):
    return [{"path": f".github/workflows/contest-{kind}.yml", "state": state} for kind in kinds]


def runner(status):
    return [{"status": status, "labels": named("self-hosted", "macOS", "ARM64")}]


def policy(protected):
    rule = {"protected_branches": protected, "custom_branch_policies": not protected}
    return {"deployment_branch_policy": rule}


NAMED = ("--repository", REPOSITORY)
READY = {
    "actions/permissions": {"enabled": True},
    "actions/workflows": workflows(*KINDS),
    APPROVAL: {"approval_policy": "first_time_contributors"},
    ENVIRONMENT: policy(protected=False),
    BRANCHES: named("main", type="branch"),
    SECRETS: named(*STORE, "ANTHROPIC_API_KEY"),
    f"{ENVIRONMENT}/variables": [
        *named(*(f"OTHER_{number}" for number in range(35)), value="x"),
        *named("REFEREE_PRIVATE", value="s3://hidden"),
    ],
    "actions/secrets": [],
    "actions/variables": [],
    "actions/runners": [],
    "branches/leaderboard": {"name": "leaderboard"},
    "pages": {
        "build_type": "legacy",
        "source": {"branch": "leaderboard", "path": "/"},
        "html_url": "https://organiser.example/contest/",
    },
}


@pytest.fixture
def check(github, tmp_path, monkeypatch, capsys):
    for name, value in {**github.env, "GITHUB_TOKEN": TOKEN, "COLUMNS": "2000"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("GITHUB_REPOSITORY")
    contest, methods = Contest.at(tmp_path / "contest"), set()
    github.intercept = lambda request, answer: methods.add(request.method) or answer()

    def check(changes, expect, official="ubuntu-24.04", flags=NAMED, actions="."):
        """Return each line that is not ok. A setting that is changed to None does not exist."""
        github.settings = {k: v for k, v in (READY | changes).items() if v is not None}
        hosting = Hosting(actions, "a", official)
        for name, content in workflow_files("contest", ".", hosting).items():
            (contest.path / name).parent.mkdir(parents=True, exist_ok=True)
            (contest.path / name).write_bytes(content)
        code, printed = main(["check-github", str(contest.path), *flags]), capsys.readouterr()
        assert (code, methods <= {"GET"}) == (expect, True), printed
        rows = [line for line in printed.out.splitlines() if "│" in line and "│ ok " not in line]
        return rows + printed.err.splitlines()

    check.contest = contest
    return check


def test_a_repository_that_is_ready_passes_and_is_found_by_its_origin(check):
    commit_all(check.contest.path)
    git(check.contest.path, "remote", "add", "origin", f"git@github.com:{REPOSITORY}.git")
    assert check({}, expect=0, flags=()) == []


@pytest.mark.parametrize(
    ("changes", "expect", "words"),
    [
        ({"actions/permissions": {"enabled": False}}, 2, "GitHub Actions is off"),
        ({"actions/workflows": workflows(*KINDS[:-1])}, 2, "Push contest-upkeep.yml,"),
        (
            {
                "actions/workflows": workflows(*KINDS[:-1])
                + workflows("upkeep", state="disabled_inactivity")
            },
            2,
            "Enable contest-upkeep.yml",
        ),
        ({ENVIRONMENT: None}, 2, "Add contest-official under"),
        ({ENVIRONMENT: {"deployment_branch_policy": None}}, 2, "to the branch main alone"),
        ({ENVIRONMENT: policy(protected=True)}, 2, "to the branch main alone"),
        ({BRANCHES: named("main", "*", type="branch")}, 2, "to the branch main alone"),
        ({BRANCHES: named("main", type="tag")}, 2, "to the branch main alone"),
        ({SECRETS: named(*STORE[:2], "ANTHROPIC_API_KEY")}, 2, "Add R2_BUCKET_ENDPOINT to"),
        ({SECRETS: named(*STORE)}, 0, "Without ANTHROPIC_API_KEY"),
        ({"actions/secrets": named(STORE[1])}, 2, "Move R2_SECRET_ACCESS_KEY to the environment"),
        ({f"{ENVIRONMENT}/variables": []}, 0, "Set the variable REFEREE_PRIVATE"),
        ({"pages": None}, 2, "deploy from the root of the branch leaderboard"),
        ({"pages": READY["pages"] | {"build_type": "workflow"}}, 2, "deploy from the root"),
        ({"pages": None, "branches/leaderboard": None}, 0, "once the first official run"),
        ({"actions/runners": runner("online")}, 2, "A fork can run its own code"),
        ({SECRETS: 403}, 3, "GitHub answered 403"),
    ],
)
def test_each_missing_setting_gets_one_line_with_its_remedy(check, changes, expect, words):
    (line,) = check(changes, expect)
    assert words in line


@pytest.mark.parametrize(
    ("forks", "words"),
    [
        ({"run_workflows_from_fork_pull_requests": False}, "Forks get no preview"),
        ({"send_secrets_and_variables": True}, "Forks get secrets"),
    ],
)
def test_a_private_repository_must_let_forks_run_and_give_them_nothing(github, check, forks, words):
    github.repository["private"] = True
    assert check({APPROVAL: 422, PRIVATE_FORKS: FORKS}, 0) == []
    lines = check({APPROVAL: 422, PRIVATE_FORKS: FORKS | forks, ENVIRONMENT: None}, 2)
    assert [words in lines[0], "needs a paid plan" in lines[1]] == [True, True]


@pytest.mark.parametrize(
    ("official", "runners", "expect", "words"),
    [
        ("self-hosted,macos", runner("online"), 0, None),
        ("self-hosted,macOS", runner("offline"), 0, "is offline"),
        (
            "self-hosted,linux",
            runner("online"),
            2,
            "Add a runner with the labels self-hosted, linux",
        ),
        ("group:Timing", [], 0, "the runner group Timing"),
        ("macos-15-xlarge", [], 0, "only to an organisation"),
        ("macos-latest-large", [], 2, "is an Intel Mac"),
        ("macos-15-intel", [], 2, "is an Intel Mac"),
    ],
)
def test_the_official_workflows_runner_must_exist(check, official, runners, expect, words):
    approved = {APPROVAL: {"approval_policy": "all_external_contributors"}}
    lines = check(approved | {"actions/runners": runners}, expect, official)
    assert [words in line for line in lines] == ([True] if words else [])


@pytest.mark.parametrize("label", ["macos-latest-xlarge", "macOS-26-xlarge"])
def test_an_organisation_may_use_githubs_larger_macs_for_six_hours(github, check, label):
    github.repository["owner"] = {"login": "organiser", "type": "Organization"}
    assert check({}, 0, label) == []
    assert job_minutes(Limits(run_seconds=86_400), label) == 360


def allowing(*patterns, **switches):
    return {
        "actions/permissions": {"enabled": True, "allowed_actions": "selected"},
        "actions/permissions/selected-actions": {"patterns_allowed": patterns, **switches},
    }


GITHUBS = {"github_owned_allowed": True}
LOCAL_ONLY = {"actions/permissions": {"enabled": True, "allowed_actions": "local_only"}}
PUBLISHED = f"someone/referee@{'c' * 40}"


@pytest.mark.parametrize(
    ("changes", "actions", "expect", "words"),
    [
        ({"actions/permissions": {"enabled": True, "allowed_actions": "all"}}, PUBLISHED, 0, None),
        (LOCAL_ONLY, ".", 2, "actions/checkout@"),
        (allowing(**GITHUBS), None, 0, None),
        (allowing(**GITHUBS), PUBLISHED.replace("someone", "Organiser"), 0, None),
        (allowing(**GITHUBS, verified_allowed=True), PUBLISHED, 2, "Allow someone/referee/"),
        (allowing("other/*, Someone/*", **GITHUBS), PUBLISHED, 0, None),
        (allowing("someone/referee/*@v1", **GITHUBS), PUBLISHED, 2, "Allow someone/referee/"),
        (allowing("actions/checkout@*", "actions/*-artifact@*"), None, 2, "Allow actions/cache/"),
        (allowing("*", "!actions/checkout@*", **GITHUBS), ".", 2, "Allow actions/checkout@"),
        (allowing(verified_allowed=True), ".", 0, "Only a verified creator's"),
        (allowing() | {"actions/permissions/selected-actions": 403}, ".", 3, "answered 403"),
    ],
)
def test_every_action_must_be_allowed_even_one_that_ours_use(
    check, changes, actions, expect, words
):
    lines = check(changes, expect, actions=actions)
    assert [words in line for line in lines] == ([True] if words else [])


def test_a_private_repository_may_not_be_able_to_rely_on_patterns(github, check):
    github.repository["private"] = True
    (line,) = check(allowing("actions/*") | {PRIVATE_FORKS: FORKS}, 0)
    assert "applies that list to a private repository" in line


def test_a_wrong_name_or_token_is_bad_usage(github, check, monkeypatch):
    assert "as OWNER/NAME" in check({}, 2, flags=())[0]
    assert "404 for organiser/other" in check({}, 2, flags=("--repository", "organiser/other"))[0]
    github.repository["permissions"] = {"admin": False}
    assert "Use an admin's token" in check({}, 2)[0]
    monkeypatch.delenv("GITHUB_TOKEN")
    assert "Set GITHUB_TOKEN" in check({}, 2)[0]
