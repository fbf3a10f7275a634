from mlx_referee.contest.commands.clean import clean
from mlx_referee.storage.cache import USERS, cache_area, keep_for, keep_newest, use_entry


def test_clean_leaves_what_a_runs_folder_needs_until_that_is_gone(cache, tmp_path):
    model = cache_area("models") / "owner--used/revision"
    packages = cache_area("packages") / "used/files"
    run = tmp_path / "run"
    for folder in (model, packages, cache / "models/owner--idle", run):
        folder.mkdir(parents=True)
    keep_for(run, [model / "config.json", packages, tmp_path / "a local model"])
    clean(None, everything=True)
    assert [*cache.glob("models/*"), *cache.glob("packages/*")] == [model.parent, packages.parent]
    run.rmdir()
    clean(None, everything=True)
    assert [*cache.glob("models/*"), *cache.glob("packages/*")] == []


def test_a_cache_under_an_unknown_users_home_is_named_as_a_shell_would(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLX_REFEREE_CACHE", "~nouser/cache")
    assert cache_area("files") == tmp_path / "~nouser/cache/files"


def test_a_dangling_link_in_the_cache_is_dropped_like_any_entry(cache):
    for drop in (lambda: keep_newest("reports", 0), lambda: clean(None, everything=True)):
        (cache_area("reports") / "dangling").symlink_to("nowhere")
        drop()
        assert list(cache.glob("reports/*")) == []


def test_an_entry_whose_users_are_a_file_is_mended_and_kept():
    entry = cache_area("packages") / "damaged"
    entry.mkdir()
    (entry / USERS).touch()
    use_entry("packages", entry)
    keep_newest("packages", 0)
    assert entry.is_dir()
