"""What the commands add to a repository, and how they upgrade one that a release has set up."""

import io
import os
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata

import pytest
import yaml

from mlx_referee.compare.workflows import write_workflows
from mlx_referee.publish import wheel, workflows
from mlx_referee.publish.wheel import WHEEL_NAME
from mlx_referee.storage import bundled
from support.challenges import ROOT, commit_all, git, referee

COPY = ".github/referee"
PACKED = {".gitignore", "action.yml", WHEEL_NAME}
PUBLISHED = f"owner/referee@{'c' * 40}"
UNPACK = f"      - uses: ./{COPY} # zizmor: ignore[self-repository]\n"
RELEASED_ACTION = """\
name: mlx-referee clean
description: Wipes the run's private half and all that a submission touched. Run it last, with `always()`.

runs:
  using: composite
  steps:
    - name: referee clean
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" run clean
"""
OWN_WORKFLOW = """\
on: push
jobs:
  grade:  # mine
    steps:
    - uses: actions/checkout@v7
    - name: Grade
      uses: "./.github/referee/actions/compare"
    - uses: ./.github/referee/actions/clean
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture
def root(tmp_path):
    git(tmp_path, "init", "--quiet")
    return tmp_path


@pytest.fixture
def released_contest(root):
    """As release 0.1.0 wrote it, with one file for its copy, and an edit of the organiser's."""
    referee("init", root / "contest", "--repository", root, "--official-runner=timing", expect=0)
    for name in PACKED:
        (root / COPY / name).unlink()
    write(root / COPY / "actions/clean/action.yml", RELEASED_ACTION)
    for path in root.glob(".github/workflows/*"):
        path.write_text(path.read_text().replace(UNPACK, "") + "# my own edit\n")
    return root


def unpack(root):
    (step,) = yaml.safe_load((root / COPY / "action.yml").read_text())["runs"]["steps"]
    env = {"PATH": os.environ["PATH"], "GITHUB_ACTION_PATH": root / COPY, **step["env"]}
    return subprocess.run(["bash", "-ec", step["run"]], env=env, capture_output=True, text=True)


def test_a_contest_and_a_comparison_share_three_files_that_git_keeps(root):
    write(root / ".gitignore", "*.whl\n")
    for name in ("one", "two"):
        assert "exists" not in referee("init", root / name, "--repository", root, expect=0).text
    referee("compare-workflows", root, expect=0)
    commit_all(root)
    added = git(root, "ls-files", ".github", ":!.github/workflows").split()
    assert set(added) == {f"{COPY}/{name}" for name in PACKED}

    assert unpack(root).returncode == 0
    assert git(root, "status", "--porcelain") == ""
    assert contents(root / COPY / "actions").keys() >= {"launch.py", "setup/action.yml"}
    unpacked = root / COPY / "harness/mlx_referee/_bundled"
    texts = [*bundled.PROMPTS, *bundled.GRADED_TEXTS]
    assert all((unpacked / path.relative_to(ROOT)).exists() for path in texts)


def test_a_referee_from_github_adds_only_workflows(root, monkeypatch):
    referee("compare-workflows", root, expect=0)
    monkeypatch.setattr(workflows, "installed_from", lambda: PUBLISHED)
    write_workflows(
        root, [], {"engine": "mlx-lm"}, runner="ubuntu-24.04", actions=None, skips_docs=True
    )
    assert [path.name for path in (root / ".github").iterdir()] == ["workflows"]


def test_a_wheel_that_has_changed_is_not_unpacked(root):
    referee("compare-workflows", root, expect=0)
    with zipfile.ZipFile(root / COPY / WHEEL_NAME, "a") as archive:
        archive.writestr("more.py", "")
    result = unpack(root)
    assert (result.returncode, "is not the file that was written" in result.stdout) == (1, True)
    assert contents(root / COPY).keys() == PACKED


def test_the_wheel_has_what_a_built_one_has_and_packs_itself_again(tmp_path):
    with zipfile.ZipFile(io.BytesIO(wheel.build_wheel())) as archive:
        archive.extractall(tmp_path / "site")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    included = project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    assert [place for place in included.values() if not (tmp_path / "site" / place).exists()] == []
    (packed,) = metadata.distributions(path=[str(tmp_path / "site")])
    assert packed.requires == metadata.requires("mlx-referee")
    assert packed.entry_points.names == {"referee"}

    program = (
        "import sys; sys.path.insert(0, sys.argv[1]); from mlx_referee.publish import wheel;"
        "assert wheel.__file__.startswith(sys.argv[1]); sys.stdout.buffer.write(wheel.build_wheel())"
    )
    again = subprocess.check_output([sys.executable, "-I", "-c", program, tmp_path / "site"])
    assert again == wheel.build_wheel()


