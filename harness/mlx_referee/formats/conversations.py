"""Conversations: as people keep them in files, and with the target's replies as a golden."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from mlx_referee.errors import DocumentError
from mlx_referee.formats.golden import Prompt
from mlx_referee.formats.parsing import json_rows
from mlx_referee.formats.text import MAX_TOTAL_BYTES, files_at, read_text, tidy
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

    def describe(self) -> str:
        tokens = sum(len(case.continuation_tokens) for case in self.cases)
        return f"{len(self.cases):,} conversations with {tokens:,} tokens to draft"

    def passages(self) -> list[tuple[int, ...]]:
        """Return what a bundle spells out as text, for the leak scan."""
        return [part for c in self.cases for part in (c.prompt_tokens, c.continuation_tokens)]


_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_EXAMPLE = 'Write {"messages": [{"role": "user", "content": "..."}]}.'


def read_conversations(paths: Sequence[Path]) -> dict[str, str]:
    """Each one's messages up to its last user turn, as JSON, by name. No fault quotes any."""
    found: dict[str, str] = {}
    total = 0
    for path in (file for given in paths for file in files_at(given, (".jsonl", ".json"))):
        total += len(text := read_text(path, MAX_TOTAL_BYTES))
        for place, row in json_rows(text, path, "conversation", ("cases", "data")):
            fields = _lower_keys(row)
            if not (messages := _up_to_last_user(list(_messages(fields)))):
                raise DocumentError(
                    path,
                    f"{place}: needs a user's message, and a role and a text in each. {_EXAMPLE}",
                )
            name = str(fields.get("id") or fields.get("name") or f"c{len(found) + 1}").strip()
            found[f"{name}-{len(found) + 1}" if name in found else name] = json.dumps(messages)
            if len(found) > MAX_CONVERSATIONS or total > MAX_TOTAL_BYTES:
                limit = f"{MAX_CONVERSATIONS:,} conversations or {MAX_TOTAL_BYTES:,} bytes"
                raise DocumentError(path, f"takes the total over {limit}. Use fewer.")
    return found


def _lower_keys(row: Any) -> dict[str, Any]:
    return {k.strip().lower(): v for k, v in row.items()} if isinstance(row, dict) else {}


def _messages(fields: dict[str, Any]) -> Iterator[dict[str, str] | None]:
    """None stands for a turn that is not a message."""
    keys = ("messages", "conversations", "conversation", "prompt")
    turns = next((fields[key] for key in keys if key in fields), None)
    for turn in turns if isinstance(turns, list) else [{"role": "user", "content": turns}]:
        parts = _lower_keys(turn)
        role = str(parts.get("role", parts.get("from"))).strip().lower()
        role, content = _ROLES.get(role, role), parts.get("content", parts.get("value"))
        known = role in ("system", "user", "assistant") and isinstance(content, str)
        yield {"role": role, "content": tidy(str(content))} if known else None


def _up_to_last_user(turns: list[dict[str, str] | None]) -> list[dict[str, str]]:
    messages = [] if None in turns else [turn for turn in turns if turn]
    while messages and not (messages[-1]["role"] == "user" and messages[-1]["content"]):
        messages.pop()
    return messages
