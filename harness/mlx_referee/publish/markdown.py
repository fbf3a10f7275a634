"""Keeps a stranger's text from being read as Markdown."""

import re

from mlx_referee.formats.text import neutralise


def fenced(text: str, language: str = "text") -> str:
    """Fence and bound a text, which keeps a comment far under GitHub's 65,536 characters."""
    safe = neutralise(text)
    fence = "`" * max(3, 1 + max(map(len, re.findall(r"`+", safe)), default=0))
    return f"{fence}{language}\n{safe}\n{fence}"
