"""What the speed track needs of a challenge before it judges anything."""

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import Challenge, Fidelity
from mlx_referee.formats.golden import Golden
from mlx_referee.measure.drivers.fed_tokens.lengths import reach, sliding_window


def has_budget(challenge: Challenge, *goldens: Golden) -> bool:
    """Say whether the accuracy budget applies, and the goldens have the sketches that it needs."""
    sketched = all(golden.sketch_seed is not None for golden in goldens)
    return challenge.fidelity.rule == "budget" and sketched


def require_budget(challenge: Challenge, *goldens: Golden) -> None:
    if has_budget(challenge, *goldens):
        return
    cause = "A golden of this challenge has no sketches, so it says nothing of most logits."
    if challenge.fidelity.rule != "budget":
        cause = "This challenge holds logits to a fixed tolerance, which lets other models through."
    store = " --private STORE" if challenge.private.sha256 else ""
    raise UsageError(
        f"{cause} The organiser has to move it to the accuracy budget: run `referee upgrade{store}`"
        " in its folder, and commit the changes."
    )


def warn_about_rules(context: RunContext) -> None:
    """Tell the organiser where this challenge checks less than they may think."""
    if context.challenge.fidelity.tolerance != Fidelity().tolerance:
        context.progress.warn("fidelity.tolerance is set, but it does nothing. Remove it.")
    window = sliding_window(context)
    if window and window >= reach(context):
        context.progress.warn(
            f"No request crosses the model's sliding window of {window:,} tokens, so a runtime"
            " could ignore it. Raise workload.question_tokens to have it checked."
        )
