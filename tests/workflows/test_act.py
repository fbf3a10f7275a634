"""The real workflow files and composite actions, end to end under `act`, in a repository from init.

Only GitHub's own checkout, cache and artifact actions have stand-ins.
"""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from mlx_referee.contest.commands.workflows import Hosting, workflow_files
from support import hidden
from support.board import Contest
from support.challenges import ROOT, ChallengeFolder, commit_all, git, read_public, referee, tool
from support.comparing import DRIFTS, write_engine, write_library
from support.github import TOKEN, zipped
from support.hub import REPO, REVISION, Hub
from support.s3 import BUCKET

pytestmark = pytest.mark.xdist_group("act")
STAND_INS = Path(__file__).parent / "stand_ins"
PUBLISHED = f"someone/mlx-referee@{'c' * 40}"


@pytest.fixture(scope="module")
def runner_home(tmp_path_factory):
    """Shared, so that the actions build their environment once, as a self-hosted runner does."""
    tool("act")
    return tmp_path_factory.mktemp("runner")


def run_title(challenge, inputs):
    workflow = yaml.safe_load(
        (challenge.path / ".github/workflows/contest-official.yml").read_text()
    )
    return re.sub(r"\$\{\{ inputs\.(\S+) }}", lambda found: inputs[found[1]], workflow["run-name"])


class Repository:
    prefix = "contest-"

    def __init__(self, challenge, github, home, root):
        self.challenge, self.path, self.github, self.home, self.root = (
            challenge,
            challenge.path,
            github,
            home,
            root,
        )
        commit_all(self.path)
        git(root, "clone", "--quiet", "--bare", self.path, "origin.git")

    def open_pull_request(self, number, change):
        """As from a fork: its commit is only under refs/pull, and main moves on after it."""
        git(self.path, "checkout", "--quiet", "--detach")
        change()
        commit = commit_all(self.path)
        git(self.path, "checkout", "--quiet", "main")
        (self.path / f"NEWS-{number}.md").write_text("main has moved on")
        commit_all(self.path)
        git(
            self.path,
            "push",
            "--quiet",
            self.root / "origin.git",
            "main",
            f"{commit}:refs/pull/{number}/head",
        )
        self.github.add_pull(number, commit)
        return commit

    def merged_for_a_run(self, number, commit):
        """Make the merge that GitHub checks out, and return the event's pull request."""
        main = git(self.path, "rev-parse", "main")
        parents = ("-p", main, "-p", commit)
        merge = git(self.path, "commit-tree", *parents, "-m", "Merge", f"{commit}^{{tree}}")
        origin = self.root / "origin.git"
        git(self.path, "push", "--quiet", origin, f"{merge}:refs/pull/{number}/merge")
        head = {"sha": commit, "ref": "x"}
        return {"number": number, "head": head, "base": {"sha": main, "ref": "main"}}

    def act(self, kind, event, payload, secrets=(), variables=(), env=()):
        (self.root / "event.json").write_text(
            json.dumps({**payload, "repository": {"default_branch": "main"}})
        )
        shutil.rmtree(self.root / "artifacts", ignore_errors=True)
        command = [
            tool("act"),
            event,
            "-W",
            f".github/workflows/{self.prefix}{kind}.yml",
            "-e",
            self.root / "event.json",
        ]
        command += [
            "-P",
            "ubuntu-24.04=-self-hosted",
            "--action-offline-mode",
            "--no-cache-server",
            "--no-skip-checkout",
        ]
        command += ["--artifact-server-addr", "127.0.0.1", "--cache-server-addr", "127.0.0.1"]
        command += ["--container-daemon-socket", "-", "--action-cache-path", self.home]
        text = "".join(
            p.read_text()
            for p in [*self.path.glob(".github/workflows/*"), *ROOT.glob("actions/*/action.yml")]
        )
        for name, pin in set(re.findall(r"uses: actions/([\w-]+)[\w/]*@(\w+)", text)):
            command += ["--local-repository", f"actions/{name}@{pin}={STAND_INS / name}"]
        command += ["--local-repository", f"{PUBLISHED}={self.root / 'published'}"]
        settings = {
            "STAND_INS": self.root,
            "RUNNER_ENVIRONMENT": "",
            "GITHUB_SERVER_URL": "http://127.0.0.1",
        }
        for flag, values in (
            ("--env", {**settings, **self.github.env, **dict(env)}),
            ("--secret", {"GITHUB_TOKEN": TOKEN, **dict(secrets)}),
            ("--var", dict(variables)),
        ):
            command += [
                word for name, value in values.items() for word in (flag, f"{name}={value}")
            ]
        outside = {
            **os.environ,
            "ACT_DISABLE_VERSION_CHECK": "1",
            "PIP_COMPILE": "0",  # most of the bytecode, and of the time, is for files that never load
            "XDG_CONFIG_HOME": str(self.home),
        }
        result = subprocess.run(
            command, cwd=self.path, env=outside, capture_output=True, text=True, timeout=900
        )
        result.text = result.stdout + result.stderr
        return result

    def preview(self, number, commit, **options):
        pull = {"number": number, "head": {"sha": commit, "ref": "faster"}, "base": {"ref": "main"}}
        return self.act(
            "preview", "pull_request", {"number": number, "pull_request": pull}, **options
        )

    def comment(self, run):
        result = self.act("comment", "workflow_run", {"workflow_run": {"id": run}})
        assert result.returncode == 0, result.text

    @property
    def artifact(self):
        return self.root / "artifacts/referee-1"


