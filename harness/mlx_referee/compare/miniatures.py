"""Has an engine write a model's miniature, in the sandbox."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from mlx_referee.compare.checks.examination import attempt
from mlx_referee.compare.checks.small_tokenizers import VOCABULARY, write_small_tokenizer
from mlx_referee.compare.checks.verdicts import Crash
from mlx_referee.compare.named_models import NamedModel
from mlx_referee.formats.text import neutralise
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.runtime import start_worker
from mlx_referee.models.model_files import has_tokenizer, is_about_weights

FOUR_BITS = {"group_size": 32, "bits": 4}
_SECONDS = 300


@dataclass(frozen=True)
class Miniature:
    small: Path
    """It has a small vocabulary, and a tokenizer of ours."""
    with_own_tokenizer: Path | None
    quantised: Path | None


class NoMiniatureError(Exception):
    """Why none could be made."""


def make_miniature(
    bench: Bench, model: NamedModel, engines: Sequence[Engine], workshop: Path, seed: int
) -> Miniature:
    """The first engine that can makes it. transformers goes first, as all load what it writes."""
    reason = "an engine with a runtime.py has no miniatures"
    for engine in sorted(engines, key=lambda each: each.shipped != "transformers"):
        bench.progress.stage("Making a miniature")
        folder = Path(mkdtemp(dir=workshop))
        result = attempt(partial(_write_all, bench, engine, model, folder, seed))
        if isinstance(result, Miniature):
            return result
        if isinstance(result, Crash):
            reason = neutralise(result.detail.rpartition(f"{result.kind}: ")[2]).strip()
    raise NoMiniatureError(reason)


def _write_all(
    bench: Bench, engine: Engine, model: NamedModel, folder: Path, seed: int
) -> Miniature:
    with start_worker(replace(bench, role="completions"), engine, (), [folder]) as worker:

        def write(name: str, config: dict[str, Any] | None, vocabulary: int | None) -> Path:
            (folder / name).mkdir()
            worker.call(
                "write_miniature",
                type(None),
                _SECONDS,
                library=engine.shipped,
                model_type=str(config.get("model_type")) if config else model.model_type,
                config=config,
                vocabulary=vocabulary,
                out=str(folder / name),
                seed=seed,
            )
            if vocabulary:
                write_small_tokenizer(folder / name)
            else:
                _copy_tokenizer(model, folder / name)
            return folder / name

        config = _read_config(model.files["config.json"]) if model.files else None
        small = write("small", config, VOCABULARY)
        with_own_tokenizer = write("whole", config, None) if has_tokenizer(model.files) else None
        shrunk = _read_config(small / "config.json")
        quantised = None
        if engine.shipped == "mlx-lm" and "quantization" not in shrunk:
            in_4_bits = shrunk | {"quantization": FOUR_BITS}
            quantised = attempt(lambda: write("4-bit", in_4_bits, VOCABULARY))
    return Miniature(small, with_own_tokenizer, quantised if isinstance(quantised, Path) else None)


def _read_config(path: Path) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(path.read_bytes())
    if "model_type" not in config:
        raise NoMiniatureError("Its config.json has no model_type. Add one, such as llama.")
    return config


def _copy_tokenizer(model: NamedModel, folder: Path) -> None:
    for name, path in model.files.items():
        if name != "config.json" and not is_about_weights(name):
            shutil.copyfile(path, folder / name)
