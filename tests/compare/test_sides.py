import re
import shlex
import shutil
import tempfile
from pathlib import Path

import pytest

from mlx_referee.compare import copies, environments
from mlx_referee.compare.bisection import commits_between
from mlx_referee.compare.environments import (
    Recipe,
    engine_imports,
    engine_places,
    prepare_side,
    read_engine,
)
from mlx_referee.compare.layouts import import_roots, imported_by
from mlx_referee.compare.sides import FolderSource, read_source
from mlx_referee.errors import Exit, RunError, UsageError
from mlx_referee.isolation.git import GitError
from mlx_referee.progress import Progress
from mlx_referee.storage.trees import content_digest
from support.challenges import commit_all, git
from support.comparing import write_engine, write_library, write_project, write_wheel

LOCAL = ("-c", "protocol.file.allow=always")


def copy_out(source, target):
    return copies.copy_out(source, target, Progress(), copies.LeftOut())


def follow(advice, folder):
    """Run the first git command that a message gives."""
    git(folder, *LOCAL, *shlex.split(re.search(r"`git ([^`]+)`", advice)[1]))


@pytest.fixture
def clone(tmp_path, monkeypatch):
    (write_library(tmp_path / "clone") / "pyproject.toml").write_text("")
    (tmp_path / "clone/.gitignore").write_text("build/\n")
    commit_all(tmp_path / "clone")
    monkeypatch.chdir(tmp_path / "clone")
    return tmp_path / "clone"


@pytest.mark.parametrize(
    "given",
    ["mlx-lm==0.1,mlx[cpu]==2", " mlx-lm == 0.1  mlx[cpu]==2,", "mlx-lm==0.1\r\nmlx[cpu]==2"],
)
def test_pins_are_read_as_people_type_them(given, tmp_path):
    assert read_source(given, "BASE", tmp_path).requirements == ("mlx-lm==0.1", "mlx[cpu]==2")


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ("mlx-lm==0.1 --index-url=x", "one exact version"),
        ("mlx-lm>=0.1", "a pin such as"),
        ("mian", "fetch it first"),
        ("--all", "fetch it first"),
        ("", "is not a folder"),
        ("x" * 5000, "is not a folder"),
    ],
    ids=lambda value: value[:20],
)
def test_a_side_that_is_nothing_names_itself_and_a_remedy(given, remedy, clone):
    with pytest.raises(UsageError, match=f"^HEAD .*{remedy}"):
        read_source(given, "HEAD", clone)


def test_a_name_that_is_a_branch_and_a_folder_is_not_guessed(clone):
    (clone / "main").mkdir()
    with pytest.raises(UsageError, match=r"Write \./main"):
        read_source("main", "BASE", clone)
    assert isinstance(read_source("./main", "BASE", clone), FolderSource)


def test_three_dots_name_the_merge_base_from_any_folder_of_a_clone(clone, tmp_path):
    parted = git(clone, "rev-parse", "HEAD")
    git(clone, "checkout", "--quiet", "-b", "topic")
    write_library(clone / "deep/inside")
    commit_all(clone)
    source = read_source("main...topic", "BASE", clone / "deep/inside")
    assert (source.commit, source.path) == (parted, clone)
    assert not (copy_out(source, tmp_path / "copy") / "deep").exists()


def test_a_ref_of_a_shallow_clone_is_copied_out(clone, tmp_path):
    write_library(clone, "# later")
    commit_all(clone)
    git(tmp_path, "clone", "--quiet", "--depth=1", f"file://{clone}", "shallow")
    copy = copy_out(read_source("HEAD", "HEAD", tmp_path / "shallow"), tmp_path / "copy")
    assert (copy / "bigram.py").read_text().endswith("# later")


def test_a_folder_brings_its_edits_and_new_files_but_not_what_git_ignores(clone, tmp_path):
    def copied(name):
        return copy_out(read_source(".", "HEAD", clone), tmp_path / name)

    before = content_digest(copied("before"))
    write_library(clone / "build")
    (write_library(clone / "env") / "pyvenv.cfg").touch()
    assert content_digest(copied("same")) == before

    write_library(clone, "# edited")
    (clone / "new.py").touch()
    (clone / "link.py").symlink_to("new.py")
    copy = copied("after")
    assert git(copy, "status", "--porcelain").split() == [
        "M",
        "bigram.py",
        "??",
        "link.py",
        "??",
        "new.py",
    ]
    assert content_digest(copy) != before