def test_a_forks_preview_and_its_comment(
    challenge, github, runner_home, tmp_path, httpserver, tiny_model
):
    """With init's default: a copy of the referee. The model comes from the default branch's cache."""
    hub = Hub(httpserver, tiny_model)
    file = challenge.path / "challenge.toml"
    file.write_text(
        re.sub(r"(?m)^path = .*", f'id = "{REPO}"\nrevision = "{REVISION}"', file.read_text())
    )
    repository = Repository(challenge, github, runner_home, tmp_path)
    commit = repository.open_pull_request(7, lambda: challenge.append("# faster"))
    github.add_pull(8, "8" * 40, branch="behind")
    github.conflicting.add(8)

    result = repository.act("upkeep", "push", {"ref": "refs/heads/main"}, env=hub.env)
    assert result.returncode == 0, result.text
    assert ["previews have stopped" in body for body in github.bodies(8)] == [True]
    shutil.rmtree(runner_home / "tool_cache/mlx-referee/models")  # each job gets a new machine
    hub.server.clear_log()

    result = repository.preview(7, commit, env=hub.env)
    assert (result.returncode, hub.server.log) == (0, []), result.text
    score = read_public(repository.artifact)["score.json"]
    assert (score["status"], score["mode"], score["metrics"]["commit"]) == (
        "passed",
        "preview",
        commit,
    )
    saved = [
        line.split()[2]
        for line in (tmp_path / "cache.log").read_text().splitlines()
        if line.startswith("save")
    ]
    assert saved[-1].endswith("/models")
    assert "Save the models" not in result.text
    assert not [path for folder in saved for path in Path(folder).rglob("fused.safetensors")]

    repository.comment(github.add_preview(commit, zipped(repository.artifact)))
    assert (
        f"preview (unofficial)\n\n**Passed, with a score of {score['score']:.3f}"
        in github.bodies()[0]
    )
    assert github.statuses == [(commit, "referee/contest/preview", "success")]


