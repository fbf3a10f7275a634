"""The one kind of case that all the checks of text have: requests, each with its right reply."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, ClassVar, Self

from mlx_referee.compare.checks.behaviour.expected import ExpectedReply, quoted, reply_difference
from mlx_referee.compare.checks.case import CheckCase, SideReading
from mlx_referee.compare.checks.checked_side import CheckedSide
from mlx_referee.completions import CompletionRequest, DeclinedError, EngineSetup
from mlx_referee.errors import Code, RunError
from mlx_referee.measure.drivers.completions.client import Reply

_SHOWN_SCRIPT = 24
_ENTRIES = {"stream": "streamed", "whole": "returned whole", "command": "through the command line"}


@dataclass(frozen=True, kw_only=True)
class TextProbe:
    """One request. With nothing `expected`, the sides are held only to each other."""

    about: str
    request: CompletionRequest
    expected: ExpectedReply | None
    script_text: str = ""

    def describe(self) -> str:
        settings: dict[str, Any] = self.request.given()
        script = settings.pop("script", ())
        if self.request.tools:
            settings["tools"] = [tool["function"]["name"] for tool in self.request.tools]
        description = f"{self.about}: {quoted(settings)}"
        if self.script_text:
            description += f", made to write {quoted(self.script_text)}"
            if len(script) <= _SHOWN_SCRIPT:
                description += f" as the tokens {list(script)}"
        return description

    def fault(self, reply: Reply) -> str:
        return self.expected.fault(reply) if self.expected else ""


@dataclass(frozen=True, kw_only=True, eq=False)
class ReplyCase(CheckCase[list[Reply]]):
    probes: tuple[TextProbe, ...]
    setup: EngineSetup = field(default_factory=EngineSetup)
    is_lenient: bool = False
    """Whether released engines are known to miss our answer.

    A side that misses it is then held only to the other side. A fix is still called a fix, but a
    comparison that has nothing to do with it is not headed "already broken".
    """
    may_not_load: bool = False
    """Whether the subject names a part of an engine that some releases lack."""

    MUST_MATCH: ClassVar[bool] = True

    def describe(self) -> str:
        way = _ENTRIES[self.setup.entry]
        settings = self.setup.given()
        settings.pop("entry", None)
        if settings.pop("batched", False):
            way += ", in one batch"
        if settings:
            way += f", with {quoted(settings)}"
        if len(self.probes) <= 2:
            return f"{'; and '.join(probe.describe() for probe in self.probes)} ({way})"
        abouts = "; ".join(probe.about for probe in self.probes)
        return f"{len(self.probes)} requests ({way}): {abouts}"

    def observe(self, side: CheckedSide) -> list[Reply]:
        if self.may_not_load:
            self._load_or_decline(side)
        requests = [probe.request for probe in self.probes]
        replies = side.complete(self.subject, self.setup, requests)
        if self.check == "prompt" and any(reply.ending.prompt is None for reply in replies):
            raise DeclinedError("it does not show the prompt's tokens")
        return replies

    def read(
        self, seen: list[Reply], base: list[Reply] | None, head: list[Reply] | None
    ) -> SideReading:
        for probe, reply in zip(self.probes, seen, strict=True):
            if fault := probe.fault(reply):
                return SideReading(None if self.is_lenient else False, fault + self._naming(probe))
        if any(probe.expected is None for probe in self.probes):
            return SideReading(None, "replies, and we have no answer to hold it to")
        return SideReading(True, "gives our own answer")

    def difference(self, base: list[Reply], head: list[Reply]) -> str:
        if self.read(base, base, head).right and not self.read(head, base, head).right:
            return ""  # HEAD's reading says it all
        for probe, old, new in zip(self.probes, base, head, strict=True):
            is_fixed = probe.fault(old) and not probe.fault(new)
            if not is_fixed and (difference := reply_difference(old, new)):
                return f"HEAD {difference}{self._naming(probe)}."
        return ""

    def smaller(self) -> Iterator[Self]:
        """Yield each request alone, and then each after the one that may have left something."""
        if len(self.probes) > 1:
            for probe in self.probes:
                yield replace(self, probes=(probe,))
        if len(self.probes) > 2:
            for pair in pairwise(self.probes):
                yield replace(self, probes=pair)

    def tokens(self) -> tuple[int, int]:
        prefill = sum(_prompt_length(probe) for probe in self.probes)
        decode = sum(probe.request.max_tokens for probe in self.probes)
        return prefill, decode

    def _load_or_decline(self, side: CheckedSide) -> None:
        try:
            side.traits(self.subject)
        except RunError as error:
            if error.code is not Code.CRASHED:
                raise
            raise DeclinedError(f"it cannot load {self.subject.title}", raised=True) from None

    def _naming(self, probe: TextProbe) -> str:
        return f", for {probe.about}" if len(self.probes) > 1 else ""


def _prompt_length(probe: TextProbe) -> int:
    if probe.expected and probe.expected.prompts:
        return len(probe.expected.prompts[0])
    request = probe.request
    characters = len(quoted([request.text, request.messages, request.tools]))
    return len(request.tokens) or characters // 3
