"""Building blocks of the formats. Their bounds become the bounds in schemas/."""

import re
from datetime import UTC, datetime
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from mlx_referee.formats.versions import latest

Mode = Literal["quick", "preview", "official"]
Status = Literal["passed", "failed", "incomplete"]
TrackName = Literal["speed", "draft", "generate"]
Side = Literal["baseline", "candidate"]
Device = Literal["cpu", "metal", "cuda"]
SIDES: tuple[Side, Side] = ("baseline", "candidate")
COMPARED_SIDES: dict[Side, str] = {"baseline": "BASE", "candidate": "HEAD"}
"""What `referee compare` calls them."""
USABLE_SHARE = 0.9
"""How much of a machine's memory its workers may take."""

Sha256 = Annotated[str, Meta(pattern="^[0-9a-f]{64}$", description="64 hexadecimal digits")]
Commit = Annotated[
    str, Meta(pattern="^[0-9a-f]{40}$", description="a full commit hash of 40 hexadecimal digits")
]
Name = Annotated[
    str,
    Meta(
        pattern="^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$",
        description="up to 64 letters, digits, dots, dashes and underscores",
    ),
]
RepoId = Annotated[
    str,
    Meta(
        pattern="^([A-Za-z0-9][A-Za-z0-9._-]{0,95}/)?[A-Za-z0-9_][A-Za-z0-9._-]{0,95}$",
        description="a Hugging Face repository, as owner/name",
    ),
]
ModelName = Annotated[str, Meta(pattern="^[A-Za-z0-9._:@/-]{1,100}$", description="a model's name")]
Label = Annotated[
    str, Meta(pattern="^[ -~]{0,200}$", description="up to 200 printable ASCII characters")
]
Timestamp = Annotated[
    str,
    Meta(
        pattern="^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}Z$",
        description="a UTC time such as 2026-01-31T12:00:00Z",
    ),
]
TokenId = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**53)]
MAX_AMOUNT = 1e18
"""The largest figure that a file holds. JSON has no infinity, so larger ones are cut down to it."""
Amount = Annotated[float, Meta(ge=0, le=MAX_AMOUNT)]
Positive = Annotated[float, Meta(gt=0, le=MAX_AMOUNT)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Quantity = Annotated[float, Meta(gt=0, le=1_000_000)]
Seconds = Annotated[float, Meta(ge=1e-9, le=1e9)]


def now() -> Timestamp:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Part(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A closed, immutable piece of a document."""


class Document(Part, frozen=True, kw_only=True):
    """A whole file, with a schema of its own and a version."""

    SCHEMA: ClassVar[str]
    MAX_BYTES: ClassVar[int] = 1 << 20
    PRIVATE: ClassVar[bool] = False
    """Whether it never leaves the runner, and no message may quote it."""
    TYPED: ClassVar[bool] = False
    """Whether people type it, and so may leave out its defaults."""

    schema_version: int = 0
    """The version that it was stored with. A new document gets the latest."""

    def __post_init__(self) -> None:
        if not self.schema_version:
            force_setattr(self, "schema_version", latest(self.SCHEMA))


Outcome = Literal["passed", "failed", "skipped"]


def as_label(text: str) -> str:
    """Make any text short and printable ASCII, so that it is a `Label`."""
    return re.sub(r"[^ -~]", "?", text)[:200]