def test_a_forks_pull_request_is_compared_with_its_merge_base_over_a_matrix(
    github, runner_home, tmp_path, tiny_model
):
    clone = write_engine(write_library(tmp_path / "clone"))
    git(clone, "init", "--quiet", "--initial-branch=main")
    models = tiny_model, shutil.copytree(tiny_model, tmp_path / "second")
    flags = ("--engine", ".", "--scenario", "long", "--max-slowdown", 1000)
    referee("compare-workflows", clone, "--model", *models, *flags, expect=0)
    workflow = clone / ".github/workflows/compare.yml"
    short = "          quick: true\n          sessions: 2\n"
    workflow.write_text(
        workflow.read_text().replace("          engine:", f"{short}          engine:")
    )
    repository = Repository(ChallengeFolder(clone), github, runner_home, tmp_path)
    repository.prefix, parted = "", git(clone, "rev-parse", "main")

    def change():
        """It also brings a referee of its own, which must not be the one that runs."""
        write_library(clone, DRIFTS)
        action = clone / ".github/referee/action.yml"
        action.write_text(action.read_text().replace("cd ", "exit 1; cd "))

    commit = repository.open_pull_request(7, change)
    pull = repository.merged_for_a_run(7, commit)
    result = repository.act("compare", "pull_request", {"number": 7, "pull_request": pull})
    assert result.returncode == 0, result.text
    folders = sorted((tmp_path / "artifacts").iterdir())
    assert [folder.name for folder in folders] == ["compare-0-1", "compare-1-1"], result.text
    report = json.loads((folders[0] / "compare.json").read_text())
    assert (report["base"]["commit"], report["head"]["commit"]) == (parted, commit)

    github.merge_bases[github.pulls[7]["base"]["sha"]] = parted
    run = github.add_comparison(commit, {folder.name: zipped(folder) for folder in folders})
    result = repository.act("compare-comment", "workflow_run", {"workflow_run": {"id": run}})
    assert result.returncode == 0, result.text
    (body,) = github.bodies()
    assert "**Failed: HEAD is another model. It fails plain-pass." in body
    assert body.count("| fails elsewhere |") == 2
    assert github.statuses == [(commit, "referee/compare", "failure")]

    for label, starts in (("bug", False), ("referee:accept-change", True)):
        event = {"action": "labeled", "label": {"name": label}, "pull_request": pull}
        result = repository.act("compare-label", "pull_request", event)
        assert (result.returncode, "will follow the label" in result.text) == (0, starts)


def test_a_change_of_documents_passes_its_job_with_nothing_installed(github, tmp_path):
    clone = write_library(tmp_path / "clone")
    git(clone, "init", "--quiet", "--initial-branch=main")
    referee("compare-workflows", clone, expect=0)
    repository = Repository(ChallengeFolder(clone), github, tmp_path / "runner", tmp_path)
    repository.prefix = ""
    commit = repository.open_pull_request(7, lambda: (clone / "README.md").write_text("New"))
    pull = repository.merged_for_a_run(7, commit)
    result = repository.act("compare", "pull_request", {"number": 7, "pull_request": pull})
    assert (result.returncode, "Skipped: only documents" in result.text) == (0, True), result.text
    assert not (tmp_path / "artifacts").exists()
    assert not (tmp_path / "runner/tool_cache/mlx-referee").exists()


def test_a_refused_overlay_is_explained_by_a_runner_without_mlx(
    challenge, github, runner_home, tmp_path
):
    repository = Repository(challenge, github, runner_home, tmp_path)

    def change():
        challenge.append("# faster")
        challenge.append("time.sleep(1)", "baseline/runtime.py")

    commit = repository.open_pull_request(7, change)
    result = repository.preview(7, commit)
    assert result.returncode != 0
    assert "Run Main referee transform" not in result.text

    repository.home = tmp_path / "another-runner"
    repository.comment(
        github.add_preview(commit, zipped(repository.artifact), conclusion="failure")
    )
    assert "'baseline/runtime.py' is changed, but is not editable" in github.bodies()[0]
    assert github.statuses == [(commit, "referee/contest/preview", "failure")]
    installed = {path.name for path in repository.home.glob("**/site-packages/*")}
    assert ("github" in installed, "mlx" in installed) == (True, False)