@pytest.mark.parametrize("cut", ["--depth=1", "--single-branch"])
@pytest.mark.parametrize("given", ["old", "origin/old", "old~1", "old...HEAD", "v1"])
def test_the_advice_for_a_clone_that_lacks_a_ref_works(clone, tmp_path, cut, given):
    first = git(clone, "rev-parse", "HEAD")
    git(clone, "checkout", "--quiet", "-b", "old")
    old = commit_all(write_library(clone, "# old"))
    git(clone, "tag", "v1")
    git(clone, "checkout", "--quiet", "main")
    commit_all(write_library(clone, "# new"))
    part = tmp_path / "part"
    git(tmp_path, "clone", "--quiet", cut, f"file://{clone}", part)
    with pytest.raises(UsageError) as raised:
        read_source(given, "BASE", part)
    follow(str(raised.value), part)
    wanted = first if given in ("old~1", "old...HEAD") else old
    assert read_source(given, "BASE", part).commit == wanted


def test_the_advice_for_a_bisection_in_a_shallow_clone_works(clone, tmp_path):
    git(clone, "branch", "old")
    commits = [commit_all(write_library(clone, f"# {number}")) for number in range(2)]
    flags = ("--quiet", "--depth=1", "--no-single-branch")
    shallow = tmp_path / "shallow"
    git(tmp_path, "clone", *flags, f"file://{clone}", shallow)
    sides = [read_source(given, "BASE", shallow) for given in ("old", "HEAD")]
    with pytest.raises(UsageError) as raised:
        commits_between(*sides)
    follow(str(raised.value), shallow)
    assert commits_between(*sides) == commits


def test_a_remotes_branch_never_stands_in_for_a_local_one(clone, tmp_path):
    commit_all(write_library(clone, "# later"))
    other = tmp_path / "other"
    git(tmp_path, "clone", "--quiet", clone, other)
    git(other, "reset", "--quiet", "--hard", "HEAD~1")
    for given in ("main~1", "HEAD~1"):
        with pytest.raises(UsageError, match="is not a folder"):
            read_source(given, "BASE", other)


def test_an_older_commit_of_a_partial_clone_is_copied_out(clone, tmp_path):
    before = (clone / "bigram.py").read_text()
    commit_all(write_library(clone, "# later"))
    git(clone, "config", "uploadpack.allowFilter", "true")
    git(tmp_path, "clone", "--quiet", "--filter=blob:none", f"file://{clone}", "partial")
    copy = copy_out(read_source("HEAD~1", "BASE", tmp_path / "partial"), tmp_path / "copy")
    assert (copy / "bigram.py").read_text() == before


def test_a_checkout_that_lacks_a_file_is_never_taken_for_the_commit(clone, tmp_path):
    blob = git(clone, "rev-parse", "HEAD:bigram.py")
    (clone / ".git/objects" / blob[:2] / blob[2:]).unlink()
    with pytest.raises(GitError, match=r"bigram\.py"):
        copy_out(read_source("HEAD", "HEAD", clone), tmp_path / "copy")


@pytest.fixture
def with_submodules(clone, tmp_path):
    """HEAD~1 and HEAD have two versions of vendor/outer, which has a submodule of its own."""
    inner = write_library(tmp_path / "inner", "# inner")
    outer = write_library(tmp_path / "outer", "# first")
    commit_all(inner)
    commit_all(outer)
    git(outer, *LOCAL, "submodule", "--quiet", "add", inner, "inner")
    commit_all(outer)
    git(clone, *LOCAL, "submodule", "--quiet", "add", outer, "vendor/outer")
    git(clone, *LOCAL, "submodule", "--quiet", "update", "--init", "--recursive")
    commit_all(clone)
    commit_all(write_library(outer, "# second"))
    git(clone / "vendor/outer", "pull", "--quiet")
    commit_all(clone)
    return clone


def test_submodules_that_are_checked_out_need_no_remote(with_submodules, tmp_path):
    shutil.rmtree(tmp_path / "inner")
    shutil.rmtree(tmp_path / "outer")
    git(with_submodules, "mv", "vendor/outer", "moved")
    commit_all(with_submodules)
    for given, place, version in (
        ("HEAD~2", "vendor/outer", "# first"),
        ("HEAD", "moved", "# second"),
    ):
        copy = copy_out(read_source(given, "BASE", with_submodules), tmp_path / given)
        assert (copy / place / "bigram.py").read_text().endswith(version)
        assert (copy / place / "inner/bigram.py").read_text().endswith("# inner")
        assert git(copy, "status", "--porcelain") == ""


