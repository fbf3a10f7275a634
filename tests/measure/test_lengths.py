import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_referee.formats.golden import read_golden
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.drivers.fed_tokens import lengths
from mlx_referee.storage.bundled import EXAMPLES

CASES = read_golden(EXAMPLES / "dense/public/golden.json").cases


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    monkeypatch.setattr(lengths, "_SECRET", random.Random(0))


def bench(folder, max_tokens=1010, chunk=128, **config):
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    unused = dict.fromkeys(("launcher", "limits", "progress"))
    return Bench(
        max_tokens=max_tokens, chunk_tokens=chunk, cold_files=False, model_folder=folder, **unused
    )


def test_the_lengths_cover_each_edge_and_decode_after_each(tmp_path):
    drawn = dict(lengths.draw_lengths(bench(tmp_path, sliding_window=600)))
    assert set(drawn) >= {1, 127, 129, 255, 257, 599, 601}
    assert min(drawn.values()) >= 3
    assert max(length + fed for length, fed in drawn.items()) + 1 == 1010


def test_they_differ_from_run_to_run_and_so_does_their_text(tmp_path):
    runs = [lengths.draw_requests(bench(tmp_path), CASES) for _ in range(8)]
    assert len({tuple(len(request.prompt_tokens) for request in run) for run in runs}) == 8
    assert len({run[-1].prompt_tokens[:50] for run in runs}) == 8


def test_they_stay_within_the_models_context(tmp_path):
    drawn = lengths.draw_lengths(bench(tmp_path, max_position_embeddings=300))
    assert max(length + fed for length, fed in drawn) == 299


def test_a_window_that_is_switched_off_is_none(tmp_path):
    assert (
        lengths.sliding_window(bench(tmp_path, sliding_window=64, use_sliding_window=False)) is None
    )


@given(st.integers(3, 6000), st.integers(1, 8000))
def test_no_request_is_empty_or_over_max_tokens(max_tokens, chunk):
    for request in lengths.draw_requests(bench(EXAMPLES, max_tokens, chunk), CASES):
        assert request.prompt_tokens
        assert request.fed_tokens
        assert len(request.prompt_tokens) + len(request.fed_tokens) < max_tokens
