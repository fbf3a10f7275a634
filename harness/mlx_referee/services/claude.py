"""The one way to ask Claude: structured replies, with or without tools, and always bounded."""

import asyncio
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import anthropic
import msgspec
import tenacity
from anthropic.types import (
    Message,
    MessageParam,
    TextBlockParam,
    ToolParam,
    ToolResultBlockParam,
    ToolUseBlock,
    Usage,
)

_log = logging.getLogger(__name__)
T = TypeVar("T")
MAX_REPLY_TOKENS = 2048
REQUEST_SECONDS = 60
# The limits of one turn with tools, which may hold a long thought.
MAX_TURN_TOKENS = 16_000
TURN_SECONDS = 600
MAX_CALLS = 16
_LAST_TURN = "Your budget is spent. Answer now, from what you have read."
_BAD_CALL = f"Make up to {MAX_CALLS} calls at once, of the tools that you have."
_OTHER_MODEL = "Harmless work can cause that. Name another model in challenge.toml."
_REFUSALS = {
    "bio": "biology",
    "cryptanalysis": "cryptanalysis",
    "cyber": "computer security",
    "frontier_llm": "AI research",
    "general_harms": "general harms",
    "reasoning_extraction": "revealing its reasoning",
}
_REMEDIES = {
    "HTTP 400": (
        "If the key can act on several workspaces, set ANTHROPIC_WORKSPACE_ID. Otherwise check the"
        " account's credit, and that the model supports structured outputs."
    ),
    "HTTP 401": "ANTHROPIC_API_KEY is wrong, expired or revoked. Replace it.",
    "HTTP 402": "Check the account's billing details.",
    "HTTP 403": "The key may not use this model or workspace. Check ANTHROPIC_WORKSPACE_ID.",
    "HTTP 404": (
        "The model does not exist, or is retired. Correct semantic.model or review.model in"
        " challenge.toml, and check ANTHROPIC_WORKSPACE_ID if it is set."
    ),
    "HTTP 429": "The account is over its rate limit. Lower semantic.concurrency, or try later.",
    **{f"refusal over {topic}": _OTHER_MODEL for topic in _REFUSALS.values()},
}


@dataclass(frozen=True)
class NoVerdict:
    """`reason` is one of our own few words, never text from the reply."""

    reason: str

    @property
    def remedy(self) -> str:
        return _REMEDIES.get(self.reason, "")


@dataclass(frozen=True)
class Inquiry(Generic[T]):
    """A first message. A reply that draws `objections` is sent back with them."""

    message: str
    objections: Callable[[T], Iterable[str]] = lambda reply: ()


@dataclass(frozen=True)
class Toolbox:
    """Each tool is a Struct: its docstring describes it, and `use` gets an instance of it.

    `turns` and `tokens` are the budget of one conversation. Tokens count each time they are sent.
    """

    tools: Sequence[type[msgspec.Struct]]
    use: Callable[[msgspec.Struct], str]
    turns: int
    tokens: float


_NO_TOOLS = Toolbox(tools=(), use=str, turns=1, tokens=math.inf)


@dataclass(frozen=True)
class Claude:
    api_key: str
    model: str
    concurrency: int
    retries: int
    total_seconds: float

    def ask_each(self, system: str, messages: Sequence[str], reply: type[T]) -> list[T | NoVerdict]:
        """Send each message by itself, with no tools."""
        inquiries = [Inquiry[T](message) for message in messages]
        return self.investigate_each(system, inquiries, reply, _NO_TOOLS)

    def investigate_each(
        self, system: str, inquiries: Sequence[Inquiry[T]], reply: type[T], toolbox: Toolbox
    ) -> list[T | NoVerdict]:
        """Hold one conversation for each inquiry, so that none can influence another."""
        logging.getLogger("anthropic").setLevel(logging.WARNING)  # its debug log quotes requests
        _log.debug("Starting %d conversations with %s.", len(inquiries), self.model)
        if not inquiries:
            return []
        request = self._request(system, reply, toolbox)
        conversations = [
            _Conversation(
                request=request, inquiry=inquiry, reply=reply, toolbox=toolbox, retries=self.retries
            )
            for inquiry in inquiries
        ]
        return asyncio.run(self._hold_each(conversations))

    def _request(self, system: str, reply: type, toolbox: Toolbox) -> dict[str, Any]:
        """Return the arguments that every turn of every conversation shares."""
        request: dict[str, Any] = {
            "model": self.model,
            "max_tokens": MAX_REPLY_TOKENS,
            "system": system,
            "output_config": {"format": {"type": "json_schema", "schema": _schema(reply)}},
        }
        if workspace := os.environ.get("ANTHROPIC_WORKSPACE_ID", "").strip():
            request["workspace_id"] = workspace
        if toolbox.tools:
            request |= {
                "tools": [_tool_definition(tool) for tool in toolbox.tools],
                "cache_control": {"type": "ephemeral"},  # every turn repeats the turns before it
                "max_tokens": MAX_TURN_TOKENS,
                "timeout": TURN_SECONDS,
            }
        return request

    async def _hold_each(self, conversations: "Sequence[_Conversation[T]]") -> list[T | NoVerdict]:
        slots = asyncio.Semaphore(self.concurrency)
        async with anthropic.AsyncAnthropic(
            api_key=self.api_key, max_retries=self.retries, timeout=REQUEST_SECONDS
        ) as client:

            async def hold(conversation: "_Conversation[T]") -> T | NoVerdict:
                async with slots:
                    return await conversation.hold(client)

            tasks = [asyncio.create_task(hold(conversation)) for conversation in conversations]
            # The SDK obeys Retry-After without a cap, so the deadline has to cancel its waits.
            _, late = await asyncio.wait(tasks, timeout=self.total_seconds)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)
        return [NoVerdict("out of time") if task in late else task.result() for task in tasks]


