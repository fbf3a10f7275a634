"""Tokens a second through the sandbox and protocol, against the same runtime in a plain loop.

A shared machine drifts by far more than 2%, so the two take turns in the stints of a run, with the
idle one stopped. Each pair of processes is fresh.
"""

import json
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import accumulate, pairwise
from statistics import geometric_mean

from benchmarks.bench import at_least, dense_context, plain
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.formats.golden import Golden
from mlx_referee.measure.pairing import Pairing, alternating, open_pairing
from mlx_referee.measure.runtime import LoadedRuntime, Turn, turns_of
from mlx_referee.measure.sessions import stints, warm_up_side, warm_up_turns
from mlx_referee.stats import paired_estimate

Runner = Callable[[Sequence[Turn]], float]


def control_runner(process: "subprocess.Popen[bytes]") -> Runner:
    def run(turns: Sequence[Turn]) -> float:
        assert process.stdin is not None
        assert process.stdout is not None
        process.send_signal(signal.SIGCONT)
        process.stdin.write(json.dumps([asdict(turn) for turn in turns]).encode() + b"\n")
        seconds = float(process.stdout.readline())
        process.send_signal(signal.SIGSTOP)
        return seconds

    return run


def worker_runner(runtime: LoadedRuntime) -> Runner:
    def run(turns: Sequence[Turn]) -> float:
        before = 0.0 if turns[0].begins else runtime.elapsed
        runtime.take_turns(turns)
        return runtime.elapsed - before

    return run


def one_pair(
    context: RunContext, pairing: Pairing, golden: Golden
) -> dict[tuple[str, bool], float]:
    """Tokens a second, by side and by whether it is prefill: four prompts, and 256 tokens out."""
    workload, last = context.challenge.workload, golden.cases[0]
    requests = [turns_of(c.prompt_tokens, (), workload.chunk_tokens) for c in golden.cases[::-1]]
    requests.append(turns_of((), last.fed_tokens, workload.chunk_tokens))
    warm_up, engine = warm_up_turns(context, last), context.baseline
    seconds, tokens = defaultdict[tuple[str, bool], float](float), Counter[tuple[str, bool]]()
    with (
        plain(context, "loop", str(engine.code), str(engine.weights)) as process,
        pairing.loaded([engine], "", lambda each: each.take_turns(warm_up)) as (runtime,),
    ):
        sides = {"plain": control_runner(process), "sandboxed": worker_runner(runtime)}
        sides["plain"](warm_up)
        pace = warm_up_side(runtime, warm_up).pace
        directions = alternating(list(sides))
        for turns in requests:
            ends = accumulate(stints(turns, pace, context.stint_seconds), initial=0)
            for block in (turns[start:end] for start, end in pairwise(ends)):
                for name in next(directions):
                    seconds[name, block[0].prefill] += sides[name](block)
                    tokens[name, block[0].prefill] += sum(len(turn.tokens) for turn in block)
    return {key: tokens[key] / seconds[key] for key in seconds}


def main(count: int = 8) -> bool:
    with dense_context() as (context, golden), open_pairing(context) as pairing:
        pairs = [one_pair(context, pairing, golden) for _ in range(count)]
    met = []
    for phase in ("prefill", "decode"):
        ours, control = (
            [pair[side, phase == "prefill"] for pair in pairs] for side in ("sandboxed", "plain")
        )
        estimate = paired_estimate([a / b for a, b in zip(ours, control, strict=True)])
        low, high = estimate.ci95
        print(
            f"{phase}: sandboxed {geometric_mean(ours):.2f} tok/s, plain"
            f" {geometric_mean(control):.2f}; ratio {low:.3f} to {high:.3f}"
        )
        met.append(at_least(f"{phase}, sandboxed over plain", estimate.ratio, 0.98))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
