"""The [review] table of challenge.toml."""

from typing import Annotated

from msgspec import Meta

from mlx_referee.formats.types import Commit, ModelName, Part, Quantity, RepoId

RepoPattern = Annotated[
    str, Meta(pattern="^[A-Za-z0-9._*/-]{1,200}$", description="owner/name, where * is any text")
]
SPECIALISTS = (
    "yuhuili/EAGLE*",
    "FasterDecoding/medusa-*",
    "ankner/hydra-*",
    "HArmonizedSS/HASS-*",
    "OpenVINO/*FastDraft*",
)


class PinnedModel(Part, frozen=True, kw_only=True):
    id: RepoId
    revision: Commit


class ReviewRules(Part, frozen=True, kw_only=True):
    """`dataset` is the repository that the held-out conversations come from, if there is one.

    `turns` and `tokens` are the reviewer's budget for each check, and `total_seconds` for all four.
    """

    model: ModelName = "claude-opus-5-6"
    dataset: RepoId | None = None
    specialists: Annotated[tuple[RepoPattern, ...], Meta(max_length=100)] = SPECIALISTS
    specialist_models: Annotated[tuple[PinnedModel, ...], Meta(max_length=20)] = ()
    turns: Annotated[int, Meta(ge=2, le=500)] = 40
    tokens: Annotated[int, Meta(ge=1000, le=100_000_000)] = 2_000_000
    retries: Annotated[int, Meta(ge=0, le=10)] = 3
    total_seconds: Quantity = 1800.0
    fresh_conversations: Annotated[int, Meta(ge=3, le=1000)] = 8
    fresh_tokens: Annotated[int, Meta(ge=8, le=8192)] = 48
    max_tau_ratio: Annotated[float, Meta(gt=1, le=1000)] = 2.0
    model_mb: Quantity = 8000.0
    unpacked_mb: Quantity = 8000.0
    scan_seconds: Quantity = 1200.0