def test_a_linked_work_tree_has_the_submodules_of_its_clone(with_submodules, tmp_path):
    shutil.rmtree(tmp_path / "inner")
    shutil.rmtree(tmp_path / "outer")
    git(with_submodules, "worktree", "add", "--quiet", "--detach", tmp_path / "linked")
    copy = copy_out(read_source("HEAD", "HEAD", tmp_path / "linked"), tmp_path / "copy")
    assert (copy / "vendor/outer/inner/bigram.py").read_text().endswith("# inner")


def test_the_advice_for_a_submodule_that_cannot_be_fetched_works(with_submodules, tmp_path):
    bare = tmp_path / "without"
    git(tmp_path, "clone", "--quiet", with_submodules, bare)
    source = read_source("HEAD", "BASE", bare)
    with pytest.raises(RunError) as raised:  # git itself refuses a submodule in a local folder
        copy_out(source, tmp_path / "refused")
    assert raised.value.exit is Exit.INCOMPLETE
    follow(raised.value.detail, bare)
    assert (copy_out(source, tmp_path / "copy") / "vendor/outer/inner/bigram.py").exists()


@pytest.mark.parametrize("given", [".", "HEAD"])
@pytest.mark.parametrize("absolute", [False, True])
def test_what_a_link_leads_to_outside_is_part_of_the_copy(clone, tmp_path, given, absolute):
    real = write_library(tmp_path / "real")
    (real / "further.py").symlink_to(write_library(tmp_path / "further") / "bigram.py")
    (clone / "package").symlink_to(real if absolute else "../real")
    commit_all(clone)
    (tmp_path / "copies").mkdir()
    before = copy_out(read_source(given, "HEAD", clone), tmp_path / "copies/before")
    write_library(tmp_path / "further", "# edited")
    after = copy_out(read_source(given, "HEAD", clone), tmp_path / "copies/after")
    shutil.rmtree(real)
    shutil.rmtree(tmp_path / "further")
    assert (after / "package/further.py").read_text().endswith("# edited")
    assert content_digest(after) != content_digest(before)


def test_an_absolute_link_into_the_clone_leads_to_the_commits_file(clone, tmp_path):
    (clone / "alias.py").symlink_to(clone / "bigram.py")
    commit_all(clone)
    write_library(clone, "# uncommitted")
    copy = copy_out(read_source("HEAD", "HEAD", clone), tmp_path / "copy")
    assert (copy / "alias.py").resolve() == copy / "bigram.py"


def test_a_link_to_what_git_ignores_brings_that(clone, tmp_path):
    (clone / "made.py").symlink_to("build/bigram.py")
    write_library(clone / "build", "# made")
    copy = copy_out(read_source(".", "HEAD", clone), tmp_path / "copy")
    assert (copy / "made.py").read_text().endswith("# made")


def test_links_in_circles_to_nothing_or_to_models_stop_no_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "MAX_FOLDER_BYTES", 10_000)
    side = write_library(tmp_path / "parent/side")
    (tmp_path / "weights").write_bytes(bytes(20_000))
    links = {"up": "..", "self": side / "self", "gone": "../../gone", "models": "../../weights"}
    for name, text in links.items():
        (side / name).symlink_to(text)
    copy = copy_out(read_source(str(side), "HEAD", side), tmp_path / "copy")
    assert sorted(path.name for path in copy.iterdir() if path.exists()) == ["bigram.py", "up"]
    assert (copy / "up/side/up/side/bigram.py").resolve().is_relative_to(copy)


def test_a_src_layout_below_the_root_is_the_side_with_what_it_links_to(tmp_path):
    root = tmp_path / "many"
    write_library(root / "shared", "# shared")
    (write_library(root / "engine/src") / "common").symlink_to("../../shared")
    commit_all(root)
    copy = copy_out(read_source("HEAD", "HEAD", root / "engine", {"bigram"}), tmp_path / "copy")
    assert (copy / "src/common/bigram.py").resolve().is_relative_to(copy)
    assert (copy / "src/common/bigram.py").read_text().endswith("# shared")


