"""Prefill of 512 tokens on the default Linux set-up, against the BLAS in MLX's own wheel."""

import os
import sys
from statistics import fmean
from unittest import mock

from benchmarks.bench import at_least, dense_context
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.formats.golden import Golden
from mlx_referee.measure.runtime import load_runtime, turns_of


def prefill_rate(context: RunContext, golden: Golden) -> float:
    prompt, chunk = golden.cases[0].prompt_tokens, context.challenge.workload.chunk_tokens
    with load_runtime(context, context.baseline) as runtime:
        for turn in [*turns_of(prompt[-8:], (), chunk), *turns_of(prompt, (), chunk)]:
            runtime.take(turn)
        return len(prompt) / runtime.elapsed


def main() -> bool:
    with dense_context() as (context, golden):
        tuned = [prefill_rate(context, golden)]
        with mock.patch.dict(os.environ, MLX_REFEREE_BLAS="reference"):
            bare = prefill_rate(context, golden)
        tuned.append(prefill_rate(context, golden))
    print(f"default {tuned[0]:.1f} and {tuned[1]:.1f} tok/s, before and after; wheel {bare:.2f}")
    return at_least("prefill, default over the bare wheel", fmean(tuned) / bare, 20)


if __name__ == "__main__":
    sys.exit(not main())
