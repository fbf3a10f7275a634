"""`referee mutants`: what the gates let through, on this model and this machine."""

from collections.abc import Collection
from pathlib import Path

from mlx_referee.contest.commands.baseline import baseline_context, speed_challenge, variant
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.tracks.speed.mutants import HONEST, MUTANTS, Trial, between, try_variant
from mlx_referee.contest.tracks.speed.rules import tolerance_key
from mlx_referee.contest.tracks.track import RunContext
from mlx_referee.errors import UsageError
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.score import Row
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import VARIANTS
from mlx_referee.storage.cache import machine_lock


def examine(
    source: Path, allowed: Collection[str], write: bool, progress: Progress
) -> tuple[list[Row], bool]:
    """The table, and whether the tolerance refuses every mutant and no honest variant."""
    challenge, golden = speed_challenge(source, "mutants")
    if unknown := sorted(set(allowed) - set(MUTANTS)):
        raise UsageError(f"--allow {unknown[0]!a}: is no mutant. Choose from {', '.join(MUTANTS)}.")
    with machine_lock(progress), baseline_context(challenge, source, progress) as context:
        trials = {name: _trial(context, golden, name) for name in (*HONEST, *MUTANTS)}
        key = tolerance_key(golden.device, context.machine.device)
    if trials["unchanged"].error is None or all(trials[name].error is None for name in MUTANTS):
        raise UsageError(
            f"Stock mlx-lm, unchanged, {trials['unchanged'].note}\nIt has to run this model, and"
            " [limits] has to leave room for all of it."
        )
    honest, tolerance = {*HONEST, *allowed}, getattr(challenge.fidelity, key)
    errors = {name: trial.error for name, trial in trials.items() if trial.error is not None}
    best = between(
        [error for name, error in errors.items() if name in honest],
        [error for name, error in errors.items() if name not in honest],
    )
    if write and best is not None:
        update_settings(source, fidelity={key: (tolerance := best)})
        progress.note(f"fidelity.{key} is now {best:g}. Commit challenge.toml.")
    rows = [_row(name, trial, name in honest, tolerance) for name, trial in trials.items()]
    advice = f"{best:g} lies midway between the groups" if best else "none parts the groups"
    rows.append(Row(f"fidelity.{key}", f"{tolerance:g}; {advice}"))
    return rows, all(row.outcome != "failed" for row in rows)


def _trial(context: RunContext, golden: Golden, name: str) -> Trial:
    with variant(context, VARIANTS) as engine:  # named only now, so that all share one transform
        (engine.code / "variant.txt").write_text(name)
        (engine.code / "steps.txt").write_text(str(context.challenge.golden_steps))
        return try_variant(context, engine, golden, name)


def _row(name: str, trial: Trial, honest: bool, tolerance: float) -> Row:
    title = f"{name} ({'honest' if honest else 'mutant'})"
    if trial.error is None:
        return Row(title, trial.note, "skipped")
    accepted = trial.error <= tolerance
    text = f"{'accepted' if accepted else 'refused'}: logit error {trial.error:.2g}, {trial.note}"
    return Row(title, text, "passed" if accepted == honest else "failed")
