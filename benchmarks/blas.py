"""Prefill of 512 tokens on the default Linux set-up, against the BLAS in MLX's own wheel."""

import os
import sys
from statistics import fmean
from unittest import mock

from benchmarks.bench import at_least, dense_context
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.formats.golden import Golden
from mlx_referee.measure.driver import SessionPlan
from mlx_referee.measure.drivers.fed_tokens.driver import FedTokens
from mlx_referee.measure.drivers.fed_tokens.requests import FedRequest
from mlx_referee.measure.untimed import run_untimed

WARM_UP_TOKENS = 8


def prefill_rate(context: RunContext, golden: Golden) -> float:
    prompt = golden.cases[0].prompt_tokens
    plan = SessionPlan(
        tasks=[FedRequest("prefill", prompt)],
        warm_up=[FedRequest("warm-up", prompt[-WARM_UP_TOKENS:])],
    )
    (result,) = run_untimed(context, FedTokens(context), context.baseline, plan).whole()
    return len(prompt) / result.seconds


def main() -> bool:
    with dense_context() as (context, golden):
        before = prefill_rate(context, golden)
        with mock.patch.dict(os.environ, MLX_REFEREE_BLAS="reference"):
            wheel = prefill_rate(context, golden)
        after = prefill_rate(context, golden)
    print(f"OpenBLAS {before:.1f} and {after:.1f} tok/s, before and after; the wheel's {wheel:.2f}")
    return at_least("Prefill, OpenBLAS over the wheel's", fmean([before, after]) / wheel, 20)


if __name__ == "__main__":
    sys.exit(not main())
