"""Turns a request's prompt into tokens, and a reply's tokens into what a user reads."""

import json
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from mlx_referee.completions import CompletionRequest, DeclinedError
from mlx_referee.worker.engines.mlx_lm_completions.library import require


def prompt_of(tokenizer: Any, request: CompletionRequest) -> list[int] | str:
    """A text stays a text, since the loop encodes it."""
    if not request.messages:
        return request.text or list(request.tokens)
    options: dict[str, Any] = {}
    if request.tools:
        options["tools"] = list(request.tools)
    if request.thinking is not None:
        options["enable_thinking"] = request.thinking
    messages = deepcopy(list(request.messages))  # a template that is code may change them
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options))


class ReplyReader:
    """Applies a request's stop strings to its reply, and parses that if it is asked to.

    It puts mlx-lm's matchers and parsers together as mlx-lm's server does.
    """

    def __init__(
        self, tokenizer: Any, request: CompletionRequest, prompt: Sequence[int] | str
    ) -> None:
        self.is_stopped = False
        self._tokenizer = tokenizer
        self._request = request
        self._matcher: Any = None
        self._machine: Any = None
        self._reasoning = ""
        self._call_texts: list[str] = []
        if not (request.stop_strings or request.parses):
            return
        make_machine = require("make_text_state_machine", "generate")
        self._machine = make_machine(tokenizer, list(request.stop_strings))
        if not hasattr(self._machine, "split"):
            raise DeclinedError("its TextStateMachine has no split")
        if request.parses:
            _require_a_parser(tokenizer, request)
        if request.stop_strings:
            self._matcher = self._stop_sequences().matcher()
        self._part = _first_part(tokenizer, prompt) if request.messages else "normal"
        self._state = self._machine.make_state(self._part)

    def hand_over_stops(self) -> Any:
        """Return the stop sequences for a loop that matches them itself, as a batch's does."""
        self._matcher = None
        return self._stop_sequences()

    def read(self, token: int, text: str, reason: str | None) -> str:
        """Take a token with its detokenized text, and return what the user gets of that."""
        if self._machine is None:
            return text
        if self._matcher and self._matcher.advance(token):
            self.is_stopped = True
        if self.is_stopped or reason == "stop":
            self._state, _ = self._machine.discard(self._state)
            return ""
        self._state, segments = self._machine.split(self._state, text)
        if reason == "length":
            self._state, held_back, part = self._machine.flush(self._state)
            segments.append((part, held_back))
        return "".join(self._sort(part, segment) for part, segment in segments)

    def ending(self) -> dict[str, Any]:
        """Return the fields of an `Ending` that hold text."""
        if not self._request.parses:
            return {}
        formatter = require("ToolCallFormatter", "server")
        parse = formatter(self._tokenizer.tool_parser, list(self._request.tools))
        functions = [call["function"] for call in parse(self._call_texts)]
        calls = tuple(
            {"name": function["name"], "arguments": json.loads(function["arguments"])}
            for function in functions
        )
        return {"reasoning": self._reasoning, "tool_calls": calls}

    def _stop_sequences(self) -> Any:
        make_sequences = require("make_stop_sequences", "generate")
        return make_sequences(self._tokenizer, list(self._request.stop_strings))

    def _sort(self, part: str, text: str) -> str:
        """Keep the text of reasoning or of a call, and return that of the answer."""
        if part == "tool":
            if self._part != "tool":
                self._call_texts.append("")
            self._call_texts[-1] += text
        elif part == "reasoning":
            self._reasoning += text
        self._part = part
        return text if part == "normal" or not self._request.parses else ""


def _require_a_parser(tokenizer: Any, request: CompletionRequest) -> None:
    if request.tools and not tokenizer.has_tool_calling:
        raise DeclinedError("it has no parser for this model's tool calls")
    if not request.tools and not tokenizer.has_thinking:
        raise DeclinedError("it does not know how this model marks its reasoning")


def _first_part(tokenizer: Any, prompt: Sequence[int] | str) -> str:
    """Say what a reply begins in. The template may have opened the reasoning."""
    if part := getattr(tokenizer, "response_initial_state", None):
        return str(part)
    if not tokenizer.has_thinking:
        return "normal"
    is_open = tokenizer.rfind_think_start(prompt) > tokenizer.rfind_think_end(prompt)
    return "reasoning" if is_open else "normal"
