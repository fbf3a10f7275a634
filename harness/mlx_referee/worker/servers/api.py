"""What the servers' APIs have in common: one HTTP request, and the chunks of its reply."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import msgspec

from mlx_referee.completions import (
    FAR,
    CompletionRequest,
    DeclinedError,
    FinishReason,
    SamplerSettings,
)
from mlx_referee.serving import Server
from mlx_referee.worker.servers.connection import Connection, ServerError
from mlx_referee.worker.servers.vocabulary import Vocabulary

T = TypeVar("T")
_COMMON_SETTINGS = {
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
}


@dataclass(frozen=True, kw_only=True)
class Query:
    """One HTTP request. Its `request` has no script."""

    request: CompletionRequest
    seconds: float
    """How long the server may stay silent."""
    is_streamed: bool = False
    uses_cache: bool = True
    seed: int | None = None
    is_timed: bool = False
    is_always_seeded: bool = False

    @property
    def holds_length(self) -> bool:
        """Whether to keep the server from its end tokens. That may alter its log-probabilities."""
        return not (self.request.stops_at_end or self.request.logprobs)


class WrittenToken(NamedTuple):
    """A token that a server wrote, with the best ones at that position."""

    token: int
    logprob: float | None = None
    best: Mapping[int, float] = {}


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """A part of a reply, or the whole. It has no `written` if the server gives only text."""

    text: str = ""
    written: Sequence[WrittenToken] = ()
    reason: FinishReason | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int = 0


class TokenReport(msgspec.Struct):
    """A token with its log-probability, in the form of OpenAI's chat API, which most share."""

    token: str = ""
    id: int | None = None
    logprob: float | None = None
    top_logprobs: "list[TokenReport] | None" = None


@dataclass(kw_only=True)
class Api(ABC):
    server: Server
    connection: Connection
    vocabulary: Vocabulary
    options: Mapping[str, Any]
    takes_tokens: bool = False
    settings: set[str] = field(default_factory=_COMMON_SETTINGS.copy)
    """Those of `SamplerSettings` that it can be sent."""

    CAN_SKIP_THE_CACHE: ClassVar[bool] = False
    """Whether a request can keep it from its prefix cache."""
    ALWAYS_HOLDS_LENGTH: ClassVar[bool] = False
    """Whether a query that `holds_length` is sure to get all of its tokens."""
    REPORTS_BEFORE_BIAS: ClassVar[bool] = False
    """Whether its log-probabilities are those from before `logit_bias`."""
    MAY_BE_MLX_LM: ClassVar[bool] = False

    def flags(self) -> list[str]:
        """Turn the options into flags: `true` is a bare one, and `false` its --no- form."""
        words = []
        for name, value in self.options.items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                words += [f"--{flag}", as_word(value)]
        return words

    def variables(self) -> dict[str, str]:
        return {}

    @abstractmethod
    def prepare(self, weights: Path, places: Mapping[str, str]) -> None:
        """Get a healthy server ready for requests. `places` fills an engine.toml's braces."""

    @abstractmethod
    def send(self, query: Query) -> Iterator[Chunk]: ...

    def require_settings(self, sampling: SamplerSettings) -> None:
        if lacking := sampling.given().keys() - self.settings:
            raise DeclinedError(f"its API has no {min(lacking)}")

    def prompt_of(self, request: CompletionRequest) -> str | Sequence[int]:
        if request.text:
            return request.text
        return request.tokens if self.takes_tokens else self.vocabulary.prompt_text(request.tokens)

    def replies(self, path: str, body: object, query: Query, kind: type[T]) -> Iterator[T]:
        """Yield each event of a stream, or else the one whole reply."""
        if query.is_streamed:
            for event in self.connection.stream(path, body, query.seconds):
                yield converted(event, kind)
        else:
            yield converted(self.connection.ask(path, body, query.seconds), kind)

    def tokens_in(self, text: str) -> list[WrittenToken]:
        return list(map(WrittenToken, self.vocabulary.tokens_of(text)))

    def written_tokens(self, reports: Sequence[TokenReport] | None) -> list[WrittenToken]:
        """Give those before the first token that is not known. Later ones would be out of place."""
        written = []
        for report in reports or ():
            token = self._id_of(report)
            if token is None:
                break
            written.append(WrittenToken(token, _finite(report.logprob), self._best_of(report)))
        return written

    def _best_of(self, report: TokenReport) -> dict[int, float]:
        best = {self._id_of(each): _finite(each.logprob) for each in report.top_logprobs or ()}
        return {token: logprob for token, logprob in best.items() if token is not None}

    def _id_of(self, report: TokenReport) -> int | None:
        """Return None for a token that its text does not tell from others."""
        return self.vocabulary.id_of(report.token) if report.id is None else report.id


def converted(reply: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(reply, kind)
    except msgspec.ValidationError as error:
        raise ServerError(f"sent malformed data: {error}.") from None


def as_word(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _finite(logprob: float | None) -> float:
    """JSON has null in the place of infinity and NaN."""
    return -FAR if logprob is None else max(logprob, -FAR)
