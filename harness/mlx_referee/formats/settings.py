"""What a worker runs on, and its caps. A challenge holds both, and measuring needs no more."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from mlx_referee.formats.types import Commit, Part, Quantity, RepoId, Sha256

Requirement = Annotated[
    str,
    Meta(
        pattern=r"^[A-Za-z0-9][\]\[A-Za-z0-9._,-]*==[A-Za-z0-9.+!]+$",
        max_length=200,
        description="a package with its exact version, such as einops==0.8.1",
    ),
]
LocalPath = Annotated[str, Meta(pattern=r"^[^\x00-\x1f]{1,1000}$", description="a path")]
MAX_TOOLCHAINS = 20
ToolchainEntry = Annotated[
    str,
    Meta(
        pattern=r"^(~?/([^\x00-\x1f:]*/)?)?[A-Za-z0-9_.][A-Za-z0-9._+@-]{0,99}/?$",
        max_length=1000,
        description="a program's name such as rustc, or a path that starts with / or ~/",
    ),
]


class WorkerSettings(Part, frozen=True, kw_only=True):
    """What both sides run on. `threads = 0` means every core but one, which MLX itself needs.

    Both sides get the same `cores`. 0 is all of them; "auto" is two beside a GPU, and else all.
    `toolchains` are the compilers, and further folders, that a transform may build with.
    """

    device: Literal["auto", "cpu", "gpu"] = "auto"
    threads: Annotated[int, Meta(ge=0, le=1024)] = 0
    cores: Literal["auto"] | Annotated[int, Meta(ge=0, le=1024)] = "auto"
    packages: Annotated[tuple[Requirement, ...], Meta(max_length=100)] = ()
    toolchains: Annotated[tuple[ToolchainEntry, ...], Meta(max_length=MAX_TOOLCHAINS)] = ()


TemplateOption = bool | int | Annotated[str, Meta(max_length=1000)]
TemplateOptions = Annotated[dict[str, TemplateOption], Meta(max_length=20)]


class ChatSettings(Part, frozen=True, kw_only=True):
    """How a question or a conversation becomes a prompt.

    `template_options` go to the model's chat template, where `enable_thinking` is false unless it
    is set here. `assistant_prefix` is the start of every answer.
    """

    template_options: TemplateOptions | None = None
    assistant_prefix: Annotated[str, Meta(max_length=1000)] = ""


class Limits(Part, frozen=True, kw_only=True):
    memory_gb: Quantity = 3.0
    processes: Annotated[int, Meta(ge=1, le=4096)] = 32
    scratch_gb: Quantity = 1.0
    output_mb: Quantity = 16.0
    submission_mb: Quantity = 1000.0
    weights_gb: Quantity = 2.0
    transform_seconds: Quantity = 600.0
    load_seconds: Quantity = 120.0
    request_seconds: Quantity = 240.0
    run_seconds: Quantity = 14_400.0


DEFAULT_BUDGET = 1.05
DEFAULT_FLOOR = 0.001
"""A candidate's mean logit error may be the budget times the baseline's, or else the floor."""
MAX_SESSIONS = 1000
CONTEXT_SETTINGS = ("max_position_embeddings", "n_positions", "max_seq_len")
"""The names under which a model's config.json gives the length of its context."""


def config_setting(config: Path, *names: str) -> int | None:
    """Return the first of these whole-number settings that a model's config.json has."""
    with suppress(OSError, ValueError, AttributeError):
        whole = json.loads(config.read_bytes())
        for table in (whole.get("text_config") or {}, whole):
            for name in names:
                value = table.get(name)
                if isinstance(value, int):
                    return value
    return None


class Model(Part, frozen=True, kw_only=True):
    """The reference checkpoint: `id` and `revision` on Hugging Face, or a local `path`."""

    id: RepoId | None = None
    revision: Commit | None = None
    path: LocalPath | None = None
    sha256: Sha256 | None = None
