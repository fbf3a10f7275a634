"""Conversations: as people keep them in files, and with the target's replies as a golden."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from mlx_referee.errors import DocumentError
from mlx_referee.formats.golden import StoredPrompt
from mlx_referee.formats.input_warnings import left_out, listed, warn
from mlx_referee.formats.parquet import is_parquet, parquet_rows
from mlx_referee.formats.parsing import FileRow, is_intact, json_rows
from mlx_referee.formats.text import MAX_TOTAL_BYTES, files_at, read_text, tidy, unused_name
from mlx_referee.formats.types import Device, Document, Name, Part, Sha256, TokenId

MAX_CONVERSATIONS = 10_000
CONVERSATION_SUFFIXES = (".jsonl", ".json", ".ndjson", ".parquet")


class Conversation(Part, frozen=True, kw_only=True):
    name: Name
    prompt_tokens: StoredPrompt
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
        passages = []
        for case in self.cases:
            passages.append(case.prompt_tokens)
            passages.append(case.continuation_tokens)
        return passages


_MESSAGE_KEYS = ("messages", "conversations", "conversation", "prompt", "turns")
_NAME_KEYS = ("id", "name", "question_id", "conversation_id", "prompt_id")
_KEYS = (*_MESSAGE_KEYS, *_NAME_KEYS, "system")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "function_call", "observation", "ipython"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_EXAMPLE = 'Write each as {"messages": [{"role": "user", "content": "..."}]}.'


@dataclass(frozen=True, kw_only=True)
class _ParsedMessage:
    """`role` is None if it is unknown, and `text` if the message holds more than text."""

    role: str | None
    text: str | None


@dataclass(frozen=True, kw_only=True)
class _Opening:
    """The plain messages up to the user's last. It `is_cut` if that loses one of the user's."""

    messages: list[dict[str, str]]
    is_cut: bool


def read_conversations(paths: Sequence[Path], encoding: str | None = None) -> dict[str, str]:
    """Return each conversation's messages up to its last user turn, as JSON, by name.

    Unusable and repeated rows are left out, with one warning. No message quotes a conversation.
    """
    files = [file for given in paths for file in files_at(given, CONVERSATION_SUFFIXES)]
    found: dict[str, str] = {}
    seen: set[str] = set()
    unused: dict[str, list[str]] = defaultdict(list)
    shortened = []
    number = 0
    for path, row in _rows(files, encoding):
        number += 1
        fields = _lower_keys(row.content)
        name = _name(fields)
        label = f"{path.name} {row.place}" if len(files) > 1 else row.place
        if name:
            label = f"{name[:64]!a} ({label})"
        opening = _opening(list(_messages(fields)))
        text = json.dumps(opening.messages)
        if not opening.messages:
            unused["No text from a user to start from"].append(label)
        elif text in seen:
            unused["The same as an earlier one"].append(label)
        elif len(found) == MAX_CONVERSATIONS:
            raise DocumentError(
                path, f"takes the total over {MAX_CONVERSATIONS:,} conversations. Use fewer."
            )
        else:
            seen.add(text)
            found[unused_name(name or f"c{number}", taken=found, number=number)] = text
            if opening.is_cut:
                shortened.append(label)
    if files and unused and not found:
        raise DocumentError(listed(files), f"no row has a user's message as text. {_EXAMPLE}")
    _warn_of_losses(paths, total=number, unused=unused, shortened=shortened)
    return found


def _warn_of_losses(
    paths: Sequence[Path], *, total: int, unused: dict[str, list[str]], shortened: list[str]
) -> None:
    notes = []
    if unused:
        notes.append(left_out("conversation", total=total, reasons=unused))
    if shortened:
        notes.append(
            f"Cut {len(shortened):,} short, before a tool call or another turn that is not plain"
            f" text: {listed(shortened)}"
        )
    if notes:
        warn(f"{listed(paths)}: " + "\n".join(notes))


def _rows(files: Sequence[Path], encoding: str | None) -> Iterator[tuple[Path, FileRow]]:
    """Yield each row, after the file that it is in."""
    total = 0
    for path in files:
        if is_parquet(path):
            rows = list(
                parquet_rows(path, MAX_TOTAL_BYTES, wanted=lambda name: name.lower() in _KEYS)
            )
            total += sum(len(str(row.content)) for row in rows)
        else:
            text = read_text(path, MAX_TOTAL_BYTES, encoding)
            total += len(text)
            rows = list(json_rows(text, path, noun="conversation", keys=("cases", "data")))
        if total > MAX_TOTAL_BYTES:
            raise DocumentError(path, f"takes the total over {MAX_TOTAL_BYTES:,} bytes. Use fewer.")
        for row in rows:
            yield path, row


def _lower_keys(row: Any) -> dict[str, Any]:
    """Put the keys in lower case. A null counts as absent: a table gives every row every column."""
    if not isinstance(row, dict):
        return {}
    return {key.strip().lower(): value for key, value in row.items() if value is not None}


def _name(fields: dict[str, Any]) -> str:
    for key in _NAME_KEYS:
        given = fields.get(key)
        if isinstance(given, str | int | float):
            name = str(given).strip()
            if name and is_intact(name):
                return name
    return ""


def _messages(fields: dict[str, Any]) -> Iterator[_ParsedMessage]:
    for number, message in enumerate(_listed_messages(fields)):
        parts = _lower_keys(message)
        given_role = parts.get("role", parts.get("from"))
        role = _ROLES.get(str(given_role).strip().lower())
        if number == 0 and role != "system":
            system = _text(fields.get("system"))
            if system:
                yield _ParsedMessage(role="system", text=system)
        if parts.get("tool_calls") or parts.get("function_call"):
            yield _ParsedMessage(role=role, text=None)
        else:
            yield _ParsedMessage(role=role, text=_text(parts.get("content", parts.get("value"))))


def _listed_messages(fields: dict[str, Any]) -> list[Any]:
    """Return a row's messages as a list, whichever data set's form it has."""
    given = next((fields[key] for key in _MESSAGE_KEYS if key in fields), None)
    if not isinstance(given, list):
        return [{"role": "user", "content": given}]
    if given and isinstance(given[0], str):  # MT-Bench's: later ones need the model's replies
        return [{"role": "user", "content": given[0]}]
    if given and list(_lower_keys(given[0])) == ["content"]:  # Arena-Hard's, likewise
        return [{"role": "user", **given[0]}]
    return given


def _text(content: Any) -> str | None:
    """Return a message's text, with its parts joined, or None if it has any other kind of part."""
    parts = content if isinstance(content, list) else [content]
    texts = []
    for part in parts:
        keys = _lower_keys(part)
        kind = str(keys.get("type", "text")).strip().lower()
        text = keys.get("text") if keys and kind in _TEXT_PARTS else part
        if not (isinstance(text, str) and is_intact(text)):
            return None
        texts.append(text)
    return tidy("\n".join(texts))


def _opening(parsed: Sequence[_ParsedMessage]) -> _Opening:
    """Each model spells tool calls its own way, so a conversation is cut before its first."""
    messages = []
    for message in parsed:
        if message.role is None or message.role == "tool" or message.text is None:
            break
        messages.append({"role": message.role, "content": message.text})
    is_cut = any(message.role in ("user", None) for message in parsed[len(messages) :])
    while messages and not (messages[-1]["role"] == "user" and messages[-1]["content"]):
        messages.pop()
    return _Opening(messages=messages, is_cut=is_cut)
