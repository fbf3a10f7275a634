"""What a timed track gives `referee profile`, and how it gets a worker's spans."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mlx_referee.measure.runtime import LoadedRuntime
from mlx_referee.protocol import Span

MAX_SPANS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class ProfiledWork:
    """One phase or scenario. Tracing slows it, so `times` are from a pass of their own."""

    name: str
    times: str
    spans: Sequence[Span]


def ask_for_spans(runtime: LoadedRuntime, op: str, **arguments: Any) -> list[Span]:
    """Have the worker do some work, and return its own account of where the time went."""
    spans: list[Span] = []
    runtime.clock.restart()
    with runtime.clock.on_clock() as deadline:
        runtime.worker.send(op, deadline, **arguments)
        while len(spans) < MAX_SPANS:
            more = runtime.worker.receive(list[Span], deadline)
            if not more:
                break
            spans += more
    return spans
