import os

import pytest

from mlx_referee.storage import trees
from mlx_referee.storage.cache import temporary_folder
from mlx_referee.storage.files import write_atomically


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (lambda path: path.symlink_to(path.parent), "'odd' is a symbolic link"),
        (os.mkfifo, "'odd' is not an ordinary file"),
        (lambda path: path.hardlink_to(path.with_name("file")), "is a hard link"),
        (lambda path: path.write_bytes(bytes(100)), "more than the limit of 100 bytes"),
        (lambda path: path.joinpath(*"d" * 40).mkdir(parents=True), "32 levels"),
    ],
)
def test_a_tree_may_hold_only_ordinary_files_within_its_limits(tmp_path, plant, message):
    (tmp_path / "file").write_text("x")
    assert trees.list_files(tmp_path, 100, hard_links=False) == ["file"]
    plant(tmp_path / "odd")
    with pytest.raises(trees.TreeError, match=message):
        trees.list_files(tmp_path, 100, hard_links=False)


def test_removal_survives_deep_locked_folders_and_follows_no_link(tmp_path, monkeypatch):
    kept = tmp_path / "kept"
    kept.mkdir()
    (kept / "file").write_text("x")
    root = tmp_path / "root"
    root.mkdir()
    (root / "link").symlink_to(kept)
    monkeypatch.chdir(root)
    for _ in range(1200):
        os.mkdir("deeper")  # noqa: PTH102
        os.chdir("deeper")
    (root / "deeper").chmod(0)
    os.chdir(tmp_path)
    trees.remove_tree(root)
    assert sorted(tmp_path.rglob("*")) == [kept, kept / "file"]


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "score.json"
    path.write_text("old")
    with pytest.raises(TypeError):
        write_atomically(path, "not bytes")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("score.json", "old")]


def test_abandoned_temporary_folders_go_and_those_in_use_stay(cache):
    with temporary_folder() as in_use:
        abandoned = cache / "temporary/abandoned/t"
        abandoned.mkdir(parents=True)
        stray = cache / "temporary/.DS_Store"
        stray.touch()
        with temporary_folder():
            assert (in_use.exists(), abandoned.exists()) == (True, False)
    assert list((cache / "temporary").iterdir()) == [stray]
