"""`referee prepare`: the goldens, the tolerance and a time estimate, on the official runner."""

import math
from pathlib import Path

from mlx_referee.commands import golden, private
from mlx_referee.commands.baseline import baseline_arena
from mlx_referee.commands.settings import update_settings
from mlx_referee.formats.challenge import Fidelity, read_challenge
from mlx_referee.jobs.public_data import read_public_data
from mlx_referee.progress import Progress
from mlx_referee.services.models import get_checkpoint
from mlx_referee.stats import significant
from mlx_referee.storage.machine_lock import machine_lock
from mlx_referee.storage.runner_files import add_to_summary
from mlx_referee.tracks.speed.survey import survey

HEADROOM = 4
"""The tolerance is at least this many times the baseline's own rounding."""


def prepare(source: Path, location: str | None, progress: Progress) -> None:
    challenge = read_challenge(source)
    pending = private.stored_sources(challenge, location) if location else None
    with machine_lock(progress):
        golden.make(source, progress)
        public = read_public_data(challenge, source)
        checkpoint = get_checkpoint(challenge.model, source, progress)
        with baseline_arena(challenge, source, checkpoint, progress) as arena:
            found, device = survey(arena, public.golden), arena.machine.device

        key = "tolerance" if device == "cpu" else "gpu_tolerance"
        tolerance = significant(max(HEADROOM * found.logit_error, Fidelity().tolerance), 2)
        if device != "cpu" and found.logit_error == 0:
            tolerance = challenge.fidelity.gpu_tolerance  # this GPU showed no rounding to go by
        update_settings(source, model={"sha256": checkpoint.sha256}, fidelity={key: tolerance})
        questions, hidden = public.questions, "No hidden texts are stored, so no bundle was made."
        if location and pending:
            questions = private.build(source, location, pending, None, progress).questions
            hidden = "A new hidden bundle is stored and pinned."

    minutes = math.ceil(found.official_seconds(challenge, public.golden, questions) / 60)
    report = (
        f"The public golden is now from this machine ({device}). {hidden}\n\n"
        f"Another chunking moved a top logit by up to {found.logit_error:.2g}, so fidelity.{key} is"
        f" {tolerance:g}.\n\nAn official run should take about {minutes} min, at"
        f" {1 / found.prefill_seconds_per_token:,.0f} prefill and"
        f" {1 / found.decode_seconds_per_token:,.1f} decode tokens a second.\n\n"
        "Commit challenge.toml and the files in public/."
    )
    progress.note(report)
    add_to_summary(report)
