"""The one way to ask Claude: structured replies, bounded in concurrency, retries and time."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import anthropic
import msgspec

T = TypeVar("T")
MAX_REPLY_TOKENS = 2048
REQUEST_SECONDS = 60


@dataclass(frozen=True)
class NoVerdict:
    """`reason` is one of our own few words, never text from the reply."""

    reason: str


@dataclass(frozen=True)
class Claude:
    api_key: str
    model: str
    concurrency: int
    retries: int
    total_seconds: float

    def ask_each(self, system: str, messages: Sequence[str], reply: type[T]) -> list[T | NoVerdict]:
        """One conversation for each message, so that none can influence another."""
        logging.getLogger("anthropic").setLevel(logging.WARNING)  # its debug log quotes requests
        return asyncio.run(self._ask_each(system, messages, reply)) if messages else []

    async def _ask_each(
        self, system: str, messages: Sequence[str], reply: type[T]
    ) -> list[T | NoVerdict]:
        slots = asyncio.Semaphore(self.concurrency)
        async with anthropic.AsyncAnthropic(
            api_key=self.api_key, max_retries=self.retries, timeout=REQUEST_SECONDS
        ) as client:

            async def ask(message: str) -> T | NoVerdict:
                async with slots:
                    return await self._ask(client, system, message, reply)

            tasks = [asyncio.create_task(ask(message)) for message in messages]
            # The SDK obeys Retry-After without a cap, so the deadline has to cancel its waits.
            _, late = await asyncio.wait(tasks, timeout=self.total_seconds)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)
        return [NoVerdict("out of time") if task in late else task.result() for task in tasks]

    async def _ask(
        self, client: anthropic.AsyncAnthropic, system: str, message: str, reply: type[T]
    ) -> T | NoVerdict:
        schema = msgspec.json.schema(reply)["$defs"][reply.__name__]
        try:
            response = await client.messages.create(
                model=self.model,
                max_tokens=MAX_REPLY_TOKENS,
                system=system,
                messages=[{"role": "user", "content": message}],
                output_config={"format": {"type": "json_schema", "schema": schema}},
            )
            if response.stop_reason != "end_turn":
                return NoVerdict("refusal" if response.stop_reason == "refusal" else "cut off")
            text = "".join(block.text for block in response.content if block.type == "text")
            return msgspec.json.decode(text, type=reply)
        except anthropic.APIStatusError as error:
            return NoVerdict(f"HTTP {error.status_code}")
        except anthropic.APIError:
            return NoVerdict("no connection")
        except (ValueError, AttributeError, TypeError):  # the SDK passes a strange body through
            return NoVerdict("malformed reply")
