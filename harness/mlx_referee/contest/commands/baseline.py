"""A challenge's baseline, ready to run, for the tools that record or study what it does."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlx_referee.contest.checkpoint import challenge_checkpoint
from mlx_referee.contest.jobs.context import prepare_context, snapshot_baseline
from mlx_referee.contest.jobs.folder import open_run_folder
from mlx_referee.contest.jobs.transform import transform_side
from mlx_referee.contest.snapshot import snapshot_code
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.text import neutralise
from mlx_referee.measure.engine import Engine
from mlx_referee.models.checkpoints import Checkpoint
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import temporary_folder


@contextmanager
def baseline_context(
    challenge: Challenge, source: Path, progress: Progress, checkpoint: Checkpoint | None = None
) -> Iterator[RunContext]:
    """Prepare the baseline. It is the organiser's own input, so its failure is a usage error."""
    checkpoint = checkpoint or challenge_checkpoint(challenge.model, source, progress)
    with open_run_folder(None) as folder:
        folder.reset()
        snapshot_baseline(challenge, source, folder)
        try:
            places = {"the challenge": source}
            context = prepare_context(challenge, checkpoint, folder, progress, places)
            transform_side(context, context.baseline)
            yield context
        except RunError as error:
            if error.code is not Code.BASELINE_FAILED:
                raise
            raise UsageError(
                "The baseline cannot run this model. Check that mlx-lm loads it, and check"
                f" baseline/ and [limits].\n{neutralise(error.detail)}"
            ) from None


@contextmanager
def variant(context: RunContext, code: Path) -> Iterator[Engine]:
    """Prepare `code` as a candidate, with weights of its own."""
    with temporary_folder() as folder:
        engine = Engine("candidate", code=folder / "submission", weights=folder / "weights")
        snapshot_code(context.challenge, code, engine.code)
        transform_side(context, engine)
        yield engine
