import pytest

from mlx_referee.compare.sides import Folder, content_digest, copy_out, read_source
from mlx_referee.errors import UsageError
from support.challenges import commit_all, git
from support.comparing import write_library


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
    assert isinstance(read_source("./main", "BASE", clone), Folder)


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
