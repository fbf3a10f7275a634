"""The one way to ask Claude: structured replies, with or without tools, and always bounded."""

import asyncio
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import anthropic
import msgspec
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
MAX_TURN_TOKENS, TURN_SECONDS, MAX_CALLS = 16_000, 600, 16
"""The limits of one turn with tools, which may hold a long thought."""
_LAST_TURN = "Your budget is spent. Answer now, from what you have read."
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


_NO_TOOLS = Toolbox((), str, turns=1, tokens=math.inf)


@dataclass(frozen=True)
class Claude:
    api_key: str
    model: str
    concurrency: int
    retries: int
    total_seconds: float

    def ask_each(self, system: str, messages: Sequence[str], reply: type[T]) -> list[T | NoVerdict]:
        inquiries = [Inquiry[T](message) for message in messages]
        return self.investigate_each(system, inquiries, reply, _NO_TOOLS)

    def investigate_each(
        self, system: str, inquiries: Sequence[Inquiry[T]], reply: type[T], toolbox: Toolbox
    ) -> list[T | NoVerdict]:
        """Hold one conversation for each inquiry, so that none can influence another."""
        logging.getLogger("anthropic").setLevel(logging.WARNING)  # its debug log quotes requests
        _log.debug("Starting %d conversations with %s.", len(inquiries), self.model)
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
                "tools": [_definition(tool) for tool in toolbox.tools],
                "cache_control": {"type": "ephemeral"},  # every turn repeats the turns before it
                "max_tokens": MAX_TURN_TOKENS,
                "timeout": TURN_SECONDS,
            }
        conversations = [
            _Conversation(request, inquiry, reply, toolbox, self.retries) for inquiry in inquiries
        ]
        return asyncio.run(self._hold_each(conversations)) if conversations else []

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
        turns, tokens, last = self.toolbox.turns, self.toolbox.tokens, False
        while True:
            response, spent = await self._send(client, messages, last)
            content: list[TextBlockParam | ToolResultBlockParam]
            if response.stop_reason == "tool_use" and self.toolbox.tools:
                calls = [block for block in response.content if block.type == "tool_use"]
                content = [self._result(call, n < MAX_CALLS) for n, call in enumerate(calls)]
            elif response.stop_reason == "end_turn":
                text = "".join(block.text for block in response.content if block.type == "text")
                reply = msgspec.json.decode(text, type=self.reply)
                content = [{"type": "text", "text": why} for why in self.inquiry.objections(reply)]
                if not content:
                    return reply
            else:
                return NoVerdict(_why_stopped(response))
            turns, tokens = turns - 1, tokens - spent
            if last or turns == 0:
                return NoVerdict("over budget")
            # A turn costs at least as much as the one before, so this leaves room for an answer.
            if last := turns == 1 or tokens < 2 * spent:
                content.append({"type": "text", "text": _LAST_TURN})
            messages += [
                {"role": "assistant", "content": response.content},
                {"role": "user", "content": content},
            ]

    async def _send(
        self, client: anthropic.AsyncAnthropic, messages: list[MessageParam], last: bool
    ) -> tuple[Message, int]:
        """Take one turn, and count its tokens. A reply that missed its schema is asked for anew."""
        closing: dict[str, Any] = {"tool_choice": {"type": "none"}} if last else {}
        spent = 0
        for _ in range(1 + self.retries):
            response = await client.messages.create(messages=messages, **self.request, **closing)
            spent += _tokens(response.usage)
            if response.stop_reason != "schema_enforcement_failed":
                break
        return response, spent

    def _result(self, call: ToolUseBlock, allowed: bool) -> ToolResultBlockParam:
        tool = next((tool for tool in self.toolbox.tools if tool.__name__ == call.name), None)
        failed, text = True, f"Make up to {MAX_CALLS} calls at once, of the tools that you have."
        if tool is not None and allowed:
            try:
                failed, text = False, self.toolbox.use(msgspec.convert(call.input, tool))
            except msgspec.ValidationError as error:
                text = str(error)
        return {"type": "tool_result", "tool_use_id": call.id, "content": text, "is_error": failed}


def _why_stopped(response: Message) -> str:
    if response.stop_reason == "refusal":
        category = response.stop_details.category if response.stop_details else None
        return f"refusal over {_REFUSALS[category]}" if category in _REFUSALS else "refusal"
    return "malformed reply" if response.stop_reason == "schema_enforcement_failed" else "cut off"


def _tokens(usage: Usage) -> int:
    cached = (usage.cache_creation_input_tokens or 0) + (usage.cache_read_input_tokens or 0)
    return usage.input_tokens + cached + usage.output_tokens


def _schema(kind: type) -> dict[str, Any]:
    definitions = msgspec.json.schema(kind)["$defs"]
    return {**definitions.pop(kind.__name__), **({"$defs": definitions} if definitions else {})}


def _definition(tool: type) -> ToolParam:
    schema = _schema(tool)
    return {"name": tool.__name__, "description": schema.pop("description"), "input_schema": schema}
