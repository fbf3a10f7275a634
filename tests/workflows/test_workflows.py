"""What every workflow and action must be, the generated ones included."""

import json
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from itertools import dropwhile
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from packaging.requirements import Requirement

from mlx_referee.contest.commands.workflows import Hosting, workflow_files
from mlx_referee.publish.workflows import installed_from
from support.challenges import ROOT, git, referee, tool

PIN = "c" * 40
RUNS_SUBMISSIONS = {"transform", "benchmark", "review", "compare"}


@pytest.fixture(scope="module", params=["this repository", "copied", "published"])
def repository(request, tmp_path_factory):
    if request.param == "this repository":
        return ROOT
    root = tmp_path_factory.mktemp("repository")
    git(root, "init", "--quiet")
    flags = ["--actions", f"owner/referee@{PIN}", "--official-runner", "self-hosted,macOS,ARM64"]
    kinds = {"one": ["--shards", 2], "two": ["--example", "draft"]}
    for name, kind in kinds.items():
        referee(
            "init",
            root / "contests" / name,
            "--repository",
            root,
            *kind,
            *flags * (request.param == "published"),
            expect=0,
        )
    published = flags[:2] * (request.param == "published")
    timed = ["--scenario", "chat", "load", "--max-first-token", "2000"] * (
        request.param == "published"
    )
    referee("compare-workflows", root, "--model", "a/b", "c/d@v1", *timed, *published, expect=0)
    return root


def workflows(root):
    return {
        path: yaml.safe_load(path.read_text()) for path in (root / ".github/workflows").iterdir()
    }


def action_of(step):
    found = re.search(r"/actions/([\w-]+)(@|$)", step.get("uses", ""))
    return found and found[1]


def test_a_load_and_its_limits_are_for_the_named_models_and_not_for_miniatures(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    load = ("--scenario", "load", "--rate", "0.5", "2", "--max-between-tokens", "70")
    referee("compare-workflows", tmp_path, "--model", "a/b", *load, expect=0)
    job = workflows(tmp_path)[tmp_path / ".github/workflows/compare.yml"]["jobs"]["compare"]
    changed, named = job["strategy"]["matrix"]["include"]
    assert (changed["rate"], changed["max-between-tokens"]) == ("", "")
    assert (named["rate"], named["max-between-tokens"]) == ("0.5 2", "70")
    (step,) = (step for step in job["steps"] if step.get("id") == "compare")
    assert step["with"]["rate"] == "${{ matrix.rate }}"


@pytest.mark.parametrize(("flags", "skips"), [([], True), (["--no-skip-docs"], False)])
def test_documents_are_skipped_unless_the_engine_reads_them(tmp_path, flags, skips):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    referee("compare-workflows", tmp_path, *flags, expect=0)
    assert ("skip-docs" in (tmp_path / ".github/workflows/compare.yml").read_text()) == skips


def test_actionlint_and_zizmor_are_clean(repository):
    folders = [name for name in (".github", "actions") if (repository / name).exists()]
    for command in (
        [tool("actionlint")],
        [Path(sys.executable).with_name("zizmor"), "--offline", *folders],
    ):
        result = subprocess.run(command, cwd=repository, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def test_no_job_has_both_submission_code_and_a_write_token(repository):
    seen = set()
    for workflow in workflows(repository).values():
        assert workflow["permissions"] == {}
        assert "pull_request_target" not in workflow[True]  # YAML reads the key `on` as true
        for job in workflow["jobs"].values():
            actions = {action_of(step) for step in job["steps"]}
            if "write" in job["permissions"].values():
                checkout, *unpacking, writer = job["steps"]
                assert unpacking in ([], [{"uses": "./.github/referee"}])
                assert checkout["with"] == {"persist-credentials": False}
                assert action_of(writer) in ("comment", "compare-comment", "conflicts", "board")
                seen.add("writes")
            if actions & RUNS_SUBMISSIONS:
                assert job["permissions"] == {"contents": "read"}
                seen.add("runs")
    assert seen == {"writes", "runs"}


def test_each_secret_reaches_only_the_step_that_needs_it(repository):
    allowed = {
        "setup": ("R2_", "HF_"),
        "prepare": ("R2_", "HF_"),
        "judge": "ANTHROPIC_",
        "review": "ANTHROPIC_",
    }
    for path, workflow in workflows(repository).items():
        in_steps = 0
        for job in workflow["jobs"].values():
            for step in job["steps"]:
                for name in re.findall(r"secrets\.(\w+)", json.dumps(step)):
                    assert name.startswith(allowed[action_of(step)])
                    assert ("environment" in job, list(workflow[True])) == (
                        True,
                        ["workflow_dispatch"],
                    )
                    in_steps += 1
        assert path.read_text().count("secrets.") == in_steps


@pytest.mark.parametrize("example", ["dense", "moe", "draft"])
def test_git_ignores_nothing_that_init_writes(tmp_path, example):
    referee("init", tmp_path, "--example", example, expect=0)
    git(tmp_path, "init", "--quiet")
    assert git(tmp_path, "ls-files", "--others", "--ignored", "--exclude-standard") == ""


def test_the_review_step_that_runs_the_server_has_no_secret():
    steps = yaml.safe_load((ROOT / "actions/review/action.yml").read_text())["runs"]["steps"]
    assert [step["run"].split("=")[-1] for step in steps if "api-key" in str(step)] == ["judge"]


def test_the_models_are_cached_before_any_submission_code_has_run(repository):
    savers = {
        path.parent.name
        for path in ROOT.glob("actions/*/action.yml")
        for step in yaml.safe_load(path.read_text())["runs"]["steps"]
        if re.match("actions/cache(/save)?@", step.get("uses", ""))
        and "models" in step["with"]["path"]
    }
    assert "setup" in savers
    for job in (job for w in workflows(repository).values() for job in w["jobs"].values()):
        actions = [action_of(step) for step in job["steps"]]
        assert savers.isdisjoint(dropwhile(lambda name: name not in RUNS_SUBMISSIONS, actions))


@pytest.mark.parametrize(("score", "output"), [(0.0, "0.0"), (1.25, "1.25"), (None, "")])
def test_only_a_run_with_no_score_has_an_empty_output(tmp_path, score, output):
    (tmp_path / "score.json").write_text(json.dumps({"status": "passed", "score": score}))
    env = {"INPUT_PATH": tmp_path, "GITHUB_OUTPUT": tmp_path / "output"}
    command = [sys.executable, "-I", ROOT / "actions/launch.py", "verdict", "validate"]
    subprocess.run(command, env=env, check=True)
    assert (tmp_path / "output").read_text() == f"status=passed\nscore={output}\n"


def test_workflows_are_short_pinned_and_never_drop_an_official_run(repository):
    for path, workflow in workflows(repository).items():
        assert len(path.read_text().splitlines()) <= 120
        assert ("concurrency" in json.dumps(workflow, default=str)) == path.name.endswith(
            ("preview.yml", "compare.yml", "ci.yml")
        )
        for uses in re.findall(r" uses: (\S+)", path.read_text()):
            unpacked = uses.replace("./.github/referee/actions", str(ROOT / "actions"))
            is_local = (repository / unpacked / "action.yml").exists()
            assert is_local or re.search(r"@[0-9a-f]{40}$", uses)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("actions/*/action.yml")), ids=lambda path: path.parent.name
)
def test_an_action_passes_its_documented_inputs_through_the_environment(path):
    name = "compare-on-github" if path.parent.name.startswith("compare") else "actions"
    action, page = yaml.safe_load(path.read_text()), (ROOT / f"docs/{name}.md").read_text()
    steps = action["runs"]["steps"]
    assert not any("${{" in step.get("run", "") for step in steps)
    assert all(re.search(r"@[0-9a-f]{40}$", step["uses"]) for step in steps if "uses" in step)
    for name in action.get("inputs", ()):
        assert f"inputs.{name} " in json.dumps([(s.get("env"), s.get("if")) for s in steps])
    assert all(
        f"`{name}`" in page for name in (*action.get("inputs", ()), *action.get("outputs", ()))
    )