@pytest.mark.parametrize("given", [".", "HEAD"])
@pytest.mark.parametrize("place", ["clone/deep", "outside"])
def test_a_link_that_goes_up_from_another_link_leads_where_it_did(clone, tmp_path, given, place):
    write_library(tmp_path / place, "# meant")
    write_library(tmp_path / place / "sub")
    (clone / "sub").symlink_to("deep/sub" if place == "clone/deep" else "../outside/sub")
    (clone / "alias.py").symlink_to("sub/../bigram.py")
    commit_all(clone)
    if given == "HEAD":  # the commit's links count, and not the work tree's
        (clone / "sub").unlink()
        (clone / "sub").mkdir()
    copy = copy_out(read_source(given, "HEAD", clone), tmp_path / "copy")
    assert (copy / "alias.py").read_text().endswith("# meant")
    assert (copy / "alias.py").resolve().is_relative_to(copy)


@pytest.mark.parametrize(("limit", "left_out"), [(10_000, []), (5500, ["2.safetensors"])])
def test_a_link_brings_everything_or_else_its_code_and_the_smallest_data(
    tmp_path, monkeypatch, limit, left_out
):
    monkeypatch.setattr(copies, "MAX_FOLDER_BYTES", limit)
    monkeypatch.setattr(copies, "MAX_LINKED_DATA_BYTES", 1000)
    code = {"convert.py": 2000, "lib.so.1": 2000, "kern/__init__.py": 0}
    data = {"config.json": 10, "1.safetensors": 600, "2.safetensors": 2000}
    for name, size in (code | data).items():
        (tmp_path / "models" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "models" / name).write_bytes(bytes(size))
    side = write_library(tmp_path / "side")
    (side / "models").symlink_to("../models")
    copy = copy_out(read_source(str(side), "HEAD", side), tmp_path / "copy")
    assert [name for name in code | data if not (copy / "models" / name).exists()] == left_out


@pytest.mark.parametrize(("limit", "most"), [("MAX_FOLDER_BYTES", 10_000), ("MAX_FILES", 3)])
def test_a_linked_package_that_is_too_large_is_a_mistake_and_no_failure(
    tmp_path, monkeypatch, limit, most
):
    monkeypatch.setattr(copies, limit, most)
    package = write_library(tmp_path / "package")
    (package / "__init__.py").touch()
    (package / "kernels.so").write_bytes(bytes(20_000))
    side = write_library(tmp_path / "side")
    (side / "package").symlink_to(package)
    with pytest.raises(UsageError, match=r"The link to .*package' brings code"):
        copy_out(read_source(str(side), "HEAD", side), tmp_path / "copy")


def engines_run(sides, engine, tmp_path):
    """Return the last line of the runtime.py that each side would run."""
    sources = [read_source(given, "BASE", Path()) for given in sides]
    folder = read_engine(engine, "--engine")
    lines = []
    for side, source in zip(("baseline", "candidate"), sources, strict=True):
        recipe = Recipe(side, source, folder, engine_places(folder, sources))
        code = prepare_side(recipe, tmp_path / side, Progress(), copies.LeftOut()).code
        lines.append((code / "runtime.py").read_text().splitlines()[-1])
    return lines


def test_each_commit_runs_the_engine_that_its_own_link_leads_to(tmp_path, monkeypatch):
    clone = write_library(tmp_path / "clone")
    monkeypatch.chdir(clone)
    for name in ("old", "new"):
        (clone / "engine").unlink(missing_ok=True)
        (clone / "engine").symlink_to(write_engine(clone / name, f"# {name}").name)
        commit_all(clone)
    assert engines_run(("HEAD~1", "HEAD"), "engine", tmp_path) == ["# old", "# new"]


def test_a_commit_that_lacks_the_link_to_its_engine_still_runs_its_own(tmp_path, monkeypatch):
    clone = write_library(tmp_path / "clone")
    monkeypatch.chdir(clone)
    for name in ("old", "new"):
        write_engine(clone / "tools/engine", f"# {name}")
        commit_all(clone)
    (clone / "engine").symlink_to("tools/engine")
    assert engines_run(("HEAD~1", "HEAD"), "engine", tmp_path) == ["# old", "# new"]


def test_a_left_out_file_excuses_only_a_failure_that_names_it_as_a_path():
    left_out = copies.LeftOut({"model"})
    left_out.refuse_if_missed("HEAD", "ValueError: unsupported model type, in lib/models/x.py")
    with pytest.raises(UsageError, match="HEAD needs 'model'"):
        left_out.refuse_if_missed("HEAD", "No such file or directory: '/side/model'")


