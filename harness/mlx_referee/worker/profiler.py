"""Times the parts of one step, for `referee profile`."""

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

    return on_event


def _evaluate(values: Any) -> None:
    if mx := sys.modules.get("mlx.core"):
        with suppress(ValueError):  # inside mx.compile, an array has no value yet
            mx.eval([value for value in values if type(value) in (mx.array, list, tuple)])
