"""The generate track on the real model. Name one measurement: same, speculation or overhead.

same: an official-size run of unchanged code, and the share of it that the replay takes.
speculation: prompt lookup as the referee times it, and as one process does.
overhead: the baseline through the sandbox, against mlx_lm.benchmark, in alternating stints.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from benchmarks.bench import (
    GENERATE,
    PLAIN,
    ROOT,
    Stopwatch,
    at_least,
    at_most,
    converted,
    example_context,
    like_a_worker,
    with_interval,
)
from benchmarks.completions import public_corpus, time_and_keep
from benchmarks.stock import Batch, against_mlx_lm
from mlx_referee.contest.commands import private
from mlx_referee.contest.commands.baseline import variant
from mlx_referee.contest.jobs.options import RunOptions
from mlx_referee.contest.jobs.pipeline import JOBS, run_jobs
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.measure.driver import SessionPlan
from mlx_referee.measure.drivers.shared_noise.driver import SharedNoise
from mlx_referee.measure.drivers.shared_noise.streaming import vocabulary_of
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.scenarios.prompts import draw_session
from mlx_referee.measure.scenarios.turns import Turn
from mlx_referee.measure.speedups import estimate_speedups
from mlx_referee.progress import Progress
from mlx_referee.stats import PairedEstimate, paired_estimate
from mlx_referee.storage.bundled import EXAMPLES
from mlx_referee.storage.trees import copy_files, list_files

PROMPT_LOOKUP = ROOT / "fixtures/submissions/prompt-lookup"
SESSIONS = 6


def same() -> bool:
    """The hidden texts are the mixture example's and Python's help, which this example lacks."""
    watch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        contest = Path(folder, "contest")
        store = f"{folder}/store"
        copy_files(GENERATE, list_files(GENERATE, 1e9), contest)
        python_help = Path(folder, "python.txt")
        python_help.write_text("\n".join(topics.values()), "utf-8")
        texts = [EXAMPLES / "moe/public/texts", python_help]
        sources = private.read_sources(contest, texts, questions=None)
        private.build(contest, store, sources, cases=None, progress=Progress())
        options = RunOptions(challenge=contest, private=store, out=contest / "results")
        score = run_jobs(JOBS, options, watch)
    watch.stop()
    for row in track_of(score).summarise(score):
        print(f"{row.name}: {row.result}")
    for stage in watch.stages:
        print(f"{stage.title}: {stage.seconds:.0f} s")
    if score.score is None or score.score_ci95 is None:
        print(score.failure)
        return False
    low, high = score.score_ci95
    replaying = watch.seconds_in("Replaying")
    met = [
        at_most("Distance from 1", abs(score.score - 1), 0.01),
        at_most("Half-width", (high - low) / 2, 0.01),
        at_most("Replay over the rest", replaying / (watch.seconds_in() - replaying), 0.2),
    ]
    return all(met)


def speculation() -> bool:
    """Both ways time the very same requests, so the drafter's luck is the same."""
    with example_context(GENERATE) as context, variant(context, PROMPT_LOOKUP) as lookup:
        corpus = public_corpus(context)
        edit = [each for each in context.challenge.scenario if each.name == "edit"]
        plans = {index: draw_session(edit, corpus) for index in range(SESSIONS)}
        kept = time_and_keep(context, lookup, plans)
        alone = _speedup_in_one_process(context, lookup, plans.values())
    refereed = estimate_speedups(kept.sessions, {"edit": 1}).overall.estimate
    replies = [each for session in kept.replies for each in session]
    print(f"Referee: {with_interval(refereed)}")
    print(f"One process: {with_interval(alone)}")
    print("Same texts:", all(each.baseline.ids == each.candidate.ids for each in replies))
    low, _ = refereed.ci95
    met = [
        at_least("Low end of the speedup", low, 1),
        at_most("Distance between the two", abs(refereed.ratio / alone.ratio - 1), 0.02),
    ]
    return all(met)


def _speedup_in_one_process(
    context: RunContext, candidate: Engine, plans: Iterable[SessionPlan[Turn]]
) -> PairedEstimate:
    def messages(turns: Sequence[Turn]) -> list[list[dict[str, Any]]]:
        return [[prompt.as_message(history=[]) for prompt in turn.prompts] for turn in turns]

    sessions = [
        {"noise_seed": p.noise_seed, "warm_up": messages(p.warm_up), "tasks": messages(p.tasks)}
        for p in plans
    ]
    arguments = [str(candidate.code), str(candidate.weights), str(vocabulary_of(context))]
    printed = subprocess.check_output(
        [*PLAIN, "generate", *arguments],
        input=json.dumps(sessions),
        text=True,
        cwd=ROOT,
        env=like_a_worker(context),
    )
    return paired_estimate(json.loads(printed))


def overhead() -> bool:
    met = []
    with example_context(GENERATE) as context, converted(context) as model:
        driver = SharedNoise(context, context.reference)
        scale = 4 if context.on_gpu else 1
        single = Batch(streams=1, output_tokens=64 * scale)
        batched = Batch(streams=4, output_tokens=32 * scale)
        for batch in (single, batched):
            estimate = against_mlx_lm(context, driver, context.baseline, model, batch)
            met.append(at_least("Sandboxed over mlx_lm.benchmark", estimate.ratio, 0.97))
    return all(met)


if __name__ == "__main__":
    measurements = {"same": same, "speculation": speculation, "overhead": overhead}
    sys.exit(not measurements[sys.argv[1]]())
