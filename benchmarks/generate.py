"""The generate track on the real model. Name one measurement: same, speculation or overhead.

same: an official-size run of unchanged code, and the share of it that the replay takes.
speculation: prompt lookup as the referee times it, and as one process does.
overhead: the baseline through the sandbox, against mlx_lm.benchmark, in alternating stints.
"""

import json
import random
import select
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from pydoc_data.topics import topics
from statistics import geometric_mean
from time import monotonic

from benchmarks.bench import PLAIN, ROOT, at_least, at_most, converted, like_a_worker, plain
from mlx_referee.contest.commands import private
from mlx_referee.contest.commands.baseline import baseline_context, variant
from mlx_referee.contest.jobs.options import RunOptions
from mlx_referee.contest.jobs.pipeline import JOBS, run_jobs
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.generate.corpus import read_corpus
from mlx_referee.contest.tracks.runtimes.rules import budget_rule, choose_schedule
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, read_challenge
from mlx_referee.measure.drivers.shared_noise.driver import (
    Generator,
    converse,
    give_noise,
    time_generation,
)
from mlx_referee.measure.drivers.shared_noise.prompts import (
    Exchange,
    Prompt,
    draw_programme,
    tokenize_corpora,
    vocabulary_of,
)
from mlx_referee.measure.drivers.shared_noise.replay import check_replay, replay
from mlx_referee.measure.pairing import Pairing, alternating, open_pairing
from mlx_referee.measure.runtime import LoadedRuntime
from mlx_referee.measure.speedups import scenario_speedups
from mlx_referee.progress import Progress
from mlx_referee.stats import paired_estimate
from mlx_referee.storage.bundled import EXAMPLES
from mlx_referee.storage.trees import copy_files, list_files

EXAMPLE = EXAMPLES / "generate"


class Stopwatch(Progress):
    """Adds up the time of each stage, by its first word."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._stage, self._since = "Starting", monotonic()

    def stage(self, title: str, total: float | None = None) -> None:
        self.seconds[self._stage] += monotonic() - self._since
        self._stage, self._since = title.split(maxsplit=1)[0], monotonic()


def same() -> bool:
    """The hidden texts are the mixture example's and Python's help, which this example lacks."""
    with tempfile.TemporaryDirectory() as folder:
        source, store, watch = Path(folder, "contest"), f"{folder}/store", Stopwatch()
        copy_files(EXAMPLE, list_files(EXAMPLE, 1e9), source)
        (python := Path(folder, "python.txt")).write_text("\n".join(topics.values()), "utf-8")
        texts = [EXAMPLES / "moe/public/texts", python]
        private.build(source, store, private.read_sources(source, texts, None), None, Progress())
        score = run_jobs(JOBS, RunOptions(source, private=store, out=source / "results"), watch)
    watch.stage("End")
    for row in track_of(score).summarise(score):
        print(f"{row.name}: {row.result}")
    print({stage: round(seconds) for stage, seconds in watch.seconds.items()}, score.failure)
    if score.score is None or score.score_ci95 is None:
        return False
    replaying = watch.seconds.pop("Replaying")
    return all(
        [
            at_most("Distance from 1", abs(score.score - 1), 0.01),
            at_most("Half-width", (score.score_ci95[1] - score.score_ci95[0]) / 2, 0.01),
            at_most("Replay over the rest", replaying / sum(watch.seconds.values()), 0.2),
        ]
    )


@contextmanager
def example_context() -> Iterator[RunContext]:
    with baseline_context(read_challenge(EXAMPLE), EXAMPLE, Progress()) as context:
        print(context.machine.processor, context.machine.cores, "cores,", context.machine.backend)
        yield context


def speculation(sessions: int = 6) -> bool:
    """Both ways time the very same requests, so the drafter's luck is the same."""
    with (
        example_context() as context,
        variant(context, ROOT / "fixtures/submissions/prompt-lookup") as lookup,
    ):
        (material,) = tokenize_corpora(context, read_corpus(EXAMPLE / PUBLIC_GOLDEN))
        edit = [each for each in context.challenge.scenario if each.name == "edit"]
        programmes = {index: draw_programme(edit, material) for index in range(sessions)}
        schedule = choose_schedule(context.challenge, context.machine)
        stint = context.stint_seconds
        timed, texts = time_generation(
            context, context.baseline, lookup, programmes, schedule, stint
        )
        pairs = replay(context, context.baseline, texts)
        assert check_replay(context, budget_rule(context), pairs, hidden=False)[1] is None
        orders = [
            [each.seed, [x.turns[0][0].order([]) for x in (*each.warm_up, *each.timed)]]
            for each in programmes.values()
        ]
        command = [
            *PLAIN,
            "generate",
            str(lookup.code),
            str(lookup.weights),
            str(vocabulary_of(context)),
        ]
        output = subprocess.check_output(
            command, input=json.dumps(orders), text=True, cwd=ROOT, env=like_a_worker(context)
        )
    found, alone = scenario_speedups(timed, {"edit": 1}).score, paired_estimate(json.loads(output))
    print(f"Referee: {found}\nOne process: {alone}")
    print(
        "Same texts:", all(p["baseline"].written.ids == p["candidate"].written.ids for p in pairs)
    )
    return all(
        [
            at_least("Low end of the speedup", found.ci95[0], 1),
            at_most("Distance between the two", abs(found.ratio / alone.ratio - 1), 0.02),
        ]
    )


