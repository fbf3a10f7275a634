"""Cuts a long text into excerpts. A tokenizer needs over 100 bytes for each character it holds."""

CHARACTERS_A_TOKEN = 8
"""About twice what prose has, so that this much text for each token is nearly always enough."""
LONGEST_WORD = 100


def excerpt(text: str, start: int, length: int) -> str:
    """Return about `length` characters, in whole words. Neighbouring excerpts meet exactly."""
    return text[_word_boundary(text, start) : _word_boundary(text, start + length)]


def _word_boundary(text: str, place: int) -> int:
    """Move back to a space, if one is near. Some scripts have none."""
    if place == 0 or place >= len(text):
        return place
    space = text.rfind(" ", max(place - LONGEST_WORD, 0), place + 1)
    return place if space == -1 else space
