"""Times the parts of one step, or traces a whole generation, for `referee profile`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from types import FrameType
from typing import Any

from mlx_referee.protocol import Span
from mlx_referee.worker.logits import hand_over

_SPANS_A_REPLY = 200
_MOST_TRACED_CALLS = 500_000
"""Tracing stops there, well short of the most spans that the referee reads."""


def profile_step(
    call: Callable[[list[int]], Any], tokens: list[int], state: Callable[[], Any], trace: bool
) -> Iterator[list[Span]]:
    """Yield the step's three parts, or with `trace` each function call, and then an empty list."""
    spans: list[Span] = []
    began = perf_counter()
    sys.setprofile(_tracer(spans) if trace else None)
    try:
        logits = call(tokens)
    finally:
        sys.setprofile(None)
    returned = perf_counter()
    _evaluate([logits, state()])
    evaluated = perf_counter()
    hand_over(logits, ())
    handed_over = perf_counter()
    if not trace:
        spans.append(Span("Python", began, returned))
    spans.append(Span("evaluating", returned, evaluated))
    spans.append(Span("handing over", evaluated, handed_over))
    yield from _in_replies(spans)


def trace_generation(tokens: Iterator[Any]) -> Iterator[list[Span]]:
    """Run a generation to its end. Yield each function call, and then an empty list."""
    spans: list[Span] = []
    sys.setprofile(_tracer(spans))
    try:
        for _ in tokens:
            pass
    finally:
        sys.setprofile(None)
    yield from _in_replies(spans)


def _in_replies(spans: list[Span]) -> Iterator[list[Span]]:
    for start in range(0, len(spans), _SPANS_A_REPLY):
        yield spans[start : start + _SPANS_A_REPLY]
    yield []


def _tracer(spans: list[Span]) -> Callable[[FrameType, str, Any], None]:
    """MLX is lazy, so this evaluates what each function returns, to charge it for its own work."""
    starts: list[float] = []

    def on_event(frame: FrameType, event: str, value: Any) -> None:
        if event == "call":
            starts.append(perf_counter())
        elif event == "return" and starts:
            _evaluate(value if isinstance(value, tuple) else [value])
            name = f"{frame.f_code.co_qualname} ({Path(frame.f_code.co_filename).name})"
            spans.append(Span(name[-120:], began=starts.pop(), ended=perf_counter()))
            if len(spans) == _MOST_TRACED_CALLS:
                sys.setprofile(None)

    return on_event


def _evaluate(values: Any) -> None:
    if mx := sys.modules.get("mlx.core"):
        with suppress(ValueError):  # inside mx.compile, an array has no value yet
            mx.eval([value for value in values if type(value) in (mx.array, list, tuple)])
