"""Keeps a stranger's text from being read as Markdown."""

import re

from mlx_referee.formats.text import neutralise


def fenced(text: str, language: str = "text") -> str:
    """Fence and bound a text, which keeps a comment far under GitHub's 65,536 characters."""
    safe = neutralise(text)
    most_backticks = max((len(backticks) for backticks in re.findall(r"`+", safe)), default=0)
    fence = "`" * max(3, most_backticks + 1)
    return f"{fence}{language}\n{safe}\n{fence}"
