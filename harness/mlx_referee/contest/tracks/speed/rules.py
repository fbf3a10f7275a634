"""The speed track's fidelity rule."""

import secrets

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.rules import budget_rule, tolerance_key
from mlx_referee.formats.challenge import Fidelity
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.score import LOOSENED
from mlx_referee.measure.fidelity import FidelityRule, Tolerance
from mlx_referee.measure.lengths import reach, sliding_window


def fidelity_rule(context: RunContext, golden: Golden) -> FidelityRule:
    rules = context.challenge.fidelity
    if rules.rule == "tolerance" or golden.sketch_seed is None:
        key = tolerance_key(golden.device, context.machine.device)
        return Tolerance(golden.sketch_seed or secrets.token_hex(32), getattr(rules, key))
    return budget_rule(context, golden.sketch_seed)


def warn_about_rules(context: RunContext, golden: Golden) -> None:
    """Tell the organiser where this challenge checks less than it could."""
    rules, warn = context.challenge.fidelity, context.progress.warn
    if rules.rule == "tolerance":
        warn(
            "This challenge holds logits to a fixed tolerance, which in 16 bits lets other models"
            " through. The organiser can move it to an accuracy budget with `referee upgrade`."
        )
        if context.machine.device == "cpu" and golden.device != "cpu":
            warn(LOOSENED)
    elif (rules.tolerance, rules.gpu_tolerance) != (Fidelity().tolerance, Fidelity().gpu_tolerance):
        warn('A tolerance is set, but it applies only with fidelity.rule = "tolerance".')
    if (window := sliding_window(context)) and window >= reach(context):
        warn(
            f"No request crosses the model's sliding window of {window:,} tokens, so a runtime"
            " could ignore it. Raise workload.question_tokens to have it checked."
        )
