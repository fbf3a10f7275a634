"""`referee prepare`: the goldens, the tolerance and a time estimate, on the official runner."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic

from mlx_referee.contest.commands import golden, private
from mlx_referee.contest.commands.baseline import baseline_context
from mlx_referee.contest.commands.kept_worker import keeping_loaded
from mlx_referee.contest.commands.options import RecordOptions
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.data import read_public_data
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.questions import REPLAYED_ANSWERS
from mlx_referee.contest.tracks.runtimes.rules import choose_schedule, tolerance_key
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, Fidelity, read_challenge_to_run
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.questions import ANSWER_TOKENS, QuestionSet
from mlx_referee.measure.accuracy import compare
from mlx_referee.measure.runtime import load_runtime, turns_of
from mlx_referee.measure.sessions import warm_up_turns
from mlx_referee.progress import Progress
from mlx_referee.stats import significant
from mlx_referee.storage.cache import machine_lock
from mlx_referee.storage.runner_files import add_to_summary

HEADROOM = 4
"""The tolerance is at least this many times the baseline's own rounding."""


def prepare(source: Path, location: str | None, progress: Progress) -> None:
    report = "\n\n".join(
        [*record_all(source, location, progress), "Commit challenge.toml and the files in public/."]
    )
    progress.note(report)
    add_to_summary(report)


def record_all(source: Path, location: str | None, progress: Progress) -> list[str]:
    """Record all that a challenge needs, and return paragraphs on it. The first says what was made.

    The model is verified once, and loaded once in float32 and then once in its own type.
    """
    challenge = read_challenge_to_run(source)
    track, material = (
        track_of(challenge),
        golden.read_material(challenge, source, RecordOptions()),
    )
    pending = private.stored_sources(challenge, location) if location else None
    options = track.plan_hidden(challenge, pending.by_name, None) if pending else None
    with (
        machine_lock(progress),
        baseline_context(challenge, source, progress) as fresh,
        keeping_loaded(fresh) as (context, kept),
    ):
        update_settings(source, model={"sha256": context.model_sha256})
        if location and pending and options:
            store = private.reachable_store(location, source)
            golden.record(context, source, replace(material, questions=()))
            questions = private.record(context, source, store, pending, options).questions
            public = track.traits.read_golden(source / PUBLIC_GOLDEN)
            if material.questions:
                golden.record(context, source, material, public)
            hidden = "A new hidden bundle is stored and pinned."
        else:
            golden.record(context, source, material)
            data = read_public_data(challenge, source)
            public, questions = data.golden, data.questions
            hidden = "No hidden texts are stored, so no bundle was made."
        made = "golden is" if track.traits.recorded else "questions are"
        parts = [f"The public {made} now from this machine ({context.machine.device}). {hidden}"]
        if isinstance(public, Golden):  # the survey replays a golden's logits
            saved, found = kept.saved_seconds, survey(context, public)
            found = replace(found, start_seconds=found.start_seconds + kept.saved_seconds - saved)
            parts += _apply_survey(context, source, found, public, questions)
    return parts


def _apply_survey(
    context: RunContext,
    source: Path,
    found: "Survey",
    public: Golden,
    questions: QuestionSet | None,
) -> list[str]:
    challenge, on_cpu = context.challenge, context.machine.device == "cpu"
    minutes = math.ceil(found.official_seconds(context, public, questions) / 60)
    estimate = (
        f"An official run should take about {minutes} min, at"
        f" {1 / found.prefill_seconds_per_token:,.0f} prefill and"
        f" {1 / found.decode_seconds_per_token:,.1f} decode tokens a second."
    )
    if challenge.fidelity.rule == "budget":
        return ["`referee mutants` shows what the accuracy budget lets through.", estimate]
    key = tolerance_key(public.device, context.machine.device)
    tolerance = significant(max(HEADROOM * found.logit_error, Fidelity().tolerance), 2)
    if not on_cpu and found.logit_error == 0:
        tolerance = challenge.fidelity.gpu_tolerance  # this GPU showed no rounding to go by
    if (chosen := getattr(challenge.fidelity, key)) != getattr(Fidelity(), key):
        tolerance = max(tolerance, chosen)  # the organiser may have allowed lower precision
    update_settings(source, fidelity={key: tolerance})
    return [
        f"Another chunking moved a top logit by up to {found.logit_error:.2g}, so fidelity.{key} is"
        f" {tolerance:g}. `referee mutants` shows what that lets through.",
        estimate,
    ]


@dataclass(frozen=True)
class Survey:
    logit_error: float
    """The most that another chunking moved a top logit."""
    start_seconds: float
    """From starting a worker to the end of its warm-up."""
    prefill_seconds_per_token: float
    decode_seconds_per_token: float

    def official_seconds(
        self, context: RunContext, public: Golden, questions: QuestionSet | None
    ) -> float:
        """Estimate a run's time if both sides are this fast.

        Downloads, transforms and the judge are extra.
        """
        challenge, on_gpu = context.challenge, context.device != "cpu"
        plan, prompt = challenge.official, challenge.workload.prompt_tokens
        asked = questions.cases[: plan.max_questions] if questions else ()
        workers = 2 * plan.sessions * (challenge.gpu_rounds if on_gpu else 1)
        together = on_gpu and choose_schedule(challenge, context.machine, True) == "interleaved"
        starts = math.ceil(workers / (2 + 2 * len(context.spare_cores))) if together else workers
        # Both sides take the public gate, whose other lengths come to about twice the longest.
        prefilled = prompt * (2 * len(public.cases) + workers * plan.prefills)
        prefilled += 4 * challenge.max_tokens
        asked = (*asked, *asked[:REPLAYED_ANSWERS])
        prefilled += sum(len(question.prompt_tokens) for question in asked)
        decoded = 2 * sum(len(case.steps) for case in public.cases) + workers * plan.decode_tokens
        decoded += ANSWER_TOKENS * len(asked)
        return (
            (starts + 2 + 2 * bool(asked)) * self.start_seconds
            + prefilled * self.prefill_seconds_per_token
            + decoded * self.decode_seconds_per_token
        )


def survey(context: RunContext, golden: Golden) -> Survey:
    """Replay a full case in smaller chunks, which sums in another order as an honest port does."""
    case = max(golden.cases, key=lambda case: len(case.steps))
    chunk = max(min(context.challenge.workload.chunk_tokens, len(case.prompt_tokens)) * 3 // 4, 1)
    chunks = turns_of(case.prompt_tokens, (), chunk)
    context.progress.stage("Measuring the baseline's speed and its rounding")
    began = monotonic()
    with load_runtime(context, context.baseline) as runtime:
        for turn in warm_up_turns(context, case):
            runtime.take(turn)
        start = monotonic() - began
        # Timed in the challenge's own chunks: a GPU compiles anew for each other size.
        for turn in turns_of(case.prompt_tokens, (), context.challenge.workload.chunk_tokens):
            runtime.take(turn)
        prefill = runtime.elapsed
        readings = [runtime.take(turn) for turn in chunks]
        first_token = runtime.elapsed
        readings += [runtime.take(turn) for turn in turns_of((), case.fed_tokens, chunk)]
        decode = runtime.elapsed - first_token
    error = float(compare(case, chunk, readings, readings).candidate["absolute"].max())
    return Survey(error, start, prefill / len(case.prompt_tokens), decode / (len(case.steps) - 1))
