"""The roles that run a submission: its transform, and its runtime under begin and step."""

import importlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlx_referee import protocol
from mlx_referee.worker import logits
from mlx_referee.worker.backend import StartMlxOnImport
from mlx_referee.worker.interface import Context, Runtime


class Handler:
    runtime: Runtime

    def start(self, device: str, code: str, scratch: str, **context: int) -> None:
        """Everything that happens before any of the submission's code runs."""
        sys.meta_path.insert(0, StartMlxOnImport(device))
        self.context = Context(scratch=Path(scratch), **context)
        sys.path.insert(0, code)

    def transform(self, reference: str, out: str) -> None:
        importlib.import_module("transform").transform(Path(reference), Path(out), self.context)

    def load(self, weights: str) -> None:
        self.runtime = importlib.import_module("runtime").load(Path(weights), self.context)

    def begin(self, tokens: list[int], top: int) -> dict[str, Any]:
        return logits.top(self.runtime.begin(tokens), top, self._state())

    def step(self, tokens: list[int], top: int, prefill: bool) -> dict[str, Any]:
        return logits.top(self.runtime.step(tokens), top, self._state() if prefill else ())

    def batch(self, cases: list[dict[str, Any]], top: int) -> Iterator[dict[str, Any]]:
        """The public gate: every input at once, and one reply for each step."""
        for case in cases:
            first, *rest = case["chunks"]
            reply = self.begin(first, top)
            for chunk in rest:
                reply = self.step(chunk, top, prefill=True)
            yield reply
            for token in case["fed"]:
                yield self.step([token], top, prefill=False)

    def report(self) -> dict[str, Any]:
        mx = sys.modules.get("mlx.core")
        given: Any = getattr(self.runtime, "counters", dict)()
        counters = {name: float(given[name]) for name in protocol.COUNTERS if name in given}
        return {
            "active_bytes": mx and mx.get_active_memory(),
            "peak_bytes": mx and mx.get_peak_memory(),
            "counters": {
                name: min(value, 1e15)
                for name, value in counters.items()
                if math.isfinite(value) and value >= 0
            },
        }

    def _state(self) -> Any:
        state = getattr(self.runtime, "state", None)
        return state() if callable(state) else ()
