"""The board's workflow and action under `act`, pushing to a real repository."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mlx_referee.contest.commands import workflows
from support.board import Contest, sha
from support.challenges import ROOT, commit_all, git, tool
from support.github import TOKEN, zipped

pytestmark = pytest.mark.xdist_group("act")
STAND_INS = Path(__file__).parent / "stand_ins"


def act(root, github, event, payload):
    (root / "event.json").write_text(
        json.dumps({**payload, "repository": {"default_branch": "main"}})
    )
    command = [tool("act"), event, "-W", ".github/workflows/contest-board.yml"]
    command += ["-e", root / "event.json", "-P", "ubuntu-24.04=-self-hosted"]
    command += ["--action-offline-mode", "--no-cache-server", "--no-skip-checkout"]
    command += ["--artifact-server-addr", "127.0.0.1", "--cache-server-addr", "127.0.0.1"]
    command += ["--container-daemon-socket", "-", "--action-cache-path", root / "runner"]
    command += ["--actor", "maintainer-1", "--secret", f"GITHUB_TOKEN={TOKEN}"]
    files = (
        root / "contest/.github/workflows/contest-board.yml",
        ROOT / "actions/board/action.yml",
    )
    for name, pin in re.findall(
        r"uses: actions/([\w-]+)[\w/]*@(\w+)", "".join(map(Path.read_text, files))
    ):
        command += ["--local-repository", f"actions/{name}@{pin}={STAND_INS / name}"]
    settings = {"STAND_INS": root, "GITHUB_SERVER_URL": "http://127.0.0.1", **github.env}
    command += [f"--env={name}={value}" for name, value in settings.items()]
    env = {**os.environ, "ACT_DISABLE_VERSION_CHECK": "1", "XDG_CONFIG_HOME": str(root / "runner")}
    result = subprocess.run(
        command, cwd=root / "contest", env=env, capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stdout + result.stderr


def with_an_environment(root):
    """As on a runner that has kept one. The other tests under `act` pay for installing it."""
    env = {
        "PATH": os.environ["PATH"],
        "RUNNER_TOOL_CACHE": root / "runner/tool_cache",
        "GITHUB_OUTPUT": root / "located",
    }
    launch = ["python3", "-I", ROOT / "actions/launch.py", "locate", "board"]
    subprocess.run(launch, cwd=root, env=env, check=True)
    folder = Path(re.search(r"(?m)^environment=(.*)", (root / "located").read_text())[1])
    assert folder.name.startswith("light-")
    (python := folder / "bin/python").parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"')
    python.chmod(0o755)
    (folder / "complete").touch()


def test_a_finished_run_and_a_ruling_reach_the_branch(github, tmp_path, monkeypatch):
    monkeypatch.setattr(workflows, "installed_from", lambda: None)
    contest, hosting = Contest.at(tmp_path / "contest"), workflows.Hosting(None, "a", "b")
    for name, content in workflows.workflow_files("contest", ".", hosting).items():
        (contest.path / name).parent.mkdir(parents=True, exist_ok=True)
        (contest.path / name).write_bytes(content)
    commit_all(contest.path)
    git(tmp_path, "clone", "--quiet", "--bare", contest.path, "origin.git")

    with_an_environment(tmp_path)
    github.add_pull(7, sha("a"))
    run = github.add_official(7, sha("a"), zipped(contest.result("a", 1.2)))
    act(tmp_path, github, "workflow_run", {"workflow_run": {"id": run}})
    inputs = {"command": "withdraw", "id": f"{run}-1", "reason": "--it's $HOME; `id`"}
    act(tmp_path, github, "workflow_dispatch", {"inputs": inputs})

    origin = tmp_path / "origin.git"
    assert git(origin, "log", "--format=%s", "leaderboard").splitlines() == [
        f"Withdraw {run}-1 (contest)",
        f"Add {run}-1 (contest)",
    ]
    ruling = json.loads(git(origin, "show", "leaderboard:contest/log/000002-ruling.json"))
    assert (ruling["reason"], ruling["by"]) == (inputs["reason"], "maintainer-1")
