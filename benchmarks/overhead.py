"""Tokens a second through the sandbox and protocol, against the same runtime in a plain loop.

A shared machine drifts by far more than 2%, so the two take turns: a prefill chunk or eight decoded
tokens at a time, with the idle one stopped. The worker is frozen after every token, as in a run.
"""

import json
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from statistics import geometric_mean

from benchmarks.bench import PLAIN, ROOT, at_least, converted, dense_context, like_a_worker
from mlx_referee.contest.tracks.track import RunContext
from mlx_referee.formats.golden import Golden
from mlx_referee.measure.runtime import Turn, load_runtime, turns_of
from mlx_referee.stats import paired_estimate

PAIRS = 8
BLOCK_TOKENS = 8
Runner = Callable[[Sequence[Turn]], float]


@contextmanager
def plain(context: RunContext) -> Iterator[Runner]:
    command = [*PLAIN, "loop", str(context.baseline.code), str(context.baseline.weights)]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT, env=like_a_worker(context)
    ) as process:

        def run(turns: Sequence[Turn]) -> float:
            assert process.stdout is not None
            process.send_signal(signal.SIGCONT)
            print(json.dumps([asdict(turn) for turn in turns]), file=process.stdin, flush=True)
            seconds = float(process.stdout.readline())
            process.send_signal(signal.SIGSTOP)
            return seconds

        try:
            yield run
        finally:
            process.kill()


@contextmanager
def sandboxed(context: RunContext) -> Iterator[Runner]:
    with load_runtime(context, context.baseline) as runtime:
        runtime.freeze_between_turns()

        def run(turns: Sequence[Turn]) -> float:
            before = 0.0 if turns[0].begins else runtime.elapsed
            for turn in turns:
                runtime.take(turn)
            return runtime.elapsed - before

        yield run


def one_pair(context: RunContext, golden: Golden, number: int) -> dict[tuple[str, str], float]:
    """Tokens a second by side and phase: four prefills of 512 tokens, and 256 tokens out."""
    chunk, last = context.challenge.workload.chunk_tokens, golden.cases[0]
    prefills = [t for case in golden.cases[::-1] for t in turns_of(case.prompt_tokens, (), chunk)]
    decode = turns_of((), last.fed_tokens, chunk)
    blocks = [[turn] for turn in prefills]
    blocks += [decode[n : n + BLOCK_TOKENS] for n in range(0, len(decode), BLOCK_TOKENS)]
    totals: dict[tuple[str, str], list[float]] = {}
    with ExitStack() as stack:
        sides = []
        for start in [plain, sandboxed][:: -1 if number % 2 else 1]:
            run = stack.enter_context(start(context))
            run(turns_of(last.prompt_tokens[::-1], last.prompt_tokens[:4], chunk))
            sides.append((start.__name__, run))
        for index, block in enumerate(blocks):
            for name, run in sides[:: -1 if index % 2 else 1]:
                total = totals.setdefault(
                    (name, "prefill" if block[0].prefill else "decode"), [0, 0]
                )
                total[0] += sum(len(turn.tokens) for turn in block)
                total[1] += run(block)
    return {key: tokens / seconds for key, (tokens, seconds) in totals.items()}


def main() -> bool:
    with dense_context() as (context, golden), converted(context) as model:
        pairs = [one_pair(context, golden, number) for number in range(PAIRS)]
        command = [*PLAIN, "mlx_lm", "--model", model, "-p", "512", "-g", "256", "-n", "3"]
        theirs = subprocess.run(
            command,
            cwd=ROOT,
            capture_output=True,
            text=True,
            check=True,
            env=like_a_worker(context),
        )
    met = []
    for phase in ("prefill", "decode"):
        ours, control = ([pair[side, phase] for pair in pairs] for side in ("sandboxed", "plain"))
        estimate = paired_estimate([a / b for a, b in zip(ours, control, strict=True)])
        low, high = estimate.ci95
        print(
            f"{phase}: sandboxed {geometric_mean(ours):.2f} tok/s, plain"
            f" {geometric_mean(control):.2f}; ratio {low:.3f} to {high:.3f}"
        )
        met.append(at_least(f"{phase}, sandboxed over plain", estimate.ratio, 0.98))
    print("mlx_lm.benchmark", theirs.stdout.splitlines()[-1])
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
