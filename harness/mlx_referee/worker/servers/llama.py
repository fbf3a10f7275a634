"""llama-server's own API, which takes and gives token ids. Chats go through its OpenAI API."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from mlx_referee.completions import FinishReason
from mlx_referee.serving import SERVED_NAME
from mlx_referee.worker.servers.api import Chunk, Query, TokenReport, WrittenToken
from mlx_referee.worker.servers.openai import EXTENSIONS, LogprobsForm, OpenAiApi

_MOST_BEST_TOKENS = 256


class _Timings(msgspec.Struct):
    prompt_n: int | None = None


class _LlamaReply(msgspec.Struct):
    stop: bool
    content: str = ""
    tokens: list[int] = []
    completion_probabilities: list[TokenReport] = []
    stop_type: str = ""
    tokens_evaluated: int | None = None
    tokens_predicted: int | None = None
    timings: _Timings | None = None


def _bans(tokens: Sequence[int]) -> msgspec.Raw:
    """They are encoded once, since every timed request has them."""
    return msgspec.Raw(msgspec.json.encode([(token, False) for token in sorted(set(tokens))]))


@dataclass(kw_only=True)
class LlamaApi(OpenAiApi):
    _usual_bans: msgspec.Raw = field(init=False)
    _timed_bans: msgspec.Raw = field(init=False)

    CAN_SKIP_THE_CACHE = True
    ALWAYS_HOLDS_LENGTH = True
    REPORTS_BEFORE_BIAS = True
    MAY_BE_MLX_LM = False

    def prepare(self, weights: Path, places: Mapping[str, str]) -> None:
        self.model = str(self.options.get(SERVED_NAME, ""))
        self.takes_tokens = True
        # Not every build heeds ignore_eos. And some end a reply with an error if its bytes are not
        # UTF-8, as sampled ones may be.
        special = self.vocabulary.special_tokens()
        self._usual_bans = _bans(special)
        self._timed_bans = _bans([*special, *self.vocabulary.parts_of_characters()])
        self.settings.add("logit_bias")
        self.extensions = {name: values[0] for name, values in EXTENSIONS.items()}
        self._logprobs_form = LogprobsForm(_MOST_BEST_TOKENS, is_a_switch=False)

    def send(self, query: Query) -> Iterator[Chunk]:
        request = query.request
        if request.messages:
            return super().send(query)
        self.require_settings(request.sampling)
        body: dict[str, Any] = self._body(query) | {
            "n_predict": request.max_tokens,
            "n_probs": request.top_tokens if request.logprobs else 0,
            "logit_bias": self._biases(query),
            "return_tokens": True,
            "seed": query.seed,
        }
        return map(self._own_chunk, self.replies("/completion", body, query, _LlamaReply))

    def _biases(self, query: Query) -> object:
        if query.request.sampling.logit_bias or not query.holds_length:
            return query.request.sampling.logit_bias
        return self._timed_bans if query.is_timed else self._usual_bans

    def _own_chunk(self, reply: _LlamaReply) -> Chunk:
        if not reply.stop:  # a stream names only the last of the tokens of one character
            named = reply.tokens if reply.content.isascii() else ()
            return Chunk(text=reply.content, written=list(map(WrittenToken, named)))
        reason: FinishReason = "length" if reply.stop_type == "limit" else "stop"
        cached = 0
        if reply.tokens_evaluated and reply.timings and reply.timings.prompt_n:
            cached = max(reply.tokens_evaluated - reply.timings.prompt_n, 0)
        return Chunk(
            text=reply.content,
            written=self._with_probabilities(reply),
            reason=reason,
            prompt_tokens=reply.tokens_evaluated,
            output_tokens=reply.tokens_predicted,
            cached_tokens=cached,
        )

    def _with_probabilities(self, reply: _LlamaReply) -> list[WrittenToken]:
        """A token that ends within a character has none, and nor has a draft that was accepted."""
        reported = self.written_tokens(reply.completion_probabilities)
        written = []
        for token in reply.tokens:
            is_reported = reported and reported[0].token == token
            found = reported.pop(0) if is_reported else WrittenToken(token)
            written.append(found if found.best else WrittenToken(token))
        return written