@pytest.mark.usefixtures("_official")
def test_prepare_then_a_sharded_official_run_from_s3(
    small, tiny_model, github, s3, claude, runner_home, tmp_path
):
    """With published actions, on a self-hosted runner. The organiser's own machine runs no model."""
    for part in ("actions", "harness", "schemas"):
        shutil.copytree(
            ROOT / part, tmp_path / "published" / part, ignore=shutil.ignore_patterns("__pycache__")
        )
    challenge, url = ChallengeFolder(tmp_path / "contest"), f"s3://{BUCKET}/act"
    referee(
        "init",
        challenge.path,
        "--model",
        tiny_model,
        "--defer",
        "--actions",
        PUBLISHED,
        "--shards",
        2,
        expect=0,
    )
    assert not (challenge.path / "public/golden.json").exists()
    shutil.copy(small.path / "challenge.toml", challenge.path)
    for side in ("baseline", "submission"):
        challenge.use("faster", side)
    texts, questions = hidden.write_material(tmp_path / "material")
    flags = ["--private", url, "--texts", texts, "--questions", questions, "--defer"]
    referee("private", challenge.path, *flags, env=s3.env, expect=0)
    repository = Repository(challenge, github, runner_home, tmp_path)
    options = {
        "secrets": {**s3.env, "ANTHROPIC_API_KEY": claude.env["ANTHROPIC_API_KEY"]},
        "variables": {"REFEREE_PRIVATE": url},
        "env": {
            "RUNNER_ENVIRONMENT": "self-hosted",
            "ANTHROPIC_BASE_URL": claude.env["ANTHROPIC_BASE_URL"],
        },
    }

    prepared = repository.act("prepare", "workflow_dispatch", {}, **options)
    assert prepared.returncode == 0, prepared.text
    assert re.search(r"accuracy budget.*should take about \d+ min", prepared.text, re.DOTALL)
    shutil.copytree(tmp_path / "artifacts/prepared-1", challenge.path, dirs_exist_ok=True)
    commit_all(challenge.path)

    commit = repository.open_pull_request(7, lambda: challenge.append("# faster"))
    inputs = {"pull-request": "7", "commit": commit}
    result = repository.act("official", "workflow_dispatch", {"inputs": inputs}, **options)
    assert result.returncode == 0, result.text
    files = read_public(repository.artifact)
    gates = files["score.json"]["gates"]
    assert (gates.pop("review"), set(gates.values())) == ("skipped", {"passed"})
    assert (files["score.json"]["estimates"]["machines"], files["score.json"]["runner"]) == (
        2,
        "ubuntu-24.04",
    )
    shards = [read_public(tmp_path / f"artifacts/shard-{n}-1") for n in (1, 2)]
    assert [shard["setup.json"]["question_count"] for shard in shards] == [hidden.QUESTIONS, 0]
    for number, shard in enumerate(shards, start=1):
        assert files[f"totals-00{number}.json"] == shard[f"totals-00{number}.json"]
    stored = s3.client.get_object(
        Bucket=BUCKET, Key=f"act/{files['score.json']['digests']['bundle']}.json"
    )
    (tmp_path / "bundle").write_bytes(stored["Body"].read())
    hidden.assert_nothing_leaked(
        SimpleNamespace(text=prepared.text + result.text, files=files), tmp_path / "bundle"
    )
    assert not (tmp_path / "cache.log").exists()
    assert not list(runner_home.glob("**/mlx-referee/run/private"))

    title = run_title(challenge, inputs)
    repository.comment(
        github.add_official(7, commit, zipped(repository.artifact), display_title=title)
    )
    assert "### contest: official result\n\n**Passed" in github.bodies()[0]
    assert github.statuses == [(commit, "referee/contest/official", "success")]