def test_this_repositorys_own_workflows_are_what_init_writes():
    hosting = Hosting(".", "ubuntu-24.04", "ubuntu-24.04")
    for name, content in workflow_files("dense", "fixtures/examples/dense", hosting).items():
        assert (ROOT / name).read_bytes() == content


def test_the_actions_pins_satisfy_the_package_and_the_light_set_has_no_mlx():
    full, light = (
        (ROOT / f"actions/requirements-{kind}.txt").read_text() for kind in ("full", "light")
    )
    pins = dict(re.findall(r"(?m)^([\w-]+)==(\S+)", full))
    for wanted in map(
        Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ):
        # `make pins` leaves out pip, which comes with the environment.
        assert wanted.name == "pip" or pins[wanted.name] in wanted.specifier, "run `make pins`"
    assert "mlx" not in light
    with_torch = (ROOT / "actions/requirements-torch.txt").read_text()
    assert set(full.splitlines()) < set(with_torch.splitlines()), "run `make pins`"
    assert "\ntorch==" in with_torch
    assert "://" not in full + light + with_torch


def launched(verb, tmp_path, **inputs):
    """Do a step of the compare action, with a stand-in for its Python. Return what that is given."""
    action = yaml.safe_load((ROOT / "actions/compare/action.yml").read_text())
    values = {name: each["default"] for name, each in action["inputs"].items()} | inputs
    (step,) = [s for s in action["runs"]["steps"] if s.get("run", "").endswith(f"{verb} compare")]
    env = {
        name: re.sub(r"\$\{\{ inputs\.(\S+) }}", lambda found: values[found[1]], text)
        for name, text in step["env"].items()
    }
    env |= {"RUNNER_TEMP": tmp_path, "RUNNER_TOOL_CACHE": tmp_path}
    env["GITHUB_OUTPUT"] = tmp_path / verb
    command = [sys.executable, "-I", ROOT / "actions/launch.py", verb, "compare"]
    return subprocess.check_output(command, env=env, text=True).splitlines()


