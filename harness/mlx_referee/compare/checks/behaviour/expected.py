"""What a reply should be, and how to say where it is not."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from mlx_referee.completions import FinishReason
from mlx_referee.measure.drivers.completions.client import Reply

HALF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_MOST_WORDS_AT_ONCE = 5
"""An engine may hold back a token or two, or wait for a word to end."""
_SHOWN_CHARACTERS = 60
_SHOWN_TOKENS = 8


@dataclass(frozen=True, kw_only=True)
class ExpectedReply:
    """What is empty or None is not judged. A plural lists all that are right, the best first."""

    prompts: tuple[tuple[int, ...], ...] = ()
    tokens: tuple[int, ...] | None = None
    texts: tuple[str, ...] = ()
    is_streamed: bool = False
    reason: FinishReason | None = None
    prompt_count: int | None = None
    output_counts: tuple[int, ...] = ()
    reasoning: str | None = None
    calls: tuple[dict[str, Any], ...] | None = None

    def fault(self, reply: Reply) -> str:
        """Say the first thing that is wrong, as the rest of a sentence, or return nothing."""
        faults = (*self._token_faults(reply), *self._text_faults(reply), *self._count_faults(reply))
        return faults[0] if faults else ""

    def _token_faults(self, reply: Reply) -> Iterator[str]:
        prompt = reply.ending.prompt
        if self.prompts and prompt is not None and prompt not in self.prompts:
            right = max(self.prompts, key=lambda each: SequenceMatcher(a=prompt, b=each).ratio())
            yield f"gives the model {_tokens_against(prompt, right, 'right is')}"
        if self.tokens is not None and reply.tokens != self.tokens:
            yield f"writes {_tokens_against(reply.tokens, self.tokens, 'right is')}"

    def _text_faults(self, reply: Reply) -> Iterator[str]:
        ending = reply.ending
        if self.calls is not None and _as_json(ending.tool_calls) != _as_json(self.calls):
            yield f"gives {_calls_against(ending.tool_calls, self.calls, 'right is')}"
        if self.reasoning is not None and ending.reasoning.strip() != self.reasoning:
            reasoning = ending.reasoning.strip()
            yield f"gives the reasoning {text_against(reasoning, self.reasoning, 'right is')}"
        # Whether white space beside a marker belongs to the answer is the engine's choice.
        text = reply.text.strip() if reply.request.parses else reply.text
        if self.texts and not any(_reads_as(text, right) for right in self.texts):
            yield f"gives the text {text_against(text, self.texts[0], 'right is')}"
        parts = (*(piece.text for piece in reply.pieces), ending.text)
        at_once = max(len(part.split()) for part in parts)
        if self.is_streamed and at_once > _MOST_WORDS_AT_ONCE:
            yield f"does not stream its text: {at_once} words come at once"

    def _count_faults(self, reply: Reply) -> Iterator[str]:
        """What an engine does not report is not judged."""
        ending = reply.ending
        if self.reason and ending.reason not in (None, self.reason):
            yield f'ends with the reason "{ending.reason}", where right is "{self.reason}"'
        if self.prompt_count and ending.prompt_tokens not in (None, self.prompt_count):
            yield f"counts {ending.prompt_tokens} prompt tokens, where right is {self.prompt_count}"
        if self.output_counts and ending.output_tokens not in (None, *self.output_counts):
            right = self.output_counts[0]
            yield f"counts {ending.output_tokens} output tokens, where right is {right}"


def reply_difference(base: Reply, head: Reply) -> str:
    """Say how what a user gets of HEAD's reply differs, as the rest of a sentence about HEAD."""
    return next(_differences(base, head), "")


def _differences(base: Reply, head: Reply) -> Iterator[str]:
    old = base.ending
    new = head.ending
    is_about_the_prompt = not head.request.parses  # or one change would fail two checks
    if is_about_the_prompt and old.prompt and new.prompt and new.prompt != old.prompt:
        yield f"gives the model {_tokens_against(new.prompt, old.prompt, 'BASE has')}"
    if _as_json(new.tool_calls) != _as_json(old.tool_calls):
        yield f"gives {_calls_against(new.tool_calls, old.tool_calls, 'BASE has')}"
    if new.reasoning != old.reasoning:
        yield f"gives the reasoning {text_against(new.reasoning, old.reasoning, 'BASE has')}"
    if head.text.rstrip(HALF_A_CHARACTER) != base.text.rstrip(HALF_A_CHARACTER):
        yield f"gives the text {text_against(head.text, base.text, 'BASE has')}"
    if old.reason and new.reason and new.reason != old.reason:
        yield f'ends with the reason "{new.reason}", where BASE has "{old.reason}"'
    counts = (old.output_tokens, new.output_tokens)
    if None not in counts and new.output_tokens != old.output_tokens:
        yield f"counts {new.output_tokens} output tokens, where BASE has {old.output_tokens}"


def quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _reads_as(text: str, right: str) -> bool:
    """Allow for one leading space, and for any way of marking a last character that was cut.

    Half a character in any other piece makes the whole text differ.
    """
    if right.endswith(HALF_A_CHARACTER):
        text = text.rstrip(HALF_A_CHARACTER)
        right = right.rstrip(HALF_A_CHARACTER)
    return right in (text, f" {text}") or text == f" {right}"


def _first_difference(one: Sequence[Any], other: Sequence[Any]) -> int:
    shared = min(len(one), len(other))
    return next((place for place in range(shared) if one[place] != other[place]), shared)


def _tokens_against(given: Sequence[int], other: Sequence[int], whose: str) -> str:
    place = _first_difference(given, other)
    shown = slice(place, place + _SHOWN_TOKENS)
    return (
        f"{list(given[shown])} from token {place} on ({len(given)} in all),"
        f" where {whose} {list(other[shown])} ({len(other)} in all)"
    )


def text_against(given: str, other: str, whose: str) -> str:
    place = _first_difference(given, other)
    return (
        f"{_excerpt(given, place)}, where {whose} {_excerpt(other, place)}"
        f" (they part at character {place})"
    )


def _excerpt(text: str, place: int) -> str:
    start = max(place - _SHOWN_CHARACTERS // 2, 0)
    end = start + _SHOWN_CHARACTERS
    before = "…" if start else ""
    after = "…" if end < len(text) else ""
    return quoted(before + text[start:end] + after)


def _as_json(value: Any) -> str:
    """In JSON, unlike in Python, true is not 1."""
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def _calls_against(
    given: Sequence[dict[str, Any]], other: Sequence[dict[str, Any]], whose: str
) -> str:
    names = [call["name"] for call in given]
    other_names = [call["name"] for call in other]
    if names != other_names:
        return f"calls of {quoted(names)}, where {whose} {quoted(other_names)}"
    place = _first_difference([*map(_as_json, given)], [*map(_as_json, other)])
    arguments = _unlike(given[place]["arguments"], other[place]["arguments"])
    other_arguments = _unlike(other[place]["arguments"], given[place]["arguments"])
    return f"{names[place]} the arguments {arguments}, where {whose} {other_arguments}"


def _unlike(arguments: Any, other: Any) -> str:
    """Show those of the arguments that the other call does not have."""
    if not (isinstance(arguments, dict) and isinstance(other, dict)):
        return quoted(arguments)
    shared = {name for name in other if _as_json(other[name]) == _as_json(arguments.get(name))}
    return quoted({name: value for name, value in arguments.items() if name not in shared})
