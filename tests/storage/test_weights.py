import hashlib
import os
import shutil
import time
from types import SimpleNamespace

import pytest

from mlx_referee.errors import RunError
from mlx_referee.storage import digests, trees, weights
from mlx_referee.storage.cache import keep_newest, require_room

SIZE = digests.REMEMBERED_FROM_BYTES
ORIGINAL = b"o" * SIZE


@pytest.fixture
def reference(tmp_path, cache):
    (tmp_path / "model.bin").write_bytes(ORIGINAL)
    folder = tmp_path / "reference"
    folder.mkdir()
    (folder / "model.bin").symlink_to(tmp_path / "model.bin")
    return folder


@pytest.fixture
def hashed(monkeypatch):
    read = []
    monkeypatch.setattr(digests, "file_sha256", lambda p: read.append(p) or trees.file_sha256(p))
    return read


def transformed(reference, key, files, trusted=False):
    folder = reference.with_name(key)
    folder.mkdir()
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    output = weights.describe_output(folder, reference, max_bytes=1e9)
    weights.store(key, output, folder, reference, trusted=trusted)
    return folder


def stored(cache):
    return [path for path in cache.glob("transforms/*/files/**/*") if path.is_file()]


def test_a_file_is_read_again_only_after_a_change_even_one_that_hides_itself(reference, hashed):
    file = (reference / "model.bin").resolve()
    assert (
        digests.known_sha256(file)
        == digests.known_sha256(file)
        == hashlib.sha256(ORIGINAL).hexdigest()
    )
    assert hashed == [file]
    before = file.stat()
    with file.open("r+b") as opened:
        opened.write(b"x")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digests.known_sha256(file) == hashlib.sha256(b"x" + ORIGINAL[1:]).hexdigest()


def test_equal_files_are_stored_once_and_the_references_never(reference, cache, hashed):
    files = {"renamed.bin": ORIGINAL, "deep/own.bin": b"n" * SIZE}
    for edit in range(5):
        folder = transformed(reference, f"edit-{edit}", files)
        assert {name: (folder / name).read_bytes() for name in files} == files
    (own,) = stored(cache)
    assert set(weights.weight_mounts(folder)) == {
        folder,
        own.parents[1],
        (reference / "model.bin").resolve(),
    }
    hashed.clear()
    again = reference.with_name("again")
    output = weights.restore("edit-0", again, reference)
    assert (weights.output_digest(output), hashed) == (trees.tree_digest(again, files), [])


@pytest.mark.parametrize("damaged", ["own", "copy"])
def test_a_changed_file_is_never_restored(reference, damaged):
    folder = transformed(reference, "key", {"own": b"n" * SIZE, "copy": ORIGINAL})
    (folder / damaged).write_bytes(b"x" * SIZE)
    assert weights.restore("key", reference.with_name("again"), reference) is None


def test_the_baseline_never_reads_files_that_a_candidate_wrote(reference):
    inodes = [
        (transformed(reference, f"key-{n}", {"own": b"n"}, trusted) / "own").stat().st_ino
        for n, trusted in enumerate([False, True, False])
    ]
    assert inodes[0] != inodes[1] == inodes[2]


def test_a_link_may_lead_only_to_a_reference_file_and_counts_as_it(reference, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "linked").symlink_to(f"{reference}/model.bin/")
    assert weights.describe_output(out, reference, SIZE)["linked"].original == "model.bin"
    with pytest.raises(trees.TreeError, match="more than the limit"):
        weights.describe_output(out, reference, SIZE - 1)
    (out / "other").symlink_to(out / "linked")
    with pytest.raises(trees.TreeError, match="symbolic link"):
        weights.describe_output(out, reference, 1e9)


def test_the_cache_is_bounded_in_bytes_and_never_drops_what_a_run_uses(
    reference, cache, monkeypatch
):
    monkeypatch.setattr(weights, "IDLE_BYTES", 2.5 * SIZE)
    used = transformed(reference, "used", {"own": b"u" * SIZE})
    for number in range(5):
        trees.remove_tree(transformed(reference, f"key-{number}", {"own": bytes([number]) * SIZE}))
    assert len(stored(cache)) == 4  # the one in use, the last one, and two that were idle then
    keep_newest("transforms", 0)
    assert stored(cache) == [(used / "own").resolve()]


def test_a_full_disk_first_costs_idle_transforms_and_then_is_explained(
    reference, cache, monkeypatch
):
    trees.remove_tree(transformed(reference, "idle", {"own": b"n"}))
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=0 if stored(cache) else 2e9)
    )
    require_room(cache, 1e9, "A model")
    assert stored(cache) == []
    with pytest.raises(RunError) as raised:
        require_room(cache, 17e9, "A model")
    assert "A model needs 17.0 GB" in raised.value.detail


def test_entries_dated_in_the_future_do_not_crowd_out_new_ones(reference, cache, monkeypatch):
    monkeypatch.setattr(weights, "IDLE_BYTES", 2.5 * SIZE)

    def use(*keys):
        for key in keys:
            trees.remove_tree(transformed(reference, key, {"own": key[0].encode() * SIZE}))

    use("a", "b")
    for path in cache.rglob("*"):
        os.utime(path, (time.time() + 10**8,) * 2, follow_symlinks=False)
    use("c", "d")
    assert weights.restore("c", reference.with_name("again"), reference) is not None


def test_a_program_stays_executable_and_is_not_mistaken_for_its_bytes(reference):
    def stored(key, mode):
        folder = reference.with_name(key)
        folder.mkdir()
        for name, content in {"tool": b"program", "same-as-the-model": ORIGINAL}.items():
            (folder / name).write_bytes(content)
            (folder / name).chmod(mode)
        output = weights.describe_output(folder, reference, max_bytes=1e9)
        weights.store(key, output, folder, reference, trusted=False)
        return folder

    def modes(folder):
        return {path.stat().st_mode & 0o7777 for path in folder.iterdir()}

    plain = stored("plain", 0o644)
    program = stored("program", 0o4777)
    assert (modes(plain), modes(program)) == ({0o644}, {0o755})
    assert weights.restore("program", program, reference)
    (program / "tool").chmod(0o644)
    assert weights.restore("program", program, reference) is None
    assert modes(stored("again", 0o755)) == {0o755}
