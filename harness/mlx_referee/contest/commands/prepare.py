"""`referee prepare`: the goldens, the questions and a time estimate, on the official runner."""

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
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, read_challenge_to_run
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import machine_lock
from mlx_referee.storage.runner_files import add_to_summary


@dataclass(frozen=True)
class Prepared:
    """Paragraphs for the organiser: one on what was made, and any on what the baseline showed."""

    made: str
    findings: list[str]


def prepare(source: Path, location: str | None, progress: Progress) -> None:
    prepared = record_all(source, location, progress)
    last_step = "Commit challenge.toml and the files in public/."
    report = "\n\n".join([prepared.made, *prepared.findings, last_step])
    progress.note(report)
    add_to_summary(report)


def record_all(source: Path, location: str | None, progress: Progress) -> Prepared:
    """Record all that a challenge needs.

    The model is verified once, and loaded once in float32 and then once in its own type.
    """
    challenge = read_challenge_to_run(source)
    track = track_of(challenge)
    inputs = golden.read_inputs(challenge, source, RecordOptions())
    deferred = private.stored_sources(challenge, location) if location else None
    plan = track.plan_hidden(challenge, deferred.by_name, None) if deferred else None
    with (
        machine_lock(progress),
        baseline_context(challenge, source, progress) as fresh,
        keeping_loaded(fresh) as (context, kept),
    ):
        update_settings(source, model={"sha256": context.model_sha256})
        if location and deferred and plan:
            store = private.reachable_store(location, source)
            # Both goldens come before any questions, which need the model in its own type.
            recorded = golden.record(context, source, replace(inputs, questions=()))
            bundle = private.record(context, source, store, sources=deferred, plan=plan)
            if inputs.questions:
                golden.record(context, source, inputs, golden=recorded)
            public = track.read_golden(source / PUBLIC_GOLDEN)
            questions = bundle.questions
            about_bundle = "A new hidden bundle is stored and pinned."
        else:
            recorded = golden.record(context, source, inputs)
            data = read_public_data(challenge, source)
            public = data.golden
            questions = data.questions
            about_bundle = "No hidden texts are stored, so no bundle was made."
        findings = track.survey(
            context, public, questions, clock=lambda: monotonic() + kept.saved_seconds
        )
    subject = "golden is" if recorded else "questions are"
    made = f"The public {subject} now from this machine ({context.machine.device}). {about_bundle}"
    return Prepared(made=made, findings=findings)
