"""Conversations: as people keep them in files, and with the target's replies as a golden."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from mlx_referee.errors import DocumentError
from mlx_referee.formats.golden import Prompt
from mlx_referee.formats.input_warnings import left_out, listed, warn
from mlx_referee.formats.parquet import is_parquet, parquet_rows
from mlx_referee.formats.parsing import is_intact, json_rows
from mlx_referee.formats.text import MAX_TOTAL_BYTES, files_at, read_text, tidy, unused_name
from mlx_referee.formats.types import Device, Document, Name, Part, Sha256, TokenId

MAX_CONVERSATIONS = 10_000
CONVERSATION_SUFFIXES = (".jsonl", ".json", ".ndjson", ".parquet")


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


_TURN_KEYS = ("messages", "conversations", "conversation", "prompt", "turns")
_NAME_KEYS = ("id", "name", "question_id", "conversation_id", "prompt_id")
_KEYS = (*_TURN_KEYS, *_NAME_KEYS, "system")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "function_call", "observation", "ipython"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_EXAMPLE = 'Write each as {"messages": [{"role": "user", "content": "..."}]}.'
Turn = tuple[str | None, str | None]
"""A role, if it is a known one, and the message, if it is nothing but text."""


def read_conversations(paths: Sequence[Path], encoding: str | None = None) -> dict[str, str]:
    """Return each conversation's messages up to its last user turn, as JSON, by name.

    Unusable and repeated rows are left out, with one warning. No message quotes a conversation.
    """
    files = [file for given in paths for file in files_at(given, CONVERSATION_SUFFIXES)]
    found: dict[str, str] = {}
    seen: set[str] = set()
    unused, shortened = defaultdict[str, list[str]](list), list[str]()
    number = 0
    for number, (path, place, row) in enumerate(_rows(files, encoding), start=1):
        fields = _lower_keys(row)
        name = _name(fields)
        label = f"{path.name} {place}" if len(files) > 1 else place
        label = f"{name[:64]!a} ({label})" if name else label
        messages, is_cut = _prompt(list(_turns(fields)))
        if not messages:
            unused["No text from a user to start from"].append(label)
        elif (text := json.dumps(messages)) in seen:
            unused["The same as an earlier one"].append(label)
        elif len(found) == MAX_CONVERSATIONS:
            raise DocumentError(
                path, f"takes the total over {MAX_CONVERSATIONS:,} conversations. Use fewer."
            )
        else:
            seen.add(text)
            found[unused_name(name or f"c{number}", found, number)] = text
            shortened += [label] if is_cut else []
    if files and unused and not found:
        raise DocumentError(listed(files), f"no row has a user's message as text. {_EXAMPLE}")
    notes = [left_out("conversation", number, unused)] if unused else []
    if shortened:
        notes.append(
            f"Cut {len(shortened):,} short, before a tool call or another turn that is not plain"
            f" text: {listed(shortened)}"
        )
    if notes:
        warn(f"{listed(paths)}: " + "\n".join(notes))
    return found


def _rows(files: Sequence[Path], encoding: str | None) -> Iterator[tuple[Path, str, Any]]:
    total = 0
    for path in files:
        if is_parquet(path):
            rows = list(parquet_rows(path, MAX_TOTAL_BYTES, lambda name: name.lower() in _KEYS))
            total += len(str(rows))
        else:
            total += len(text := read_text(path, MAX_TOTAL_BYTES, encoding))
            rows = list(json_rows(text, path, "conversation", ("cases", "data")))
        if total > MAX_TOTAL_BYTES:
            raise DocumentError(path, f"takes the total over {MAX_TOTAL_BYTES:,} bytes. Use fewer.")
        yield from ((path, place, row) for place, row in rows)


def _lower_keys(row: Any) -> dict[str, Any]:
    """Put the keys in lower case. A null counts as absent: a table gives every row every column."""
    pairs = row.items() if isinstance(row, dict) else ()
    return {key.strip().lower(): value for key, value in pairs if value is not None}


def _name(fields: dict[str, Any]) -> str:
    given = (fields.get(key) for key in _NAME_KEYS)
    names = (str(name).strip() for name in given if isinstance(name, str | int | float))
    return next((name for name in names if name and is_intact(name)), "")


def _turns(fields: dict[str, Any]) -> Iterator[Turn]:
    turns = next((fields[key] for key in _TURN_KEYS if key in fields), None)
    if not isinstance(turns, list):
        turns = [{"role": "user", "content": turns}]
    elif turns and isinstance(turns[0], str):  # MT-Bench's: later ones need the model's replies
        turns = [{"role": "user", "content": turns[0]}]
    elif turns and list(_lower_keys(turns[0])) == ["content"]:  # Arena-Hard's, likewise
        turns = [{"role": "user", **turns[0]}]
    for number, parts in enumerate(map(_lower_keys, turns)):
        role = _ROLES.get(str(parts.get("role", parts.get("from"))).strip().lower())
        if number == 0 and role != "system" and (system := _text(fields.get("system"))):
            yield "system", system
        calls = parts.get("tool_calls") or parts.get("function_call")
        yield role, None if calls else _text(parts.get("content", parts.get("value")))


def _text(content: Any) -> str | None:
    """Return a message's text, with its parts joined, or None if it has any other kind of part."""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        keys = _lower_keys(part)
        if keys and str(keys.get("type", "text")).strip().lower() in _TEXT_PARTS:
            part = keys.get("text")
        if not (isinstance(part, str) and is_intact(part)):
            return None
        texts.append(part)
    return tidy("\n".join(texts))


def _prompt(turns: Sequence[Turn]) -> tuple[list[dict[str, str]], bool]:
    """Return the plain messages up to the last user's, and whether that loses one of the user's.

    Each model spells tool calls its own way, so a conversation is cut before its first.
    """
    messages = []
    for role, text in turns:
        if role is None or role == "tool" or text is None:
            break
        messages.append({"role": role, "content": text})
    is_cut = any(role in ("user", None) for role, _ in turns[len(messages) :])
    while messages and not (messages[-1]["role"] == "user" and messages[-1]["content"]):
        messages.pop()
    return messages, is_cut