@dataclass(frozen=True)
class _BilledResponse:
    message: Message
    tokens: int
    """Those of every attempt at the turn."""


@dataclass(frozen=True)
class _Conversation(Generic[T]):
    request: Mapping[str, Any]
    inquiry: Inquiry[T]
    reply: type[T]
    toolbox: Toolbox
    retries: int

    async def hold(self, client: anthropic.AsyncAnthropic) -> T | NoVerdict:
        try:
            return await self._take_turns(client)
        except anthropic.APIStatusError as error:
            _log.debug("Claude answered HTTP %d.", error.status_code)
            return NoVerdict(f"HTTP {error.status_code}")
        except anthropic.APIError:
            return NoVerdict("no connection")
        except (ValueError, AttributeError, TypeError):  # the SDK passes a strange body through
            return NoVerdict("malformed reply")

    async def _take_turns(self, client: anthropic.AsyncAnthropic) -> T | NoVerdict:
        messages: list[MessageParam] = [{"role": "user", "content": self.inquiry.message}]
        turns_left = self.toolbox.turns
        tokens_left = self.toolbox.tokens
        is_last_turn = False
        while True:
            billed = await self._send(client, messages, is_last_turn)
            response = billed.message
            follow_up: list[TextBlockParam | ToolResultBlockParam] = []
            if response.stop_reason == "tool_use" and self.toolbox.tools:
                follow_up.extend(self._tool_results(response))
            elif response.stop_reason == "end_turn":
                reply = self._parse_reply(response)
                for objection in self.inquiry.objections(reply):
                    follow_up.append({"type": "text", "text": objection})
                if not follow_up:
                    return reply
            else:
                return NoVerdict(_why_stopped(response))
            turns_left -= 1
            tokens_left -= billed.tokens
            if is_last_turn or turns_left == 0:
                return NoVerdict("over budget")
            # A turn costs at least as much as the one before, so this leaves room for an answer.
            is_last_turn = turns_left == 1 or tokens_left < 2 * billed.tokens
            if is_last_turn:
                follow_up.append({"type": "text", "text": _LAST_TURN})
            messages.append({"role": "assistant", "content": response.content})
            messages.append({"role": "user", "content": follow_up})

    async def _send(
        self, client: anthropic.AsyncAnthropic, messages: list[MessageParam], is_last_turn: bool
    ) -> _BilledResponse:
        """Take one turn. The SDK retries a failed request, but not a missed schema."""
        request = dict(self.request)
        if is_last_turn:
            request["tool_choice"] = {"type": "none"}
        responses: list[Message] = []

        async def attempt() -> Message:
            response: Message = await client.messages.create(messages=messages, **request)
            responses.append(response)
            return response

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_result(_missed_schema),
            stop=tenacity.stop_after_attempt(1 + self.retries),
        )
        with suppress(tenacity.RetryError):  # the last response says why it is no answer
            await retrying(attempt)
        tokens = sum(_token_count(response.usage) for response in responses)
        return _BilledResponse(message=responses[-1], tokens=tokens)

    def _parse_reply(self, response: Message) -> T:
        text = "".join(block.text for block in response.content if block.type == "text")
        return msgspec.json.decode(text, type=self.reply)

    def _tool_results(self, response: Message) -> list[ToolResultBlockParam]:
        calls = [block for block in response.content if block.type == "tool_use"]
        results = [self._use_tool(call) for call in calls[:MAX_CALLS]]
        refusals = [_tool_result(call, _BAD_CALL, is_error=True) for call in calls[MAX_CALLS:]]
        return results + refusals

    def _use_tool(self, call: ToolUseBlock) -> ToolResultBlockParam:
        tool = next((tool for tool in self.toolbox.tools if tool.__name__ == call.name), None)
        if tool is None:
            return _tool_result(call, _BAD_CALL, is_error=True)
        try:
            arguments = msgspec.convert(call.input, tool)
            return _tool_result(call, self.toolbox.use(arguments), is_error=False)
        except msgspec.ValidationError as error:
            return _tool_result(call, str(error), is_error=True)


def _tool_result(call: ToolUseBlock, text: str, *, is_error: bool) -> ToolResultBlockParam:
    return {"type": "tool_result", "tool_use_id": call.id, "content": text, "is_error": is_error}


def _missed_schema(response: Message) -> bool:
    return response.stop_reason == "schema_enforcement_failed"


def _why_stopped(response: Message) -> str:
    if _missed_schema(response):
        return "malformed reply"
    if response.stop_reason != "refusal":
        return "cut off"
    category = response.stop_details.category if response.stop_details else None
    if category in _REFUSALS:
        return f"refusal over {_REFUSALS[category]}"
    return "refusal"


def _token_count(usage: Usage) -> int:
    written_to_cache = usage.cache_creation_input_tokens or 0
    read_from_cache = usage.cache_read_input_tokens or 0
    return usage.input_tokens + written_to_cache + read_from_cache + usage.output_tokens


def _schema(struct: type) -> dict[str, Any]:
    """Return a Struct's JSON schema with its own fields at the top, and not behind a $ref."""
    definitions = msgspec.json.schema(struct)["$defs"]
    schema: dict[str, Any] = definitions.pop(struct.__name__)
    if definitions:
        schema["$defs"] = definitions
    return schema


def _tool_definition(tool: type) -> ToolParam:
    schema = _schema(tool)
    description = schema.pop("description")
    return {"name": tool.__name__, "description": description, "input_schema": schema}
