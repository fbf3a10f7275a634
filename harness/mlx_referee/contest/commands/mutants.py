"""`referee mutants`: what the gates let through, on this model and this machine."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from msgspec.structs import asdict, replace

from mlx_referee.contest.commands.baseline import baseline_context, speed_challenge, variant
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.rules import tolerance_key
from mlx_referee.contest.tracks.speed.mutants import (
    ALLOWABLE,
    HONEST,
    MUTANTS,
    Trial,
    allowance_for,
    between,
    try_variant,
)
from mlx_referee.contest.tracks.speed.rules import fidelity_rule
from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.challenge import Fidelity
from mlx_referee.formats.golden import Case, Golden
from mlx_referee.formats.score import Row
from mlx_referee.measure.fidelity import Verdict
from mlx_referee.measure.gate import Requests, answer, work_of
from mlx_referee.measure.lengths import draw_scripts
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import VARIANTS
from mlx_referee.storage.cache import machine_lock


def examine(
    source: Path, allow: Collection[str], write: bool, progress: Progress
) -> tuple[list[Row], bool]:
    """Return the table, and whether the rule refuses every mutant and no honest variant."""
    challenge, golden = speed_challenge(source, "mutants")
    allowed = list(dict.fromkeys([*(each.name for each in challenge.fidelity.allow), *allow]))
    if unknown := [name for name in allowed if name not in ALLOWABLE]:
        choices = ", ".join(ALLOWABLE)
        raise UsageError(f"--allow {unknown[0]!a}: is no mutant. Choose from {choices}.")
    with machine_lock(progress), baseline_context(challenge, source, progress) as context:
        # In float32 one case parts the groups a thousandfold, and a CPU has no time for more.
        longest = max(golden.cases, key=lambda case: len(case.steps))
        cases = [longest] if context.machine.device == "cpu" else golden.cases
        names = list(dict.fromkeys([*HONEST, *MUTANTS, *allowed]))
        trials = try_variants(context, golden, cases, names)
        if missing := [name for name in allowed if not trials[name].compared]:
            raise UsageError(f"--allow {missing[0]}: {trials[missing[0]].note}. Leave it out.")
        fit = _fit_budget if challenge.fidelity.rule == "budget" else _fit_tolerance
        rules, summary = fit(context, golden, trials, allowed, source if write else None)
        judged = dataclasses.replace(context, challenge=replace(challenge, fidelity=rules))
        rule = fidelity_rule(judged, golden)
    rows = [
        _row(name, trial, rule.judge(trial.compared) if trial.compared else None, allowed)
        for name, trial in trials.items()
    ]
    return [*rows, summary], all(row.outcome != "failed" for row in rows)


def try_variants(
    context: RunContext, golden: Golden, cases: Sequence[Case], names: Sequence[str]
) -> dict[str, Trial]:
    requests: Requests = [*cases, *draw_scripts(context, golden.cases)]
    seed = fidelity_rule(context, golden).seed
    context.progress.stage("Running the baseline", work_of(context, requests))
    trusted, trials = answer(context, context.baseline, requests, seed), {}
    with variant(context, VARIANTS) as engine:
        for name in names:
            trials[name] = try_variant(context, engine, name, requests, trusted, seed)
            if name == "unchanged" and not trials[name].compared:
                raise UsageError(
                    f"Stock mlx-lm has to run this model, and gave {trials[name].note}"
                )
    return trials


def _fit_budget(
    context: RunContext,
    golden: Golden,
    trials: Mapping[str, Trial],
    allowed: Sequence[str],
    write_to: Path | None,
) -> tuple[Fidelity, Row]:
    allow = tuple(allowance_for(name, trials[name]) for name in allowed)
    rules = replace(context.challenge.fidelity, allow=allow)
    text = f"{rules.budget:g} times the baseline's error, or {rules.floor:g}"
    if allow and write_to:
        update_settings(write_to, fidelity={"allow": [asdict(each) for each in allow]})
        context.progress.note("fidelity.allow is now set. Commit challenge.toml.")
    if allow:
        text += f", with room for {' and '.join(allowed)}"
        text += (
            "" if write_to or allow == context.challenge.fidelity.allow else " (--write keeps it)"
        )
    return rules, Row("The budget", text)


def _fit_tolerance(
    context: RunContext,
    golden: Golden,
    trials: Mapping[str, Trial],
    allowed: Sequence[str],
    write_to: Path | None,
) -> tuple[Fidelity, Row]:
    rules, rule = context.challenge.fidelity, fidelity_rule(context, golden)
    key = tolerance_key(golden.device, context.machine.device)
    errors = {name: rule.judge(t.compared).error for name, t in trials.items() if t.compared}
    honest = [errors.pop(name) for name in (*HONEST, *allowed) if name in errors]
    best = between(honest, list(errors.values()))
    if write_to and best is not None:
        update_settings(write_to, fidelity={key: best})
        rules = replace(rules, **{key: best})
        context.progress.note(f"fidelity.{key} is now {best:g}. Commit challenge.toml.")
    advice = f"{best:g} lies midway between the groups" if best else "none parts the groups"
    return rules, Row(f"fidelity.{key}", f"{getattr(rules, key):g}; {advice}")


def _row(name: str, trial: Trial, verdict: Verdict | None, allowed: Collection[str]) -> Row:
    kind = "honest" if name in HONEST else "allowed" if name in allowed else "mutant"
    if verdict is None:
        return Row(f"{name} ({kind})", trial.note, "failed" if trial.crashed else "skipped")
    if verdict.fault and verdict.fault.code is Code.BASELINE_FAILED:
        raise RunError(verdict.fault.code, verdict.fault.reason)
    accepted, share = verdict.fault is None, verdict.error / verdict.allowed_error
    text = f"{'accepted' if accepted else 'refused'}: logit error {verdict.error:.3g}"
    text += f", {share:.3g} of the limit"
    if verdict.fault and share <= 1:
        text += f". {verdict.fault.reason}"
    return Row(f"{name} ({kind})", text, "passed" if accepted == (kind != "mutant") else "failed")
