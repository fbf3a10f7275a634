"""The draft track's golden: conversations, each with the target's greedy continuation."""

from typing import Annotated

from msgspec import Meta

from mlx_referee.formats.golden import Prompt
from mlx_referee.formats.types import Device, Document, Name, Part, Sha256, TokenId

MAX_CONVERSATIONS = 10_000


class Conversation(Part, frozen=True, kw_only=True):
    name: Name
    prompt_tokens: Prompt
    continuation_tokens: Annotated[tuple[TokenId, ...], Meta(min_length=1, max_length=8192)]

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.prompt_tokens + self.continuation_tokens


class DraftGolden(Document, frozen=True, kw_only=True):
    """What the target says in each conversation. `referee golden` writes it."""

    SCHEMA = "draft-golden"
    MAX_BYTES = 128 << 20

    model_sha256: Sha256
    device: Device
    cases: Annotated[tuple[Conversation, ...], Meta(min_length=2, max_length=MAX_CONVERSATIONS)]