def overhead(pairs: int = 6) -> bool:
    """Each pair of processes is fresh, since one process can be a little faster for life."""
    met = []
    with (
        example_context() as context,
        converted(context) as model,
        open_pairing(context) as pairing,
    ):
        longer = 1 if context.device == "cpu" else 4
        for streams, tokens in ((1, 64 * longer), (4, 32 * longer)):
            ratios = []
            for _ in range(pairs):
                trials = _against_mlx_lm(context, pairing, model, streams, tokens)
                ratios.append(geometric_mean(trials))
                print(f"One pair: {ratios[-1]:.3f}", flush=True)
            estimate = paired_estimate(ratios)
            print(f"{streams} at once: {estimate.ci95[0]:.3f} to {estimate.ci95[1]:.3f}")
            met.append(at_least("Sandboxed over mlx_lm.benchmark", estimate.ratio, 0.97))
    return all(met)


def _against_mlx_lm(
    context: RunContext, pairing: Pairing, model: str, streams: int, tokens: int, trials: int = 2
) -> Iterator[float]:
    """Yield each trial's ratio. Prompts are 64 random tokens, and both are timed from outside."""
    size, stint = vocabulary_of(context), context.stint_seconds
    sizes = ["-p", "64", "-g", str(tokens), "-b", str(streams), "-n", str(trials)]

    def exchange() -> Exchange:
        draws = [
            (random.sample(range(size), 64), random.sample(range(size), tokens))
            for _ in range(streams)
        ]
        return Exchange("", [[Prompt(prompt, 0.8, offsets) for prompt, offsets in draws]])

    def warm_up(runtime: LoadedRuntime) -> Generator:
        give_noise(context, runtime, "")
        converse([side := Generator(runtime, size)], [exchange()])
        return side

    def await_warm_up() -> None:
        assert theirs.stdout is not None
        while not (line := theirs.stdout.readline()).startswith(b"Timing"):
            assert line, "mlx_lm.benchmark ended early"
        theirs.send_signal(signal.SIGSTOP)

    with (
        ThreadPoolExecutor(1) as pool,
        plain(context, "mlx_lm", "--model", model, *sizes) as theirs,
    ):
        ready = pool.submit(await_warm_up)

        def prime(runtime: LoadedRuntime) -> None:
            warm_up(runtime)
            ready.result()

        with pairing.loaded([context.baseline], "", prime) as (runtime,):
            ready.result()
            ours = warm_up(runtime)
            for _ in range(trials):
                ours.begin(exchange(), 0)
                yield _one_trial(ours, theirs, stint) / runtime.elapsed


def _one_trial(ours: Generator, theirs: "subprocess.Popen[bytes]", stint: float) -> float:
    """Let both work in turns until each has finished. Return mlx_lm.benchmark's seconds."""
    assert theirs.stdout is not None
    seconds, busy, turns = 0.0, True, chain.from_iterable(alternating([True, False]))
    while busy or ours.busy:
        if next(turns):
            if ours.busy:
                ours.work(stint)
        elif busy:
            began = monotonic()
            theirs.send_signal(signal.SIGCONT)
            if select.select([theirs.stdout], [], [], stint)[0]:
                busy = not theirs.stdout.readline().startswith(b"Trial")
            theirs.send_signal(signal.SIGSTOP)
            seconds += monotonic() - began
    ours.finish()
    return seconds


if __name__ == "__main__":
    sys.exit(not {"same": same, "speculation": speculation, "overhead": overhead}[sys.argv[1]]())
