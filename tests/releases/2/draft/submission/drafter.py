"""Prompt lookup: guess that the text goes on as it did when its ending last appeared."""

from server import serve

LONGEST_MATCH, DRAFT_TOKENS = 4, 16


def draft(tokens: list[int]) -> list[int]:
    for length in range(LONGEST_MATCH, 0, -1):
        ending = tokens[-length:]
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == ending:
                return tokens[end : end + DRAFT_TOKENS]
    return []


serve(draft)
