"""The role that does a comparison's completions. It holds one side's engine, with its models."""

import gc
import importlib
import sys
import tracemalloc
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import psutil

from mlx_referee.completions import (
    TIMED_MODEL,
    TOP_LOGPROBS,
    CompletionRequest,
    DeclinedError,
    Ending,
    EngineSetup,
    EngineTraits,
    Piece,
    PlainRow,
)
from mlx_referee.sampling import Floats, best_tokens
from mlx_referee.worker.backend import memory_functions, set_fusion, wait_for_metal
from mlx_referee.worker.completer import Completer, finite
from mlx_referee.worker.grading import grade_rows, write_rows
from mlx_referee.worker.runtime_completer import RuntimeCompleter
from mlx_referee.worker.submission import SubmissionHost

T = TypeVar("T")
_ITEMS_A_REPLY = 6
"""With 256 top tokens each, so many pieces stay within a reply's size limit."""
_PRODUCT_DEPTH = 256
"""It is more than one group of weights, as in any real model."""


class CompletionsHost(SubmissionHost):
    def __init__(self) -> None:
        self._completers: dict[str, Completer] = {}
        self._timed_options: dict[str, Any] = {}

    def open(self, name: str, weights: str, float32: bool, options: dict[str, Any]) -> EngineTraits:
        """Load a model, which later requests call by its `name`."""
        engine = importlib.import_module("runtime")
        context = replace(self.context, float32=float32)
        if hasattr(engine, "load_completer"):
            completer: Completer = engine.load_completer(Path(weights), context, options)
        else:
            self.runtime = engine.load(Path(weights), context)
            completer = RuntimeCompleter(self.runtime, context)
        self._completers[name] = completer
        gc.freeze()  # or each count of the memory would walk through all the libraries
        return completer.traits()

    def load(self, weights: str, options: dict[str, Any] | None = None) -> None:
        """Load the model as it is timed. A CPU's BLAS speeds up no type but float32."""
        self._timed_options = options or {}
        self.open(TIMED_MODEL, weights, not self.context.on_gpu, self._timed_options)

    def option_names(self) -> list[str]:
        """Name the options that the side's own release of a shipped engine is seen to have."""
        return list(getattr(importlib.import_module("runtime"), "option_names", list)())

    def fuse_kernels(self, fuses: bool) -> None:
        if mx := sys.modules.get("mlx.core"):
            set_fusion(mx, fuses)

    def multiply_quantised(
        self, float_type: str, rows: int, columns: int, quantisation: dict[str, Any]
    ) -> None:
        """Have MLX compile its kernel for such a product."""
        import mlx.core as mx

        dtype = getattr(mx, float_type)
        weights = mx.quantize(mx.zeros((columns, _PRODUCT_DEPTH), dtype), **quantisation)
        inputs = mx.zeros((rows, _PRODUCT_DEPTH), dtype)
        mx.eval(mx.quantized_matmul(inputs, *weights, **quantisation))

    def unload(self, name: str) -> None:
        del self._completers[name]
        gc.unfreeze()
        self.count_memory(goes_on=False)  # which collects what is free

    def lacks(self) -> list[str]:
        """A shipped engine has no runtime here, and its samplers are tried through completions."""
        return super().lacks() if hasattr(self, "runtime") else ["sample"]

    def complete(self, name: str, setup: Any, requests: Any) -> Iterator[list[Any]]:
        """Send pieces and endings, or that it is declined. With no `setup`, the last one holds."""
        completer = self._completers[name]
        try:
            if setup is not None:
                if name == TIMED_MODEL:
                    setup["options"] = self._timed_options
                completer.set_up(msgspec.convert(setup, EngineSetup))
            requests = msgspec.convert(requests, list[CompletionRequest])
            events = completer.complete(requests)
            if any(request.due_seconds for request in requests):  # a step's size is not known
                yield from _by_steps(events, open_requests=1)
            elif name == TIMED_MODEL:
                yield from _by_steps(events, len(requests))
            else:
                yield from _in_replies(events)
        except DeclinedError as error:
            yield from _in_replies([error.declined])

    def plain_pass(
        self, name: str, tokens: list[int], positions: list[int], ids: list[list[int]]
    ) -> Iterator[list[Any]]:
        """Send a row for each position, with the log-probabilities of that position's `ids`."""
        try:
            logits = self._completers[name].plain_logits(tokens, positions)
        except DeclinedError as error:
            return _in_replies([error.declined])
        return _in_replies(map(_plain_row, logits, ids))

    def layers(self, name: str, request: Any) -> Any:
        """Answer a question of the search for the layer at which two sides part."""
        from mlx_referee.worker.layers.requests import answer

        return answer(self._completers[name], request, self.context.scratch)

    def write_logits(
        self, name: str, tokens: list[int], first: int, path: str
    ) -> Iterator[list[Any]]:
        try:
            write_rows(self._completers[name].read_logits(tokens, first), Path(path))
        except DeclinedError as error:
            return _in_replies([error.declined])
        return _in_replies(())

    def grade(
        self, name: str, setup: Any, tokens: list[int], first: int, path: str
    ) -> Iterator[list[Any]]:
        """Decode the tokens from `first` on, and hold each to what `write_logits` wrote."""
        completer = self._completers[name]
        try:
            completer.set_up(msgspec.convert(setup, EngineSetup))
            rows = completer.decode_logits(tokens, first)
            yield from _in_replies(grade_rows(rows, Path(path), tokens[first:]))
        except DeclinedError as error:
            yield from _in_replies([error.declined])

    def dequantise(self, name: str) -> None:
        self._completers[name].dequantise()

    def seed(self, seed: int) -> None:
        if mx := sys.modules.get("mlx.core"):
            mx.random.seed(seed)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)

    def count_memory(self, goes_on: bool) -> dict[str, int]:
        """Count the bytes that are held, by kind. Python's are those since the first count."""
        gc.collect()
        tracemalloc.start()
        held = {"python": tracemalloc.get_traced_memory()[0]}
        if mx := sys.modules.get("mlx.core"):
            mx.synchronize()
            memory_functions(mx).clear_cache()
            held["arrays"] = memory_functions(mx).get_active_memory()
        held["resident"] = psutil.Process().memory_info().rss
        if not goes_on:
            tracemalloc.stop()
        return held

    def write_miniature(self, out: str, **arguments: Any) -> None:
        from mlx_referee.worker.miniatures import write_miniature

        if arguments["library"] == "mlx-lm":  # transformers would spend seconds on importing it
            sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        write_miniature(out=Path(out), **arguments)


def _in_replies(items: Iterable[T]) -> Iterator[list[T]]:
    """Send a few items at a time, within a reply's size limit. An empty reply is the last."""
    rest = iter(items)
    while some := list(islice(rest, _ITEMS_A_REPLY)):
        yield some
    wait_for_metal()
    yield []


def _by_steps(events: Iterable[Piece | Ending], open_requests: int) -> Iterator[list[Any]]:
    """Send a step's tokens as soon as it has them all. An empty reply is the last."""
    step: list[Piece | Ending] = []
    for event in events:
        step.append(event)
        if isinstance(event, Ending):
            open_requests -= 1
        if len(step) >= open_requests:
            yield step
            step = []
    if step:
        yield step
    wait_for_metal()
    yield []


def _plain_row(logits: Floats, ids: list[int]) -> PlainRow:
    shifted = logits.astype(np.float64) - logits.max()
    logprobs = finite(shifted - np.log(np.exp(shifted).sum()))
    best = best_tokens(logprobs, TOP_LOGPROBS)
    return PlainRow(
        logprobs=tuple(logprobs[ids].tolist()),
        top_ids=tuple(best.tolist()),
        top_logprobs=tuple(logprobs[best].tolist()),
    )
