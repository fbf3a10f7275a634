"""Runtimes with no model, whose step is one kind of work, so that its effect is at its largest."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.short_cases import altered
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.measure.engine import Engine

NEAR, WIDE = (f"look_up({places})" for places in ("near", "wide"))
"""The same look-ups, within 128 kB or all over 32 MB."""
SWEEP = "far.fill(1)"
"""Writes 32 MB."""
_RUNTIME = """
import hashlib, time
from concurrent.futures import ThreadPoolExecutor
import mlx.core as mx
import numpy as np

random, helper, block = np.random.default_rng(0), ThreadPoolExecutor(1), bytes(1 << 20)
table, far = np.ones(1 << 23, np.float32), np.ones(1 << 23, np.float32)
near, wide = (list(random.integers(0, size, (60, 4000))) for size in (1 << 15, 1 << 23))
found = np.ones(4000, np.float32)

def digest():
    hashlib.sha256(block)

def look_up(rows):
    for row in rows:
        table.take(row, out=found, mode="clip")

def work(count, token):
    {work}

class Runtime:
    count, logits = 0, mx.arange(8.0)

    def step(self, tokens):
        self.count += 1
        work(self.count, tokens[0])
        return self.logits

    begin = step

def load(weights, context):
    return Runtime()
"""


@contextmanager
def stand_ins(context: RunContext, baseline: str, candidate: str) -> Iterator[list[Engine]]:
    """Each side's step runs a line of Python, which may use the step's `count` and its `token`."""
    with altered(context) as first, altered(context) as second:
        sides = [dataclasses.replace(first, side="baseline"), second]
        for side, work in zip(sides, (baseline, candidate), strict=True):
            (side.code / "runtime.py").write_text(_RUNTIME.format(work=work))
        yield sides
