import runpy
from pathlib import Path

import pytest

from mlx_referee import Context
from mlx_referee.cli import main
from mlx_referee.storage.bundled import EXAMPLES
from support import tiny


@pytest.mark.slow
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_4_bit_model_goes_through_init_and_check(tmp_path, architecture, capsys):
    model = tiny.write_quantised_model(tmp_path / "model", architecture, context=36)
    (model / ".DS_Store").write_bytes(b"Bud1")
    assert main(["init", str(tmp_path / "contest"), "--model", str(model)]) == 0
    assert main(["check", str(tmp_path / "contest")]) == 0
    assert "golden steps right" in capsys.readouterr().out


@pytest.mark.parametrize("architecture", ["qwen3", "gpt_oss"])
def test_on_a_cpu_the_baseline_dequantises_what_fits_and_stays_the_same_model(
    tmp_path, architecture
):
    import mlx.core as mx

    model = tiny.write_quantised_model(tmp_path / "model", architecture, context=36)
    load = runpy.run_path(str(EXAMPLES / "dense/baseline/runtime.py"))["load"]
    shape = {"scratch": Path(), "max_tokens": 8, "chunk_tokens": 8}
    with mx.stream(mx.cpu):
        roomy, tight = (load(model, Context(memory_bytes=n, **shape)) for n in (10**9, 10**6))
        packed = [any("scales" in part for part in r.model.modules()) for r in (roomy, tight)]
        logits = [runtime.begin([5, 6, 7]) for runtime in (roomy, tight)]
        assert (packed, logits[0].dtype) == ([False, True], mx.float32)
        assert mx.abs(logits[0] - logits[1]).max().item() < 1e-4
