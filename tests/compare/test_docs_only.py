"""A pull request that changes only documents is skipped, and no other can be."""

import pytest

from mlx_referee.compare.docs_only import MAX_FILES, changes_only_documents
from support.challenges import commit_all, git, referee
from support.comparing import COMMIT, comparison_of, model_record
from support.comparison_artifacts import archive
from support.github import MAIN, TOKEN

MANY = [f"{number}.md" for number in range(MAX_FILES)]


def add(*names):
    def change(root):
        for name in names:
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).write_text("new")

    return change


@pytest.fixture
def clone(tmp_path):
    add("engine/model.py", "engine/NOTES.md")(tmp_path)
    commit_all(tmp_path)
    return tmp_path


def is_skipped(clone, change):
    """The target has moved on by a change of code, which is not the pull request's."""
    git(clone, "checkout", "--quiet", "-b", "target")
    add("later.py")(clone)
    tip = commit_all(clone)
    git(clone, "checkout", "--quiet", "--detach", "HEAD~")
    change(clone)
    head = commit_all(clone)
    return changes_only_documents(clone / "engine", f"{tip}...{head}", head)


@pytest.mark.parametrize(
    ("change", "skipped"),
    [
        (add("README.md", "docs/plot.png", "engine/é a.md", "LICENSE"), True),
        (lambda root: (root / "engine/NOTES.md").unlink(), True),
        (add("README.md", "setup.py"), False),
        (add("requirements.txt"), False),
        (add("docs/conf.py"), False),
        (add("a.md/__init__.py"), False),
        (add(".github/compare.yml"), False),
        (add(*MANY), False),
        (lambda root: (root / "engine/model.py").rename(root / "engine/model.md"), False),
        (lambda root: (root / "link.md").symlink_to("engine"), False),
    ],
)
def test_the_action_skips_only_a_diff_of_documents(clone, change, skipped):
    assert is_skipped(clone, change) == skipped


def test_a_document_that_code_links_to_is_code(clone):
    (clone / "engine/layers.py").symlink_to("NOTES.md")
    commit_all(clone)
    assert not is_skipped(clone, lambda root: (root / "engine/NOTES.md").write_text("x = 1"))


def test_sides_of_a_workflows_own_are_never_skipped(clone):
    tip = git(clone, "rev-parse", "HEAD")
    add("README.md")(clone)
    head = commit_all(clone)
    assert changes_only_documents(clone, f"{tip}...{head}", head)
    assert not changes_only_documents(clone, "mlx-lm==0.30.0", head)
    assert not changes_only_documents(clone, f"{tip}...{head}", "another")
    assert not changes_only_documents(clone, f"{'f' * 40}...{head}", head)


def named(*names):
    return [{"filename": name} for name in names]


def publish(github, archives, **fields):
    run = github.add_comparison(COMMIT, archives, **fields)
    referee("compare-comment", "--run-id", run, env={**github.env, "GITHUB_TOKEN": TOKEN}, expect=0)
    return {context: state for _, context, state in github.statuses}


@pytest.mark.parametrize(
    ("files", "conclusion", "state"),
    [
        (named("README.md"), "success", "success"),
        (named("README.md"), "failure", "error"),
        (named("README.md", ".github/workflows/compare.yml"), "success", "error"),
        ([{"filename": "model.md", "previous_filename": "model.py"}], "success", "error"),
        (named(*MANY, "model.py"), "success", "error"),
    ],
)
def test_a_run_with_no_result_passes_only_by_githubs_own_diff(github, files, conclusion, state):
    github.add_pull(7, COMMIT)
    github.diffs[f"{MAIN}...{COMMIT}"] = files
    assert publish(github, {}, conclusion=conclusion) == {"referee/compare": state}
    (body,) = github.bodies()
    assert ("Skipped: only documents" in body, "Passed" in body) == (state == "success", False)


def test_a_skip_against_another_branch_never_turns_the_default_green(github):
    github.add_pull(7, COMMIT)
    github.add_pull(8, COMMIT, base={"ref": "release", "sha": "e" * 40})
    github.diffs[f"{MAIN}...{COMMIT}"] = named("README.md", "model.py")
    github.diffs[f"{'e' * 40}...{COMMIT}"] = named("README.md")
    assert publish(github, {}) == {"referee/compare": "error", "referee/compare/release": "success"}


def test_a_comparison_that_was_made_stands_though_only_documents_changed(github):
    github.add_pull(7, COMMIT)
    github.diffs[f"{MAIN}...{COMMIT}"] = named("prompt.md")
    slower = comparison_of(model_record({"chat": [0.899, 0.901, 0.898, 0.902]}))
    assert publish(github, {"compare-0-1": archive(slower)}) == {"referee/compare": "failure"}

    (run,) = github.runs
    github.other_artifacts[run] = {}  # they have expired
    referee("compare-comment", "--run-id", run, env={**github.env, "GITHUB_TOKEN": TOKEN}, expect=0)
    assert [state for _, _, state in github.statuses] == ["failure"]
