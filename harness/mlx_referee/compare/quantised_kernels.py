"""Compiles CUDA's kernels for quantised weights ahead of the checks: each once, side by side.

One takes up to a minute. A worker that met them in its requests would compile them one after
another, and so would every other worker. If MLX comes to need others, only time is lost.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from mlx_referee.compare.checks.model_shape import half_type
from mlx_referee.compare.miniatures import FOUR_BITS
from mlx_referee.compare.testbed import ModelBench
from mlx_referee.errors import RunError
from mlx_referee.isolation.caps import usable_cores
from mlx_referee.isolation.client import Worker
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.engine import Contenders, Engine
from mlx_referee.measure.runtime import keep_kernels, start_worker, threads_for
from mlx_referee.storage.trees import digest_of

_ROWS = (16, 32, 64)
"""MLX has a kernel for up to so many tokens. The last also serves for any more."""
_COLUMNS = (128, 192)
"""In 16 bits, it has one kernel for widths that are a multiple of 128, and one for the rest."""
_MOST_QUANTISATIONS = 4
_SECONDS = 600


class QuantisedProduct(NamedTuple):
    """A product with quantised weights that has a kernel of its own."""

    float_type: str
    rows: int
    columns: int
    quantisation: dict[str, Any]

    @property
    def mark(self) -> str:
        return digest_of(self)


def compile_quantised_kernels(model: ModelBench, engines: Contenders) -> None:
    """Add those that are missing to the kept kernels. A failure is left to be found again."""
    bench = replace(model.bench.on_all_cores(), role="completions")
    makers = [engines.baseline] if bench.kernels.shared else [engines.baseline, engines.candidate]
    folders = [bench.model_folder, *([model.conversion.folder] if model.conversion else [])]
    missing = [
        (engine, each)
        for engine, each in product(makers, products_for(folders))
        if engine.shipped == "mlx-lm" and not bench.kernels.has_mark(engine, each.mark)
    ]
    if missing:
        bench.progress.stage("Compiling the kernels for quantised weights", len(missing))
    at_once = usable_cores()
    for start in range(0, len(missing), at_once):
        _compile_side_by_side(bench, missing[start : start + at_once])


def products_for(models: Sequence[Path]) -> list[QuantisedProduct]:
    """List those of these models and their miniatures. A 4-bit miniature runs only in float32."""
    products: list[QuantisedProduct] = []
    for folder in models:
        quantisations = _quantisations(folder)
        for quantisation in quantisations or [FOUR_BITS]:
            products += _products("float32", _COLUMNS[:1], quantisation)
        if float_type := half_type(folder):
            for quantisation in quantisations:
                products += _products(float_type, _COLUMNS, quantisation)
    return list({each.mark: each for each in products}.values())


def _products(
    float_type: str, widths: Sequence[int], quantisation: dict[str, Any]
) -> Iterator[QuantisedProduct]:
    for rows, columns in product(_ROWS, widths):
        yield QuantisedProduct(float_type, rows, columns, quantisation)


def _quantisations(folder: Path) -> list[dict[str, Any]]:
    """Return the model's own, and any others that some of its layers have."""
    settings = json.loads((folder / "config.json").read_bytes()).get("quantization")
    if not isinstance(settings, dict):
        return []
    found = [
        {key: each[key] for key in ("group_size", "bits", "mode") if key in each}
        for each in (settings, *settings.values())
        if isinstance(each, dict)
    ]
    return list({digest_of(each): each for each in found}.values())[:_MOST_QUANTISATIONS]


def _compile_side_by_side(bench: Bench, jobs: Sequence[tuple[Engine, QuantisedProduct]]) -> None:
    def compile_one(worker: Worker, engine: Engine, quantised: QuantisedProduct) -> None:
        with suppress(RunError):
            worker.call("multiply_quantised", type(None), _SECONDS, **quantised._asdict())
            keep_kernels(bench, engine, worker, mark=quantised.mark)
        bench.progress.advance(1)

    with ExitStack() as stack:
        workers = [stack.enter_context(start_worker(bench, engine, ())) for engine, _ in jobs]
        with threads_for(workers) as pool:
            list(pool.map(compile_one, workers, *zip(*jobs, strict=True)))