@pytest.mark.parametrize(
    ("inputs", "kind", "flags"),
    [
        ({}, "full", []),
        ({"engine": "transformers"}, "torch", []),
        ({"reference": "transformers"}, "torch", ["--reference=transformers"]),
        ({"seed": "0", "no-timing": "true"}, "full", ["--seed=0", "--no-timing"]),
        ({"trust-remote-code": "true"}, "full", ["--trust-remote-code"]),
        ({"accept-change": "true"}, "full", ["--accept-change"]),
        (
            {
                "engine": "llama-server",
                "scenarios": "load",
                "rate": "2.5",
                "max-first-token": "2000",
                "max-between-tokens": "100",
            },
            "full",
            ["--scenario=load", "--rate=2.5", "--max-first-token=2000", "--max-between-tokens=100"],
        ),
        (
            {
                "head-models": "a b",
                "max-kl": "0.1",
                "head-options": "adapter=my $HOME\n\n--x=1,2\n",
            },
            "full",
            [
                *("--head-model=a", "--head-model=b", "--max-kl=0.1"),
                *("--head-option=adapter=my $HOME", "--head-option=--x=1,2"),
            ],
        ),
    ],
)
def test_the_compare_action_has_pytorch_only_if_needed_and_passes_on_its_inputs(
    tmp_path, inputs, kind, flags
):
    launched("locate", tmp_path, **inputs)
    outputs = dict(line.split("=") for line in (tmp_path / "locate").read_text().splitlines())
    python = Path(outputs["environment"], "bin/python")
    assert python.parts[-3].startswith(kind)
    python.parent.mkdir(parents=True)
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    python.chmod(0o755)
    usual = ("--engine=", "--max-slowdown=", "--out=", "--repo=")
    words = launched("run", tmp_path, **inputs)
    assert f"--engine={inputs.get('engine', 'mlx-lm')}" in words
    given = [word for word in words[: words.index("--")] if word.startswith("--")]
    assert {word for word in given if not word.startswith(usual)} == {"--model=changed", *flags}


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        (
            {"url": "https://github.com/some/referee.git", "vcs_info": {"commit_id": PIN}},
            f"some/referee@{PIN}",
        ),
        (
            {"url": "ssh://git@github.com/some/referee", "vcs_info": {"commit_id": PIN}},
            f"some/referee@{PIN}",
        ),
        ({"url": f"https://github.com/some/referee/archive/{PIN}.zip"}, f"some/referee@{PIN}"),
        ({"url": "https://github.com/some/referee/archive/main.zip"}, None),
        ({"url": "https://github.com.example/some/referee", "vcs_info": {"commit_id": PIN}}, None),
        ({"url": "file:///some/referee", "vcs_info": {"commit_id": PIN}}, None),
        (None, None),
    ],
)
def test_the_actions_owner_comes_from_the_installation_or_not_at_all(monkeypatch, origin, source):
    installed = SimpleNamespace(read_text=lambda name: origin and json.dumps(origin))
    monkeypatch.setattr(metadata, "distribution", lambda name: installed)
    assert installed_from() == source


@pytest.mark.parametrize(
    "flags", [["--actions", "owner/referee@main"], ["--preview-runner", "${{ x }}"]]
)
def test_an_unsafe_option_is_refused_before_anything_is_written(tmp_path, flags):
    assert flags[0] in referee("init", tmp_path / "new", *flags, expect=2).stderr
    assert not (tmp_path / "new").exists()


def test_init_takes_the_runners_and_ends_with_the_remaining_steps(tmp_path):
    flags = ["--preview-runner", "macos-15", "--official-runner", "group:Timing"]
    steps = referee("init", tmp_path / "contest", *flags, expect=0).stdout
    needed = ('"contest-official"', "first-time", "private repository", "REFEREE_PRIVATE")
    assert [words for words in (*needed, "referee check-github") if words not in steps] == []
    runners = {
        path.stem: job["runs-on"]
        for path, w in workflows(tmp_path / "contest").items()
        for job in w["jobs"].values()
    }
    upkeep = workflows(tmp_path / "contest")[
        tmp_path / "contest/.github/workflows/contest-upkeep.yml"
    ]
    assert runners["contest-preview"] == upkeep["jobs"]["cache"]["runs-on"] == "macos-15"
    assert runners["contest-official"] == runners["contest-prepare"] == {"group": "Timing"}


def test_a_runner_with_an_unsuitable_python_uses_another(tmp_path):
    (other := tmp_path / "Python/3.13.1/arm64/bin/python3").parent.mkdir(parents=True)
    other.write_text('#!/bin/sh\necho "$0 $3"')
    other.chmod(0o755)
    launch = "import runpy, sys; sys.version_info = (3, 99); sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    command = [sys.executable, "-c", launch, ROOT / "actions/launch.py", "install", "setup"]
    printed = subprocess.check_output(
        command, env={"PATH": "/nowhere", "RUNNER_TOOL_CACHE": tmp_path}, text=True
    )
    assert printed == f"{other} install\n"
