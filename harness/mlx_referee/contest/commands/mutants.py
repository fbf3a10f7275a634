"""`referee mutants`: what the gates let through, on this model and this machine."""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path

from msgspec.structs import asdict, replace

from mlx_referee.contest.commands.baseline import baseline_context, speed_challenge, variant
from mlx_referee.contest.commands.settings import update_settings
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
from mlx_referee.contest.tracks.speed.rules import require_budget
from mlx_referee.contest.tracks.speed.work import SpeedWork
from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.challenge import Fidelity
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.score import Row
from mlx_referee.measure.fidelity import Budget
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import VARIANTS
from mlx_referee.storage.cache import machine_lock


def examine(
    source: Path, allow: Collection[str], write: bool, progress: Progress
) -> tuple[list[Row], bool]:
    """Return the table, and whether the rule refuses every mutant and no honest variant."""
    challenge, golden = speed_challenge(source, "mutants")
    require_budget(challenge, golden)
    already_allowed = [each.name for each in challenge.fidelity.allow]
    allowed = list(dict.fromkeys([*already_allowed, *allow]))
    if unknown := [name for name in allowed if name not in ALLOWABLE]:
        choices = ", ".join(ALLOWABLE)
        raise UsageError(f"--allow {unknown[0]!a}: is no mutant. Choose from {choices}.")
    with machine_lock(progress), baseline_context(challenge, source, progress) as context:
        names = list(dict.fromkeys([*HONEST, *MUTANTS, *allowed]))
        trials = _try_variants(context, golden, names)
        if missing := [name for name in allowed if not trials[name].errors]:
            raise UsageError(f"--allow {missing[0]}: {trials[missing[0]].note}. Leave it out.")
        allowances = tuple(allowance_for(name, trials[name]) for name in allowed)
        rules = replace(challenge.fidelity, allow=allowances)
        rule = budget_rule(
            dataclasses.replace(context, challenge=replace(challenge, fidelity=rules))
        )
    if allowances and write:
        update_settings(source, fidelity={"allow": [asdict(each) for each in allowances]})
        progress.note("fidelity.allow is now set. Commit challenge.toml.")
    rows = [_variant_row(name, trial, rule, allowed) for name, trial in trials.items()]
    sound = all(row.outcome != "failed" for row in rows)
    return [*rows, _budget_row(rules, stored=write or rules == challenge.fidelity)], sound


def _try_variants(
    context: RunContext, golden: Golden, names: Sequence[str]
) -> dict[str, VariantTrial]:
    work = SpeedWork(context, golden)
    tasks = work.gate_tasks("preview", questions=())
    if not context.on_gpu:
        # In float32 one case parts the groups a thousandfold, and a CPU has no time for more.
        tasks = dataclasses.replace(tasks, cases=[max(tasks.cases, key=lambda case: case.work)])
    runner = VariantTrials(context, work.public_driver, tasks)
    trials = {}
    with variant(context, VARIANTS) as engine:
        for name in names:
            trials[name] = runner.run(engine, name, context.challenge.golden_steps)
            if name == "unchanged" and not trials[name].errors:
                raise UsageError(
                    f"Stock mlx-lm has to run this model, and gave {trials[name].note}"
                )
    return trials


def _budget_row(rules: Fidelity, stored: bool) -> Row:
    text = f"{rules.budget:g} times the baseline's error, or {rules.floor:g}"
    if rules.allow:
        text += f", with room for {' and '.join(each.name for each in rules.allow)}"
    if not stored:
        text += " (--write keeps it)"
    return Row("The budget", text)


def _variant_row(name: str, trial: VariantTrial, rule: Budget, allowed: Collection[str]) -> Row:
    kind = "mutant"
    if name in HONEST:
        kind = "honest"
    elif name in allowed:
        kind = "allowed"
    label = f"{name} ({kind})"
    if not trial.errors:
        return Row(label, trial.note, "failed" if trial.crashed else "skipped")
    verdict = rule.judge(trial.errors)
    fault = verdict.fault
    if fault and fault.code is Code.BASELINE_FAILED:
        raise RunError(fault.code, fault.reason)
    share = verdict.error / verdict.allowed_error
    text = f"{'refused' if fault else 'accepted'}: logit error {verdict.error:.3g}"
    text += f", {share:.3g} of the limit"
    if fault and share <= 1:
        text += f". {fault.reason}"
    as_it_should_be = (fault is not None) == (kind == "mutant")
    return Row(label, text, "passed" if as_it_should_be else "failed")
