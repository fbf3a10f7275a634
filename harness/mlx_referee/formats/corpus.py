"""The texts and conversations that requests for free generation are cut from."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from mlx_referee.errors import UsageError
from mlx_referee.formats.conversations import (
    CONVERSATION_SUFFIXES,
    MAX_CONVERSATIONS,
    read_conversations,
)
from mlx_referee.formats.text import MAX_TOTAL_BYTES, SUFFIXES, files_at, read_texts
from mlx_referee.formats.types import Document, Part

CONVERSATION_MARK = "conversation/"
"""Begins a conversation's name among texts. No file's name has a slash."""


class Message(Part, frozen=True, kw_only=True):
    role: str
    content: str


class Corpus(Document, frozen=True, kw_only=True):
    """What the organiser brought, as text. It holds no answers, and belongs to no model."""

    SCHEMA = "corpus"
    MAX_BYTES = 128 << 20

    texts: tuple[str, ...]
    conversations: Annotated[tuple[tuple[Message, ...], ...], Meta(max_length=MAX_CONVERSATIONS)]

    @classmethod
    def of(cls, named: Mapping[str, str]) -> "Corpus":
        """Make one from what `read_material` returns. Repeats are left out."""
        texts = []
        conversations = []
        for name, text in named.items():
            if name.startswith(CONVERSATION_MARK):
                conversations.append(text)
            elif text:
                texts.append(text)
        return cls(
            texts=tuple(dict.fromkeys(texts)),
            conversations=tuple(_messages_in(text) for text in dict.fromkeys(conversations)),
        )

    @property
    def prose(self) -> list[str]:
        """What passages are cut from: the texts, or if there are none, the messages."""
        return list(self.texts) or self.messages

    @property
    def messages(self) -> list[str]:
        return [message.content for messages in self.conversations for message in messages]

    @property
    def model_sha256(self) -> None:
        """It suits any model."""

    @property
    def cases(self) -> tuple[()]:
        """Nothing is recorded."""
        return ()

    def describe(self) -> str:
        return f"{len(self.texts):,} texts and {len(self.conversations):,} conversations"


def _messages_in(conversation: str) -> tuple[Message, ...]:
    return tuple(Message(**message) for message in json.loads(conversation))


def read_material(paths: Sequence[Path], encoding: str | None = None) -> dict[str, str]:
    """Read texts and conversations, told apart by their files' endings, and return them by name."""
    text_files = []
    conversation_files = []
    for path in paths:
        for file in files_at(path, (*SUFFIXES, *CONVERSATION_SUFFIXES)):
            if file.suffix.lower() in CONVERSATION_SUFFIXES:
                conversation_files.append(file)
            else:
                text_files.append(file)
    named = read_texts(text_files, encoding)
    for name, text in read_conversations(conversation_files, encoding).items():
        named[CONVERSATION_MARK + name] = text
    if sum(len(text) for text in named.values()) > MAX_TOTAL_BYTES:
        raise UsageError(f"The texts are over {MAX_TOTAL_BYTES:,} bytes in all. Use fewer.")
    return named
