"""The [review] table of challenge.toml."""

from mlx_referee.formats.types import ModelName, Part, RepoId


class ReviewRules(Part, frozen=True, kw_only=True):
    """`dataset` is the repository that the held-out conversations come from, if there is one."""

    model: ModelName = "claude-opus-5-6"
    dataset: RepoId | None = None
