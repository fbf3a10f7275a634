"""Drives the real command on challenge folders."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import jsonschema
import psutil
import pytest
import tomlkit

from mlx_referee.contest.validation.validate import validate
from mlx_referee.formats.faults import load_schema
from mlx_referee.formats.public import kind_of
from support import warm
from support.clock import SKIPPING

ROOT = Path(__file__).resolve().parents[2]
SUBMISSIONS = ROOT / "fixtures" / "submissions"
DRAFTERS = ROOT / "fixtures" / "drafters"
REFEREE = [sys.executable, "-m", "mlx_referee"]
# The start of a condition for `on_step`, in a quick run of the `challenge` fixture.
# Only a golden's case has a prompt of 40 tokens, and only in a session does a request precede it.
IN_A_SESSION = """
self.requests = getattr(self, "requests", 0) + (self.held == 16)
if len(tokens) > 1 or self.held == 1: self.prompt = self.held
if self.requests > 1 and self.prompt == 40"""


def referee(*arguments, expect=None, command=None, env=None, cwd=None):
    """With a `command` other than SKIPPING, the run starts from nothing. Otherwise see `warm`."""
    arguments = list(map(str, arguments))
    options = {"env": {**os.environ, "COLUMNS": "200", **(env or {})}, "cwd": cwd, "timeout": 900}
    forks = command in (None, SKIPPING)
    result = (forks and warm.run(arguments, **options, skips=bool(command))) or subprocess.run(
        [*(command or REFEREE), *arguments], capture_output=True, text=True, **options
    )
    result.text = result.stdout + result.stderr
    assert expect is None or result.returncode == expect, result.text
    return result


def need(available, what):
    """Skips for want of a tool, except under .ci/run."""
    if not available:
        (pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip)(f"needs {what}")


def tool(name):
    """A program from `make test`'s conda-forge environment, or from PATH."""
    folders = [ROOT / ".tools/bin", ROOT / ".tools/ollama/bin", os.environ["PATH"]]
    found = shutil.which(name, path=":".join(map(str, folders)))
    need(found, f"{name}, from conda-forge")
    return found


def git(folder, *arguments, **options):
    command = [
        "git",
        "-C",
        folder,
        "-c",
        "user.name=t",
        "-c",
        "user.email=t@example.com",
        *arguments,
    ]
    return subprocess.check_output(command, **options).decode().strip()


def commit_all(folder):
    if not (folder / ".git").exists():
        git(folder, "init", "--quiet", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message=change")
    return git(folder, "rev-parse", "HEAD")


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def alive(processes):
    living = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


def read_public(folder):
    """Every file by name, each checked against its schema by an independent validator."""
    files = {}
    for path in folder.iterdir():
        files[path.name] = json.loads(path.read_text())
        schema = load_schema(kind_of(path.name).SCHEMA)
        jsonschema.Draft202012Validator(schema).validate(files[path.name])
    return files


@dataclass
class ChallengeFolder:
    path: Path

    def copy(self, target):
        return ChallengeFolder(Path(shutil.copytree(self.path, target)))

    def set(self, **tables):
        file = self.path / "challenge.toml"
        settings = tomlkit.parse(file.read_text())
        for table, values in tables.items():
            settings.setdefault(table, {}).update(values)
        file.write_text(tomlkit.dumps(settings))

    def use(self, fixture, side="submission"):
        shutil.rmtree(self.path / side)
        shutil.copytree(SUBMISSIONS / fixture, self.path / side)

    def append(self, code, file="submission/runtime.py"):
        with (self.path / file).open("a") as source:
            source.write("\nimport os, sys, time\n" + textwrap.dedent(code))

    def on_step(self, code, side="submission"):
        """Run `code` after each step, with `self`, `tokens` and `logits` in reach."""
        body = textwrap.indent(textwrap.dedent(code), "    ")
        wrapper = f"def step(self, tokens, honest=Runtime.step):\n    logits = honest(self, tokens)\n{body}"
        self.append(f"{wrapper}\n    return logits\nRuntime.step = step\n", f"{side}/runtime.py")

    def run(self, *arguments, expect, quick=True, **options):
        flags = ["--quick"] if quick else []
        result = referee("run", self.path, *flags, *arguments, expect=expect, **options)
        if expect != 2:
            result.files = read_public(self.path / "results")
            assert validate(self.path / "results").faults == []
            result.score = result.files["score.json"]
            result.failure = result.score["failure"]
        return result
