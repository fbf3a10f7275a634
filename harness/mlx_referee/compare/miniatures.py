"""Has an engine write a model's miniature, in the sandbox."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mlx_referee.compare.checks.examination import attempt
from mlx_referee.compare.checks.small_tokenizers import VOCABULARY, write_small_tokenizer
from mlx_referee.compare.checks.verdicts import Crash
from mlx_referee.compare.named_models import NamedModel
from mlx_referee.formats.text import neutralise
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.runtime import start_worker
from mlx_referee.models.model_files import has_tokenizer, is_about_weights

_SECONDS = 300


@dataclass(frozen=True)
class Miniature:
    small: Path
    """It has a small vocabulary, and a tokenizer of ours."""
    with_own_tokenizer: Path | None


class NoMiniatureError(Exception):
    """Why none could be made."""


def make_miniature(
    bench: Bench, model: NamedModel, engines: Sequence[Engine], workshop: Path, seed: int
) -> Miniature:
    """The first engine that can makes it. transformers goes first, as all load what it writes."""
    miniature = Miniature(
        small=workshop / "miniature",
        with_own_tokenizer=workshop / "own-tokenizer" if has_tokenizer(model.files) else None,
    )
    reason = "an engine with a runtime.py has no miniatures"
    for engine in sorted(engines, key=lambda each: each.shipped != "transformers"):
        bench.progress.stage("Making a miniature")
        crash = attempt(partial(_write, bench, engine, model, miniature, seed))
        if not isinstance(crash, Crash):
            _add_tokenizers(model, miniature)
            return miniature
        reason = neutralise(crash.detail.rpartition(f"{crash.kind}: ")[2]).strip()
    raise NoMiniatureError(reason)


def _write(
    bench: Bench, engine: Engine, model: NamedModel, miniature: Miniature, seed: int
) -> None:
    config = json.loads(model.files["config.json"].read_bytes()) if model.files else None
    vocabularies: dict[Path, int | None] = {miniature.small: VOCABULARY}
    if miniature.with_own_tokenizer:
        vocabularies[miniature.with_own_tokenizer] = None
    for folder in vocabularies:
        shutil.rmtree(folder, ignore_errors=True)  # what an earlier engine began
        folder.mkdir()
    with start_worker(bench, engine, (), list(vocabularies), role="completions") as worker:
        for folder, vocabulary in vocabularies.items():
            worker.call(
                "write_miniature",
                type(None),
                _SECONDS,
                library=engine.shipped,
                model_type=str(config.get("model_type")) if config else model.model_type,
                config=config,
                vocabulary=vocabulary,
                out=str(folder),
                seed=seed,
            )


def _add_tokenizers(model: NamedModel, miniature: Miniature) -> None:
    write_small_tokenizer(miniature.small)
    if miniature.with_own_tokenizer:
        for name, path in model.files.items():
            if name != "config.json" and not is_about_weights(name):
                shutil.copyfile(path, miniature.with_own_tokenizer / name)