@pytest.mark.parametrize("head", ["head", "base/inner"])
@pytest.mark.parametrize(
    "engine", ["{}/engine", "to-head/engine", "to-engine", "base/../{}/engine"]
)
def test_each_folder_runs_its_own_linked_engine_however_it_is_named(
    tmp_path, monkeypatch, head, engine
):
    monkeypatch.chdir(tmp_path)
    for side, name in (("base", "old"), (head, "new")):
        write_library(tmp_path / side)
        (tmp_path / side / "engine").symlink_to(write_engine(tmp_path / name, f"# {name}"))
    (tmp_path / "to-head").symlink_to(head)
    (tmp_path / "to-engine").symlink_to(f"{head}/engine")
    assert engines_run(("base", head), engine.format(head), tmp_path) == ["# old", "# new"]


@pytest.mark.parametrize(
    ("files", "uses_src"),
    [
        ({"src/bigram.py": "", "tests/test_it.py": ""}, True),
        ({"bigram.py": "import kern", "src/kern/__init__.py": ""}, True),
        ({"bigram.py": "import types", "src/types.py": ""}, False),
        ({"bigram.py": "import tokenizers", "src/tokenizers.py": ""}, False),
        ({"bigram.py": "from src.numpy import x", "src/numpy/__init__.py": ""}, False),
        ({"bigram.py": "", "src/bigram.py": ""}, False),
    ],
)
def test_src_is_on_the_import_path_only_if_the_library_is_there(tmp_path, files, uses_src):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (tmp_path / "src" in import_roots(tmp_path, {"bigram"})) == uses_src


def test_an_engines_imports_are_found_in_every_usual_form(tmp_path):
    text = "import os, a.b as c, d\nif x:\n    from e.f import g\nimport_module('h.i')\n# import j"
    (tmp_path / "runtime.py").write_text(text)
    assert imported_by([tmp_path / "runtime.py"]) == set("adeh")
    assert "mlx_lm" in engine_imports("mlx-lm")


@pytest.mark.parametrize("script", ["plot.py", "bigram.py"])
def test_a_folder_of_scripts_in_a_flat_clone_is_not_the_side(tmp_path, script):
    root = write_library(tmp_path / "flat")
    (root / "bench/src").mkdir(parents=True)
    (root / "bench/src" / script).touch()
    commit_all(root)
    assert read_source("HEAD", "HEAD", root / "bench", {"bigram"}).path == root


def installed(side, module, tmp_path):
    """Prepare a side, and return the text of a module that its worker would import."""
    recipe = Recipe("candidate", read_source(str(side), "HEAD", side), "mlx-lm")
    folder = Path(tempfile.mkdtemp(dir=tmp_path)) / "side"
    engine = prepare_side(recipe, folder, Progress(), copies.LeftOut())
    (file,) = (file for layer in engine.packages for file in layer.glob(module))
    return file.read_text()


def test_a_dependency_at_an_address_is_installed_as_it_is_now(tmp_path):
    outer = write_wheel(tmp_path, "outer", needs=[write_wheel(tmp_path, "kern", "# old")])
    side = write_project(write_library(tmp_path / "side"), needs=[outer])
    assert installed(side, "kern.py", tmp_path) == "# old"
    write_wheel(tmp_path, "kern", "# new")
    assert installed(side, "kern.py", tmp_path) == "# new"


def test_a_build_that_needs_a_package_at_an_address_is_not_cached(tmp_path, cache):
    side = write_project(write_library(tmp_path / "side"), "import kern")
    project = side / "pyproject.toml"
    project.write_text(project.read_text().replace("[]", f'["{write_wheel(tmp_path, "kern")}"]'))
    assert installed(side, "bigram.py", tmp_path)
    assert list(cache.glob("packages/*/files/bigram.py")) == []


@pytest.mark.parametrize(("version", "backends"), [("0.26.3", []), ("0.30.3", ["mlx-cpu==0.30.3"])])
def test_a_pinned_mlx_gets_a_backend_only_if_its_release_has_one_apart(
    version, backends, tmp_path, monkeypatch
):
    calls = []
    monkeypatch.setattr(environments, "_lacking", lambda needs, scratch: [])
    monkeypatch.setattr(environments, "run_pip", lambda *arguments: calls.append(arguments))
    pins = [f"mlx=={version}"]
    environments._install(tmp_path, needs=pins, named=pins, environment={"mlx", "mlx-cpu"})
    assert calls == [("--target", str(tmp_path), *pins, *backends)]
