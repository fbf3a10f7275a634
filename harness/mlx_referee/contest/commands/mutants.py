"""`referee mutants`: what the gates let through, on this model and this machine."""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path

from msgspec.structs import asdict, replace

from mlx_referee.contest.commands.baseline import baseline_context, variant
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.data import read_public_data
from mlx_referee.contest.tracks import timed_track
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.mutants import (
    ALLOWABLE,
    HONEST,
    MUTANTS,
    VariantTrial,
    VariantTrials,
    allowance_for,
)
from mlx_referee.contest.tracks.runtimes.rules import budget_rule
from mlx_referee.contest.tracks.runtimes.work import TrackWork
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import Allowance, Fidelity, read_challenge_to_run
from mlx_referee.formats.score import Row
from mlx_referee.measure.fidelity import Budget
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import VARIANTS
from mlx_referee.storage.cache import machine_lock


def examine(
    source: Path, allow: Collection[str], write: bool, progress: Progress
) -> tuple[list[Row], bool]:
    """Return the table, and whether the rule refuses every mutant and no honest variant."""
    challenge = read_challenge_to_run(source)
    track = timed_track(challenge, "mutants")
    public = read_public_data(challenge, source).golden
    track.require_current(challenge, public)
    already_allowed = [each.name for each in challenge.fidelity.allow]
    allowed = list(dict.fromkeys([*already_allowed, *allow]))
    if unknown := [name for name in allowed if name not in ALLOWABLE]:
        choices = ", ".join(ALLOWABLE)
        raise UsageError(f"--allow {unknown[0]!a}: is no mutant. Choose from {choices}.")
    with machine_lock(progress), baseline_context(challenge, source, progress) as context:
        names = list(dict.fromkeys([*HONEST, *MUTANTS, *allowed]))
        work = track.work(context, public)
        with work.reference_at_hand():
            trials = _try_variants(context, work, names)
        if missing := [name for name in allowed if not trials[name].errors]:
            raise UsageError(f"--allow {missing[0]}: {trials[missing[0]].note}. Leave it out.")
        allowances = tuple(_allowance(work, name, trials[name]) for name in allowed)
        rules = replace(challenge.fidelity, allow=allowances)
        rule = budget_rule(
            dataclasses.replace(context, challenge=replace(challenge, fidelity=rules))
        )
        rows = [_variant_row(work, name, trial, rule, allowed) for name, trial in trials.items()]
    if allowances and write:
        update_settings(source, fidelity={"allow": [asdict(each) for each in allowances]})
        progress.note("fidelity.allow is now set. Commit challenge.toml.")
    sound = all(row.outcome != "failed" for row in rows)
    return [*rows, _budget_row(rules, stored=write or rules == challenge.fidelity)], sound


def _try_variants(
    context: RunContext, work: TrackWork, names: Sequence[str]
) -> dict[str, VariantTrial]:
    tasks = work.variant_tasks()
    runner = VariantTrials(context, work.public_driver, tasks.gate)
    trials = {}
    with variant(context, VARIANTS) as engine:
        for name in names:
            trials[name] = runner.run(engine, name, tasks.longest_reply)
            if name == "unchanged" and not trials[name].errors:
                raise UsageError(
                    f"Stock mlx-lm has to run this model, and gave {trials[name].note}"
                )
    return trials


def _allowance(work: TrackWork, name: str, trial: VariantTrial) -> Allowance:
    return allowance_for(name, trial.errors, work.judged_parts(trial.errors))


def _budget_row(rules: Fidelity, stored: bool) -> Row:
    text = f"{rules.budget:g} times the baseline's error, or {rules.floor:g}"
    if rules.allow:
        text += f", with room for {' and '.join(each.name for each in rules.allow)}"
    if not stored:
        text += " (--write keeps it)"
    return Row("The budget", text)


def _variant_row(
    work: TrackWork, name: str, trial: VariantTrial, rule: Budget, allowed: Collection[str]
) -> Row:
    kind = "mutant"
    if name in HONEST:
        kind = "honest"
    elif name in allowed:
        kind = "allowed"
    label = f"{name} ({kind})"
    if not trial.errors:
        return Row(label, trial.note, "failed" if trial.crashed else "skipped")
    # Only a faulty baseline needs a diagnosis, and the first variant shows that.
    verdict = work.public_driver.judge(rule, trial.errors, hidden=name != "unchanged").verdict
    fault = verdict.fault
    share = verdict.error / verdict.allowed_error
    text = f"{'refused' if fault else 'accepted'}: logit error {verdict.error:.3g}"
    text += f", {share:.3g} of the limit"
    if fault and share <= 1:
        text += f". {fault.reason}"
    as_it_should_be = (fault is not None) == (kind == "mutant")
    return Row(label, text, "passed" if as_it_should_be else "failed")
