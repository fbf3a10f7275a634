"""Ollama's own API, the only one in which it takes raw text and gives log-probabilities."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from mlx_referee.completions import DeclinedError
from mlx_referee.serving import (
    OLLAMA_REQUEST_OPTIONS,
    OLLAMA_TEMPLATE,
    OLLAMA_VARIABLES,
    SERVED_NAME,
)
from mlx_referee.worker.servers.api import Api, Chunk, Query, TokenReport, as_word, converted
from mlx_referee.worker.servers.connection import ServerError
from mlx_referee.worker.servers.openai import finish_reason

_OUR_MODEL = "compared"
_MOST_BEST_TOKENS = 20
_MOST_REPEATS = 30
"""After so many of one token, Ollama ends a reply and does not say that it has."""
_HEADER_BYTES = 32 << 20


class _OllamaMessage(msgspec.Struct):
    content: str = ""


class _OllamaReply(msgspec.Struct):
    done: bool
    response: str = ""
    message: _OllamaMessage | None = None
    logprobs: list[TokenReport] | None = None
    done_reason: str = ""
    prompt_eval_count: int | None = None
    eval_count: int = 0


class _OllamaModel(msgspec.Struct):
    name: str


class _OllamaModels(msgspec.Struct):
    models: list[_OllamaModel]


@dataclass(kw_only=True)
class OllamaApi(Api):
    model: str = _OUR_MODEL
    runner_options: dict[str, Any] = field(default_factory=dict)

    def flags(self) -> list[str]:
        return []

    def variables(self) -> dict[str, str]:
        given = self.options.keys() & OLLAMA_VARIABLES
        return {f"OLLAMA_{name.upper()}": as_word(self.options[name]) for name in given}

    def prepare(self, weights: Path, places: Mapping[str, str]) -> None:
        self.runner_options = {"num_ctx": int(places["context"])}  # it would cut a longer prompt
        if self.server.url:
            self.model = self._served_name()
        else:
            self.runner_options["num_thread"] = int(places["threads"])
            self._import(weights, places)
        given = self.options.keys() & OLLAMA_REQUEST_OPTIONS
        self.runner_options |= {name: self.options[name] for name in given}
        loading = {"model": self.model, "stream": False, "options": self.runner_options}
        self.connection.ask("/api/generate", loading, self.server.start_seconds)

    def send(self, query: Query) -> Iterator[Chunk]:
        request = query.request
        self.require_settings(request.sampling)
        path = "/api/chat" if request.messages else "/api/generate"
        texts = []
        for reply in self.replies(path, self._body(query), query, _OllamaReply):
            if request.logprobs and reply.response and not reply.logprobs:
                raise DeclinedError("it gives no log-probabilities")
            yield self._chunk(reply)
            if reply.done:
                return
            texts.append(reply.response.strip())
        if len(texts) >= _MOST_REPEATS and len(set(texts[-_MOST_REPEATS:])) == 1:
            yield Chunk(reason="stop", output_tokens=len(texts))

    def _body(self, query: Query) -> dict[str, Any]:
        request = query.request
        sampling = request.sampling
        body: dict[str, Any] = {
            "model": self.model,
            "stream": query.is_streamed,
            "options": {
                **self.runner_options,
                "num_predict": request.max_tokens,
                "temperature": sampling.temperature,
                "top_k": sampling.top_k,
                "top_p": sampling.top_p,
                "min_p": sampling.min_p,
                "repeat_penalty": sampling.repetition_penalty,
                "presence_penalty": sampling.presence_penalty,
                "frequency_penalty": sampling.frequency_penalty,
                "stop": request.stop_strings,
                "seed": query.seed,
            },
        }
        if request.logprobs:
            body |= {"logprobs": True, "top_logprobs": min(request.top_tokens, _MOST_BEST_TOKENS)}
        if request.messages:
            body |= {
                "messages": request.messages,
                "tools": request.tools,
                "think": request.thinking,
            }
        else:
            body |= {"prompt": self.prompt_of(request), "raw": True}
        return body

    def _chunk(self, reply: _OllamaReply) -> Chunk:
        return Chunk(
            text=reply.message.content if reply.message else reply.response,
            written=self.written_tokens(reply.logprobs),
            reason=finish_reason(reply.done_reason),
            prompt_tokens=reply.prompt_eval_count,
            output_tokens=reply.eval_count if reply.done else None,
        )

    def _import(self, weights: Path, places: Mapping[str, str]) -> None:
        """Import a hollow file with the model's header, and then put a link in its place.

        So there is no copy. A link cannot be imported, since Ollama sets the time of its blobs.
        """
        digest = places["sha256"]
        blob = Path(places["scratch"], ".ollama/models/blobs", f"sha256-{digest}")
        blob.parent.mkdir(parents=True, exist_ok=True)
        blob.unlink(missing_ok=True)
        with weights.open("rb") as model, blob.open("wb") as hollow:
            hollow.write(model.read(_HEADER_BYTES))
            hollow.truncate(weights.stat().st_size)
        body = {"model": self.model, "files": {weights.name: f"sha256:{digest}"}, "stream": False}
        if template := self.options.get(OLLAMA_TEMPLATE):
            body["template"] = template
        self.connection.ask("/api/create", body, self.server.start_seconds)
        if not self._has_layer(digest, blob.parent.with_name("manifests")):
            raise ServerError("rewrote the model as it imported it. Name its URL in its place.")
        blob.unlink()
        blob.symlink_to(weights.resolve())

    def _has_layer(self, digest: str, manifests: Path) -> bool:
        """If not, Ollama would run the hollow file."""
        return any(digest in path.read_text() for path in manifests.rglob(f"{self.model}/latest"))

    def _served_name(self) -> str:
        if name := self.options.get(SERVED_NAME):
            return str(name)
        listing = self.connection.ask("/api/tags", None, self.server.stall_seconds)
        models = converted(listing, _OllamaModels).models
        if len(models) != 1:
            raise ServerError(
                f"has {len(models)} models. Name one with --option {SERVED_NAME}=NAME."
            )
        return models[0].name
