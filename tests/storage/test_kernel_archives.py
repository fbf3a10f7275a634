import pytest

from mlx_referee.storage import kernel_archives
from mlx_referee.storage.kernel_archives import CUDA


@pytest.fixture
def worker(tmp_path, cache):
    def worker(name, **files):
        folders = {kind: tmp_path / name / kind for kind in ("mlx", CUDA)}
        folders["mlx"].mkdir(parents=True)
        for file, content in files.items():
            (folders["mlx"] / file).write_bytes(content)
        return folders

    return worker


def held(folders):
    return {path.name: path.read_bytes() for each in folders.values() for path in each.glob("*")}


def test_workers_add_to_an_archive_and_a_sides_own_files_come_first(worker):
    own, shared = map(kernel_archives.lasting_archive, ("own", "shared"))
    kernel_archives.add(shared, worker("first", a=b"1", b=b"shared"), 100)
    kernel_archives.add(shared, worker("second", c=b"3"), 100)
    kernel_archives.add(own, worker("third", b=b"own"), 100)
    kernel_archives.unpack([own, shared], later := worker("later"), 100)
    assert held(later) == {"a": b"1", "b": b"own", "c": b"3"}


@pytest.mark.parametrize(
    "spoil", [lambda data: data[:-30], lambda data: data.replace(b"ker", b"KER")]
)
def test_a_damaged_archive_gives_nothing_and_is_made_again(worker, spoil):
    archive = kernel_archives.lasting_archive("code")
    first = worker("first", a=b"kernel")
    kernel_archives.add(archive, first, 100)
    archive.write_bytes(spoil(archive.read_bytes()))
    kernel_archives.unpack([archive], later := worker("later"), 100)
    assert held(later) == {}
    kernel_archives.add(archive, first, 100)
    kernel_archives.unpack([archive], later, 100)
    assert held(later) == {"a": b"kernel"}


def test_links_and_what_is_too_large_are_not_kept(worker, tmp_path):
    archive = kernel_archives.lasting_archive("code")
    (tmp_path / "secret").write_text("secret")
    linking = worker("linking")
    (linking["mlx"] / "link").symlink_to(tmp_path / "secret")
    linking[CUDA].mkdir()
    (linking[CUDA] / "small").write_bytes(b"1")
    (linking[CUDA] / "one of MLX").write_bytes(bytes(600_000))
    kernel_archives.add(archive, linking, 1e9)
    kernel_archives.add(archive, worker("large", a=bytes(101)), 100)
    kernel_archives.unpack([archive], later := worker("later"), 1e9)
    assert held(later) == {"small": b"1"}


def test_a_kernel_that_a_worker_may_have_loaded_is_not_written_again(worker):
    archive = kernel_archives.lasting_archive("code")
    kernel_archives.add(archive, worker("first", a=b"kept", b=b"2"), 100)
    kernel_archives.unpack([archive], running := worker("running", a=b"loaded"), 100)
    assert held(running) == {"a": b"loaded", "b": b"2"}


def test_an_archive_leaves_out_what_one_beside_it_has(worker):
    own, shared = map(kernel_archives.lasting_archive, ("own", "shared"))
    kernel_archives.add(shared, worker("first", a=b"1", b=b"shared"), 100)
    kernel_archives.add(own, worker("second", a=b"1", b=b"own", c=b"3"), 100, beside=[shared])
    kernel_archives.unpack([own], later := worker("later"), 100)
    assert held(later) == {"b": b"own", "c": b"3"}


def test_a_worker_with_no_new_kernel_leaves_the_archive_as_it_is(worker):
    archive = kernel_archives.lasting_archive("code")
    kernel_archives.add(archive, worker("first", a=b"1", index=b"as it was"), 100)
    before = archive.read_bytes()
    kernel_archives.add(archive, worker("second", a=b"1", index=b"touched"), 100)
    assert archive.read_bytes() == before
