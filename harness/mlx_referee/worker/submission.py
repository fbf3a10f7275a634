"""The roles that run a submission: its transform, and its runtime."""

import importlib
import math
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlx_referee import protocol
from mlx_referee.worker import logits
from mlx_referee.worker.backend import StartMlxOnImport, memory_functions
from mlx_referee.worker.interface import Context, Runtime


class SubmissionHost:
    runtime: Runtime

    def start(self, device: str, code: str, scratch: str, **context: Any) -> None:
        """Everything that happens before any of the submission's code runs."""
        hook = StartMlxOnImport(device, context["float32"], context["memory_bytes"])
        sys.meta_path.insert(0, hook)
        self.context = Context(scratch=Path(scratch), **context)
        sys.path.insert(0, code)

    def transform(self, reference: str, out: str) -> None:
        from mlx_referee.worker.toolchain import showing_captured_output

        with showing_captured_output():
            module = importlib.import_module("transform")
            module.transform(Path(reference), Path(out), self.context)

    def load(self, weights: str) -> None:
        self.runtime = importlib.import_module("runtime").load(Path(weights), self.context)

    def begin(self, tokens: list[int]) -> tuple[str, int]:
        return logits.hand_over(self.runtime.begin(tokens), self._state())

    def step(self, tokens: list[int], prefill: bool) -> tuple[str, int]:
        return logits.hand_over(self.runtime.step(tokens), self._state() if prefill else ())

    def noise(self, seed: str, vocabulary: int) -> None:
        """Get ready for `generate` and `replay`."""
        from mlx_referee.worker.generation import Generation  # it needs NumPy, and `step` does not

        self.generation = Generation(self.runtime, self.context, seed, vocabulary)

    def generate(self, requests: list[dict[str, Any]]) -> Iterator[Any]:
        return self.generation.generate(requests)

    def replay(self, request: dict[str, Any], written: list[int]) -> Iterator[Any]:
        return self.generation.replay(request, written)

    def likelihoods(
        self, prompt: list[int], written: list[int], temperatures: list[float]
    ) -> Iterator[list[float]]:
        """For each written token, send its log-probability at each of the temperatures."""
        from mlx_referee.worker.likelihood import logprobs_of  # it needs NumPy too

        rows = self.generation.logits_after(prompt, written[:-1])
        for row, token in zip(rows, written, strict=True):
            yield logprobs_of(token, row, temperatures)

    def float_type(self) -> str:
        from mlx_referee.worker.float_type import runtime_float_type  # it needs NumPy too

        return runtime_float_type(self.runtime, self.context)

    def imports(self, folders: list[str], modules: list[str]) -> list[dict[str, Any]]:
        from mlx_referee.worker.imports import describe_imports

        return describe_imports(folders, modules)

    def lacks(self) -> list[str]:
        """Name the kinds of scenario that the runtime can't do, and the methods that it has not."""
        missing = [name for name in ("begin", "step", "sample") if not hasattr(self.runtime, name)]
        plain = [] if hasattr(self.runtime, "generate") else ["batch"]
        return [*missing, *plain, *map(str, getattr(self.runtime, "lacks", ()))]

    def sample(self, logprobs: list[float], temperature: float, calls: int, count: int) -> Any:
        """Count the tokens that the runtime's own sampler draws."""
        draw = getattr(self.runtime, "sample")  # noqa: B009 - the protocol leaves it optional
        counts = Counter[int]()
        for _ in range(calls):
            counts.update(int(token) for token in draw(logprobs, temperature, count))
        return counts

    def profile(self, tokens: list[int], prefill: bool, begins: bool, trace: bool) -> Iterator[Any]:
        from mlx_referee.worker.profiler import profile_step

        call = self.runtime.begin if begins else self.runtime.step
        yield from profile_step(call, tokens, self._state if prefill else tuple, trace)

    def trace_generation(self, requests: list[dict[str, Any]]) -> Iterator[Any]:
        from mlx_referee.worker.profiler import trace_generation

        return trace_generation(self.generation.generate(requests))

    def report(self) -> dict[str, Any]:
        mx = sys.modules.get("mlx.core")
        given: Any = getattr(self.runtime, "counters", dict)()
        counters = {name: float(given[name]) for name in protocol.COUNTERS if name in given}
        return {
            "active_bytes": memory_functions(mx).get_active_memory() if mx else None,
            "peak_bytes": memory_functions(mx).get_peak_memory() if mx else None,
            "counters": {
                name: min(value, 1e15)
                for name, value in counters.items()
                if math.isfinite(value) and value >= 0
            },
        }

    def _state(self) -> Any:
        state = getattr(self.runtime, "state", None)
        return state() if callable(state) else ()
