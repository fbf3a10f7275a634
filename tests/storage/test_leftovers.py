"""What cannot be removed blocks no later command, and is never passed over in silence."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mlx_referee.contest.jobs.folder import open_run_folder
from mlx_referee.services.packages import cached_packages
from mlx_referee.storage import trees
from mlx_referee.storage.cache import (
    cache_area,
    keep_newest,
    remove_abandoned,
    remove_with,
    temporary_folder,
)
from mlx_referee.storage.trees import LeftoverError, LeftoverWarning
from support.challenges import referee

KILLED_RUN = """
import os, sys
from pathlib import Path
from mlx_referee.storage.cache import removed_if_killed
with removed_if_killed(Path(sys.argv[1])):
    os._exit(0)
"""


@pytest.fixture
def immutable(tmp_path):
    """Makes a file that not even root can remove. `immutable.undo()` frees them all."""

    def chattr(*arguments):
        return subprocess.run(["chattr", *arguments], capture_output=True).returncode

    def immutable(path):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("stuck")
        if sys.platform != "linux" or chattr("+i", path):
            pytest.skip("needs root, and a file system with immutable files")
        immutable.undo = lambda: chattr("-R", "-i", tmp_path)

    immutable.undo = lambda: None
    yield immutable
    immutable.undo()


def files_under(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file())


def test_a_temporary_folder_that_stays_blocks_no_command_and_each_one_says_so(cache, immutable):
    with pytest.warns(LeftoverWarning), temporary_folder() as folder:  # noqa: PT031
        immutable(folder / "b/named-by-a-worker")
        for name in ("a", "b/a", "b/z", "z"):
            (folder / name).write_text("hidden")
    assert files_under(folder) == ["named-by-a-worker"]
    with pytest.warns(LeftoverWarning), temporary_folder() as another:
        assert another.is_dir()
    printed = referee("clean", expect=0).stderr
    assert printed.count(f"{folder.parent} could not be removed (Operation not permitted)") == 1
    assert "named-by-a-worker" not in printed
    immutable.undo()
    remove_abandoned()
    assert list(cache.glob("temporary/*")) == []


def test_a_temporary_folder_that_cannot_even_be_locked_blocks_nothing(cache, immutable):
    holder = cache_area("temporary") / "another-accounts"
    holder.mkdir()
    immutable(holder)
    with pytest.warns(LeftoverWarning, match=holder.name), temporary_folder() as folder:
        assert folder.is_dir()


def test_eviction_goes_on_past_an_entry_that_stays(cache, immutable):
    for name in "abc":
        (cache_area("reports") / name).mkdir()
    immutable(cache / "reports/b/page")
    with pytest.warns(LeftoverWarning, match="reports/b"):
        keep_newest("reports", 0)
    assert list(cache.glob("reports/*")) == [cache / "reports/b"]


def test_damaged_packages_that_stay_are_installed_again_in_their_place(cache, immutable):
    def fill(folder):
        folder.mkdir()
        (folder / "module.py").touch()

    immutable(cached_packages("one", fill) / "intruder.py")
    with pytest.warns(LeftoverWarning):
        assert files_under(cached_packages("one", fill)) == ["module.py"]


@pytest.mark.parametrize("killed", [False, True])
def test_hidden_data_that_stays_frees_its_run_folder_and_is_reported_until_it_is_gone(
    cache, tmp_path, immutable, killed
):
    work = tmp_path / "work"
    with open_run_folder(work) as folder:
        folder.reset()
        immutable(folder.private / "bundle.json")
        if killed:
            subprocess.run([sys.executable, "-c", KILLED_RUN, folder.private], check=True)
        with pytest.warns(LeftoverWarning, match="hidden data"):
            remove_abandoned() if killed else folder.wipe()
        with pytest.warns(LeftoverWarning):
            folder.reset()
    with pytest.warns(LeftoverWarning, match=f"{work}/.private.left could not be removed"):
        remove_abandoned()
    immutable.undo()
    remove_abandoned()
    assert files_under(folder.private) == ["salt"]  # the later run's
    assert "bundle.json" not in files_under(tmp_path)
    assert list(cache.glob("temporary/*")) == []


def test_a_place_that_cannot_be_freed_is_refused_in_words(tmp_path, immutable):
    immutable(tmp_path / "digest")
    with pytest.raises(LeftoverError, match="digest could not be removed"):
        trees.remove_tree(tmp_path / "digest")
    assert list(tmp_path.iterdir()) == [tmp_path / "digest"]


def test_a_disk_that_is_mounted_in_a_leftover_keeps_its_files(cache):
    """This needs no root."""
    if sys.platform != "linux":
        pytest.skip("needs bubblewrap")
    disk = cache_area("temporary") / "killed/t/disk"
    disk.mkdir(parents=True)
    (disk.parent / "bundle.json").touch()
    script = f"touch {disk}/kept && {sys.executable} -m mlx_referee clean && ls {disk}"
    command = ["bwrap", "--dev-bind", "/", "/", "--tmpfs", disk, "sh", "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == "kept\n"
    assert "another disk is mounted in it" in result.stderr
    assert list(disk.parent.iterdir()) == [disk]


def test_temporary_items_break_no_cap_and_go_once_they_are_moved(cache, tmp_path, monkeypatch):
    """macOS refuses such a folder to everyone, but only while it lies under the user's T."""
    shaders = tmp_path / "T/worker"
    sealed = shaders / "TemporaryItems"
    sealed.mkdir(parents=True)

    def refusing(function):
        def refuse(path, *rest, **keywords):
            if Path(path) == sealed:
                raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))
            return function(path, *rest, **keywords)

        return refuse

    for name in ("scandir", "listdir", "rmdir", "chmod"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != sealed)
    with temporary_folder() as scratch:
        remove_with(scratch, shaders)
        assert trees.disk_use(shaders) == 0
    assert not shaders.exists()
    assert list(cache.glob("temporary/*")) == []
