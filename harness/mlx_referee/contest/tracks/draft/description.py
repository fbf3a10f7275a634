"""What a draft score is about, in words."""

from mlx_referee.contest.tracks.model_row import model_row
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.score import Row


def describe(challenge: Challenge) -> list[Row]:
    rules = challenge.draft
    return [
        model_row(challenge.model),
        Row(
            "Lengths",
            f"prompts of up to {rules.prompt_tokens:,} tokens, continuations of up to"
            f" {rules.continuation_tokens:,}, drafts of up to {rules.max_draft_tokens}",
        ),
        Row(
            "Formula",
            f"(tau - {rules.floor:g}) / {rules.ceiling - rules.floor:g}, from 0 to 1, where tau is"
            " the tokens gained for each step of the model",
        ),
    ]