def test_what_an_organiser_leaves_in_a_clones_example_stays_out_of_the_wheel(root, monkeypatch):
    monkeypatch.setattr(bundled, "ROOT", root)
    for constant, name in (("EXAMPLES", "examples"), ("VARIANTS", "variants")):
        monkeypatch.setattr(bundled, constant, root / name)
        write(root / name / "shipped.txt", "public")
    commit_all(root)
    write(root / "examples/dense/store/bundle.json", "hidden")
    assert wheel._fixture_names() == ["examples/shipped.txt", "variants/shipped.txt"]


def test_an_upgrade_removes_the_released_source_and_nothing_of_the_users(released_contest):
    root = released_contest
    own = {"NOTES.md": "mine", "actions/mine/action.yml": RELEASED_ACTION, "LICENSE": "edited"}
    for name, text in own.items():
        write(root / COPY / name, text)
    write(root / COPY / "harness/mlx_referee/__pycache__/cli.cpython-311.pyc", "")
    write(root / "elsewhere/__pycache__/kept.pyc", "")
    (root / COPY / "schemas").symlink_to(root / "elsewhere")
    write(root / ".github/workflows/grade.yml", OWN_WORKFLOW)
    before = contents(root / ".github/workflows")

    said = referee("compare-workflows", root, expect=0).text
    assert contents(root / COPY).keys() == PACKED | own.keys()
    assert not (root / COPY / "harness").exists()
    assert (root / "elsewhere/__pycache__/kept.pyc").exists()
    assert "actions/mine/action.yml, which no release wrote" in " ".join(said.split())
    after = contents(root / ".github/workflows")
    for name, old in before.items():
        assert after[name].decode().replace(UNPACK, "").replace(UNPACK[2:], "") == old.decode()
        for job in yaml.safe_load(after[name])["jobs"].values():
            assert [step["uses"] for step in job["steps"]].count(f"./{COPY}") == 1
            assert job["steps"][1] == {"uses": f"./{COPY}"}

    upgraded = contents(root / ".github")
    assert "Wrote" not in referee("compare-workflows", root, expect=0).text
    assert contents(root / ".github") == upgraded


def test_a_contest_is_upgraded_with_its_runner_and_its_edits(released_contest):
    root = released_contest
    (root / ".github/workflows/contest-upkeep.yml").unlink()
    referee("workflows", root / "contest", expect=0)
    assert contents(root / COPY).keys() == PACKED
    official = (root / ".github/workflows/contest-official.yml").read_text()
    assert [text in official for text in (UNPACK, '"timing"', "# my own edit")] == [True] * 3
    assert UNPACK in (root / ".github/workflows/contest-upkeep.yml").read_text()


def test_the_copy_goes_once_no_workflow_uses_it_and_a_pin_moves(released_contest):
    root = released_contest
    referee("compare-workflows", root, "--actions", PUBLISHED, expect=0)
    assert contents(root / COPY).keys() == {"actions/clean/action.yml"}
    referee("workflows", root / "contest", expect=0)
    for commit in ("c" * 40, "d" * 40):
        referee("workflows", root / "contest", "--actions", f"owner/referee@{commit}", expect=0)
        preview = yaml.safe_load((root / ".github/workflows/contest-preview.yml").read_text())
        uses = [step["uses"] for step in preview["jobs"]["preview"]["steps"]]
        ours = [action for action in uses if not action.startswith("actions/")]
        assert {action.partition("@")[2] for action in ours} == {commit}
        assert not (root / COPY).exists()
    assert "from another place" in referee("workflows", root / "contest", expect=2).stderr


def test_an_earlier_wheel_is_replaced_but_init_overwrites_none(root):
    referee("compare-workflows", root, expect=0)
    earlier = "mlx_referee-0.0.1-py3-none-any.whl"
    (root / COPY / WHEEL_NAME).rename(root / COPY / earlier)
    action = root / COPY / "action.yml"
    action.write_text(action.read_text().replace(WHEEL_NAME, earlier))
    assert "Update it first" in referee("init", root / "new", "--repository", root, expect=2).stderr
    referee("compare-workflows", root, expect=0)
    assert contents(root / COPY).keys() == PACKED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (f"{COPY}/action.yml", "name: mine", "Move it first"),
        (f"{COPY}/.git", "gitdir: elsewhere", f"give --actions ./{COPY}"),
        (".github/workflows/a.yml", f"[./{COPY}", "not valid YAML"),
        (
            ".github/actions/a/action.yml",
            f"runs: {{steps: [{{uses: ./{COPY}/actions/clean}}]}}",
            "action.yml:1: add the step",
        ),
    ],
)
def test_nothing_is_written_if_the_upgrade_cannot_be_whole(root, name, text, message):
    write(root / name, text)
    before = contents(root / ".github")
    assert message in referee("compare-workflows", root, expect=2).stderr
    assert contents(root / ".github") == before


def test_naming_the_packed_copy_is_refused_since_nothing_would_unpack_it(root):
    referee("compare-workflows", root, expect=0)
    result = referee("compare-workflows", root, "--actions", f"./{COPY}/", expect=2)
    assert "Leave the flag out" in result.stderr
