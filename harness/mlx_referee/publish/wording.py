"""The words for a verdict, the same in a terminal and in a comment."""

from mlx_referee.formats.score import Score

CHANGES = {
    "faster": "It is faster than the baseline.",
    "slower": "It is slower than the baseline.",
    "unclear": "Whether it is faster is unclear: the interval includes 1.",
    None: "",
}
HOLDS = {
    "implausible": "The score is beyond what the challenge finds plausible, so it is held.",
    "awaiting_review": "The score is held until the submission has been reviewed.",
}


def score_text(score: Score) -> str:
    if score.score is None or score.score_ci95 is None:
        return "none"
    low, high = score.score_ci95
    return f"{score.score:.3f} (95% interval {low:.3f} to {high:.3f})"
