import sys
from pathlib import Path

import pytest

from mlx_referee.contest.tracks.draft.review.watch import watching

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")


def test_a_flood_of_openings_hides_no_other(tmp_path):
    paths = {name: tmp_path / name for name in ("a", "b", "last", "unused")}
    for path in paths.values():
        path.touch()
    link = tmp_path / "link"
    link.hardlink_to(paths["last"])
    with watching({**paths, "link": link}) as opened:
        assert opened() == set()
        for _ in range(10_000):
            paths["a"].read_bytes()
            paths["b"].read_bytes()
        assert opened() == {"a", "b"}
        paths["last"].read_bytes()
        assert opened() == {"a", "b", "last", "link"}


def test_after_an_overflow_nothing_is_known(tmp_path):
    queue = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    if queue > 50_000:
        pytest.skip("the queue is too long to fill")
    paths = {str(n): tmp_path / str(n) for n in range(queue // 2 + 1)}  # two events for each
    for path in paths.values():
        path.touch()
    with watching(paths) as opened:
        for path in paths.values():
            path.read_bytes()
        assert opened() is None
        assert opened() is None


def test_a_file_that_cannot_be_watched_leaves_all_unknown(tmp_path):
    with watching({"gone": tmp_path / "gone"}) as opened:
        assert opened() is None
