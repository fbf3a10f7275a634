"""OpenAI's API. Servers extend it in different ways, so each extension is tried at the start."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any
from uuid import uuid4

import msgspec

from mlx_referee.completions import DeclinedError, FinishReason
from mlx_referee.serving import SERVED_NAME
from mlx_referee.worker.servers.api import Api, Chunk, Query, TokenReport, WrittenToken, converted
from mlx_referee.worker.servers.connection import RefusalError, ServerError

_TEXT_PATH = "/v1/completions"
_CHAT_PATH = "/v1/chat/completions"
_MLX_LM_MODEL = "default_model"
_BANNED = -100
EXTENSIONS: dict[str, Sequence[object]] = {
    "top_k": (0, -1),
    "min_p": (0.0,),
    "repetition_penalty": (1.0,),
    "repeat_penalty": (1.0,),
    "ignore_eos": (False,),
    "logit_bias": ({},),
    "cache_prompt": (True,),
    "cache_salt": ("referee",),
    "return_token_ids": (True,),
    "chat_template_kwargs": ({},),
}
"""Each extension, with the values that leave the model alone on one server or another."""
_IN_USE: dict[str, object] = {"logit_bias": {"0": -1}, "min_p": 0.01}
"""These are tried in earnest, since vLLM with a drafter refuses them only then."""
_MOST_BEST_TOKENS = (256, 20, 11, 5)
_SHOWN_MODELS = 8


class _Logprobs(msgspec.Struct):
    """It has `content`, or else the three lists of the older API for text."""

    content: list[TokenReport] | None = None
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def reports(self) -> list[TokenReport]:
        rows = zip(self.tokens, self.token_logprobs, self.top_logprobs or (), strict=False)
        return self.content or [
            TokenReport(token=token, logprob=logprob, top_logprobs=_as_reports(best or {}))
            for token, logprob, best in rows
        ]


def _as_reports(logprobs: Mapping[str, float | None]) -> list[TokenReport]:
    return [TokenReport(token=token, logprob=logprob) for token, logprob in logprobs.items()]


class _ChatText(msgspec.Struct):
    content: str | None = None


class _OpenAiChoice(msgspec.Struct):
    text: str | None = None
    message: _ChatText | None = None
    delta: _ChatText | None = None
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _TokenUsage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _OpenAiReply(msgspec.Struct):
    choices: list[_OpenAiChoice]
    model: str | None = None
    usage: _TokenUsage | None = None


class _ServedModel(msgspec.Struct):
    id: str


class _ServedModels(msgspec.Struct):
    data: list[_ServedModel]


@dataclass(frozen=True)
class LogprobsForm:
    """How a server is asked for log-probabilities, and how many it gives."""

    most: int
    is_a_switch: bool
    """Whether `logprobs` is true, with the count in `top_logprobs`, as for a chat."""

    def asking_for(self, count: int, *, in_a_chat: bool = False) -> dict[str, Any]:
        count = min(count, self.most)
        if self.is_a_switch or in_a_chat:
            return {"logprobs": True, "top_logprobs": count}
        return {"logprobs": count}


@dataclass(kw_only=True)
class OpenAiApi(Api):
    model: str = ""
    extensions: dict[str, object] = field(default_factory=dict)

    MAY_BE_MLX_LM = True

    def prepare(self, weights: Path, places: Mapping[str, str]) -> None:
        self.model = self._served_name()
        self._try({}, is_required=True)
        self.extensions = self._find_extensions()
        self.settings.add("logit_bias")
        self.settings -= EXTENSIONS.keys() - self.extensions.keys()
        if self.server.api != "mlx-lm-server":
            self.takes_tokens = self._reads_tokens()

    def send(self, query: Query) -> Iterator[Chunk]:
        request = query.request
        self.require_settings(request.sampling)
        body = self._body(query)
        if not request.logprobs:
            return self._chunks(query, body)
        form = self._logprobs_form
        if form is None:
            raise DeclinedError("it gives no log-probabilities")
        asked = form.asking_for(request.top_tokens, in_a_chat=bool(request.messages))
        chunks = self._chunks(query, body | asked)
        if form.is_a_switch:
            return (self._with_written_tokens(chunk, query, body) for chunk in chunks)
        return chunks

    def _with_written_tokens(self, chunk: Chunk, query: Query, body: dict[str, Any]) -> Chunk:
        """With `top_logprobs`, mlx_lm.server puts any one of those where the written token goes."""
        tokens = [max(each.best, key=each.best.__getitem__) for each in chunk.written if each.best]
        if query.request.sampling.temperature:  # the same seed draws the same tokens again
            (again,) = self._chunks(query, body | {"logprobs": True})
            if again.text != chunk.text:
                raise DeclinedError("it does not say which token it drew")
            tokens = [each.token for each in again.written]
        written = [
            WrittenToken(token, each.best.get(token), each.best)
            for token, each in zip(tokens, chunk.written, strict=False)
        ]
        return replace(chunk, written=written)

    def _body(self, query: Query) -> dict[str, Any]:
        request = query.request
        sampling = request.sampling
        biases = dict(sampling.logit_bias)
        if query.holds_length:
            biases |= dict.fromkeys(self.vocabulary.end_tokens, _BANNED)
        wanted = {
            "top_k": sampling.top_k or self.extensions.get("top_k"),
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "repeat_penalty": sampling.repetition_penalty,
            "ignore_eos": query.holds_length,
            "logit_bias": biases,
            "cache_prompt": query.uses_cache,
            "cache_salt": "referee" if query.uses_cache else uuid4().hex,
        }
        if request.thinking is not None:
            wanted["chat_template_kwargs"] = {"enable_thinking": request.thinking}
        body: dict[str, Any] = {
            "model": self.model,
            "max_tokens": request.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "stream": query.is_streamed,
            **{name: wanted.get(name, neutral) for name, neutral in self.extensions.items()},
            **(self.options if self.server.url else {}),
        }
        if request.messages:
            body["messages"] = request.messages
        else:
            body["prompt"] = self.prompt_of(request)
        if request.tools:
            body["tools"] = request.tools
        if request.stop_strings:
            body["stop"] = request.stop_strings
        if query.is_streamed:
            body["stream_options"] = {"include_usage": True}
        # A seed turns mlx_lm.server's batching off.
        if query.is_always_seeded or (sampling.temperature and not query.is_timed):
            body["seed"] = query.seed
        return body

    def _chunks(self, query: Query, body: dict[str, Any]) -> Iterator[Chunk]:
        path = _CHAT_PATH if query.request.messages else _TEXT_PATH
        return map(self._chunk, self.replies(path, body, query, _OpenAiReply))

    def _chunk(self, reply: _OpenAiReply) -> Chunk:
        choice = reply.choices[0] if reply.choices else _OpenAiChoice()
        said = choice.message or choice.delta or _ChatText(choice.text)
        token_ids = choice.token_ids or []
        reports = choice.logprobs.reports() if choice.logprobs else []
        for report, token in zip(reports, token_ids, strict=False):
            report.id = token
        usage = reply.usage or _TokenUsage()
        details = usage.prompt_tokens_details or _PromptDetails()
        written = self.written_tokens(reports)
        if len(written) < (usage.completion_tokens or 0):  # it may leave out parts of characters
            written = list(takewhile(lambda each: self.vocabulary.is_whole(each.token), written))
        return Chunk(
            text=said.content or "",
            written=written or list(map(WrittenToken, token_ids)),
            reason=finish_reason(choice.finish_reason),
            prompt_tokens=usage.prompt_tokens,
            output_tokens=usage.completion_tokens,
            cached_tokens=details.cached_tokens or 0,
        )

    def _served_name(self) -> str:
        if name := self.options.get(SERVED_NAME):
            return str(name)
        if self.server.api == "mlx-lm-server" or self._answers_as(_MLX_LM_MODEL):
            return _MLX_LM_MODEL
        listing = self.connection.ask("/v1/models", None, self.server.stall_seconds)
        names = [model.id for model in converted(listing, _ServedModels).data]
        if len(names) != 1:
            raise ServerError(
                f"has {len(names)} models: {', '.join(names[:_SHOWN_MODELS])[:300]}. Name one with"
                f" --option {SERVED_NAME}=NAME."
            )
        return names[0]

    def _answers_as(self, name: str) -> bool:
        """mlx_lm.server lists what it could load. Only one name means what it was started with."""
        try:
            reply = self._try({"model": name}, is_required=True)
        except ServerError:
            return False
        return reply is not None and reply.model == name

    def _find_extensions(self) -> dict[str, object]:
        all_at_once = {name: values[0] for name, values in EXTENSIONS.items()}
        if self._try(all_at_once | _IN_USE):
            return all_at_once
        found = {}
        for name, values in EXTENSIONS.items():
            for value in values:
                if self._try({name: _IN_USE.get(name, value)}):
                    found[name] = value
                    break
        return found

    def _reads_tokens(self) -> bool:
        tokens = self.vocabulary.tokens_of("One, two, three")
        try:
            reply = self._try({"prompt": tokens})
        except ServerError:  # some answer a list with a crash of that one request
            return False
        return bool(reply and reply.usage and reply.usage.prompt_tokens == len(tokens))

    @cached_property
    def _logprobs_form(self) -> LogprobsForm | None:
        for most in _MOST_BEST_TOKENS:
            for is_a_switch in (False, True):
                form = LogprobsForm(most, is_a_switch)
                reply = self._try(form.asking_for(most))
                if reply and any(len(each.best) > 1 for each in self._chunk(reply).written):
                    return form
        return None

    def _try(self, extra: Mapping[str, object], is_required: bool = False) -> _OpenAiReply | None:
        """Return None if the server refuses a small request with these keys."""
        body = {"model": self.model, "prompt": "One, two,", "max_tokens": 1, "temperature": 0}
        seconds = self.server.start_seconds if is_required else self.server.stall_seconds
        try:
            reply = self.connection.ask(_TEXT_PATH, body | dict(extra), seconds)
        except RefusalError:
            if is_required:
                raise
            return None
        return converted(reply, _OpenAiReply)


def finish_reason(word: str | None) -> FinishReason | None:
    if not word:
        return None
    if word not in ("length", "stop", "tool_calls"):
        raise ServerError(f"stopped early, and gives the reason {word[:40]!r}.")
    return "length" if word == "length" else "stop"