def test_a_run_over_the_limit_of_attempts_stops_at_once_and_its_comment_says_why(
    github, runner_home, tmp_path
):
    contest = Contest.at(tmp_path / "contest")
    contest.set(board={"attempts": 1})
    for name, content in workflow_files("contest", ".", Hosting(None, "a", "ubuntu-24.04")).items():
        (contest.path / name).parent.mkdir(parents=True, exist_ok=True)
        (contest.path / name).write_bytes(
            content.replace(b'runner: "ubuntu-24.04"', b"runner: timing")
        )
    repository = Repository(contest, github, runner_home, tmp_path)
    git(contest.path, "remote", "add", "origin", tmp_path / "origin.git")
    earlier = ["--from", contest.result("a", 1.2), "--author", "author", "--branch", "leaderboard"]
    referee("board", "add", contest.path, *earlier, expect=0)

    commit = repository.open_pull_request(7, lambda: contest.append("# faster"))
    inputs = {"pull-request": "7", "commit": commit}
    options = {"env": {"RUNNER_ENVIRONMENT": "self-hosted"}}
    result = repository.act("official", "workflow_dispatch", {"inputs": inputs}, **options)
    assert (result.returncode, "Run Main referee setup" in result.text) == (1, False), result.text

    run = github.add_official(7, commit, None, conclusion="failure")
    github.other_artifacts[run] = [path.name for path in (tmp_path / "artifacts").iterdir()]
    referee(
        "comment",
        contest.path,
        "--run-id",
        run,
        env={**github.env, "GITHUB_TOKEN": TOKEN},
        expect=0,
    )
    assert "has used all of their attempts" in github.bodies()[0]


def test_an_official_draft_run_is_reviewed_before_it_ends(drafting, github, runner_home, tmp_path):
    drafting.set(review={"fresh_conversations": 3, "fresh_tokens": 16})
    repository = Repository(drafting, github, runner_home, tmp_path)
    commit = repository.open_pull_request(7, lambda: drafting.append("", "submission/server.py"))
    inputs = {"pull-request": "7", "commit": commit}
    options = {
        "variables": {"REFEREE_PRIVATE": drafting.store},
        "env": {"RUNNER_ENVIRONMENT": "self-hosted"},
    }
    result = repository.act("official", "workflow_dispatch", {"inputs": inputs}, **options)
    assert result.returncode == 0, result.text
    files = read_public(repository.artifact)
    assert (files["review.json"]["status"], files["score.json"]["hold"]) == (
        "incomplete",
        "awaiting_review",
    )
    assert files["review.json"]["submission"] == files["score.json"]["digests"]["submission"]
    hidden.assert_nothing_leaked(SimpleNamespace(text=result.text, files=files), drafting.bundle)


def test_an_official_generate_run_reaches_its_comment_and_the_board(
    generating, github, runner_home, tmp_path
):
    repository = Repository(generating, github, runner_home, tmp_path)
    commit = repository.open_pull_request(7, lambda: generating.append("# faster"))
    inputs = {"pull-request": "7", "commit": commit}
    options = {
        "variables": {"REFEREE_PRIVATE": generating.store},
        "env": {"RUNNER_ENVIRONMENT": "self-hosted"},
    }
    result = repository.act("official", "workflow_dispatch", {"inputs": inputs}, **options)
    assert result.returncode == 0, result.text
    files = read_public(repository.artifact)
    hidden.assert_nothing_leaked(SimpleNamespace(text=result.text, files=files), generating.bundle)

    title = run_title(generating, inputs)
    public = shutil.copytree(repository.artifact, tmp_path / "public")  # the next run clears it
    run = github.add_official(7, commit, zipped(public), display_title=title)
    repository.comment(run)
    assert "### contest: official result\n\n**Passed" in github.bodies()[0]
    assert "turns: latency" in github.bodies()[0]
    board = ["--data", tmp_path / "board", "--from", public, "--author", "author-1"]
    referee("board", "add", generating.path, *board, expect=0)
    assert "author-1" in (tmp_path / "board/contest/index.html").read_text()
    assert any(
        "turns: latency" in page.read_text() for page in (tmp_path / "board").rglob("*.html")
    )
