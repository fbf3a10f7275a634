"""Turns completions into a server's requests, and its replies into pieces and endings."""

import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from threading import Thread

from msgspec import structs

from mlx_referee.completions import CompletionRequest, DeclinedError, Ending, EngineSetup, Piece
from mlx_referee.worker.servers.api import Api, Chunk, Query, WrittenToken
from mlx_referee.worker.servers.connection import ServerError
from mlx_referee.worker.servers.prefix_cache import KnownPrefixes

Event = Piece | Ending

_TOKENS_A_STALL = 256
"""For so many tokens of work that may come first, a server may stay silent as long again."""
_SPARE_CHUNKS = 64
_SPARE_TOKENS = 3
_LEAST_HEARD = 0.8
_LEAST_OF_A_TEXT = 0.9
"""Our tokenizer may cut a text into a few more tokens than the server's does."""
_TELLING_TOKENS = 2
_BEST_TOKEN_BIAS = 100.0


@dataclass
class _ReplySoFar:
    """One reply, which may take several HTTP requests."""

    index: int
    request: CompletionRequest
    tokens: list[int] = field(default_factory=list)
    """Those of the pieces that have been sent."""
    unsent_text: str = ""
    counted: int = 0
    """How many tokens the server says that it wrote. Chunks do not tell that."""


class ServerCompleter:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._setup = EngineSetup()
        self._seconds_a_token: list[float] = []
        self._prefixes = KnownPrefixes()
        self._wants_an_empty_cache = False
        self.seed = 0

    def set_up(self, setup: EngineSetup) -> None:
        """A timed request needs no empty cache, since no two of those begin alike."""
        self._wants_an_empty_cache = not (setup.is_timed or self._api.CAN_SKIP_THE_CACHE)
        self._setup = setup

    def complete(self, requests: Sequence[CompletionRequest]) -> Iterator[list[Event]]:
        """Yield whatever has come, as soon as it has."""
        if self._wants_an_empty_cache and self._prefixes.would_serve(requests):
            self._empty_the_cache()
        self._wants_an_empty_cache = False
        if self._setup.batched and len(requests) > 1:
            yield from self._together(requests)
            return
        began = time.monotonic()
        for index, request in enumerate(requests):
            time.sleep(max(began + request.due_seconds - time.monotonic(), 0))
            yield from self._events(_ReplySoFar(index, request), _work_of([request]))

    def _together(self, requests: Sequence[CompletionRequest]) -> Iterator[list[Event]]:
        """Give each request a thread, from the moment at which it is due."""
        arrived = SimpleQueue[list[Event] | Exception]()
        work = _work_of(requests)
        began = time.monotonic()
        failures: list[Exception] = []

        def converse(reply: _ReplySoFar) -> None:
            try:
                for events in self._events(reply, work):
                    arrived.put(events)
            except Exception as error:  # noqa: BLE001 - it is raised again below
                failures.append(error)
                arrived.put(error)

        def send_when_due() -> None:
            for index in sorted(range(len(requests)), key=lambda each: self._due(requests[each])):
                time.sleep(max(began + self._due(requests[index]) - time.monotonic(), 0))
                if not failures:
                    reply = _ReplySoFar(index, requests[index])
                    Thread(target=converse, args=(reply,), daemon=True).start()

        Thread(target=send_when_due, daemon=True).start()
        open_requests = len(requests)
        while open_requests:
            events = arrived.get()
            if isinstance(events, Exception):
                raise events
            if isinstance(events[-1], Ending):
                open_requests -= 1
            yield events

    def _due(self, request: CompletionRequest) -> float:
        """A server's steps cannot be seen, so a request joins after about as long as they take."""
        step_seconds = min(self._seconds_a_token, default=0)  # a long prompt says little of that
        return request.due_seconds + request.joins_after * step_seconds

    def _events(self, reply: _ReplySoFar, work: int) -> Iterator[list[Event]]:
        setup = self._setup
        request = reply.request
        query = Query(
            request=request,
            seconds=self._api.server.stall_seconds * (1 + work / _TOKENS_A_STALL),
            is_streamed=setup.entry == "stream" and not request.logprobs,
            uses_cache=setup.prefix_cache != "none",
            seed=self.seed + reply.index,
            is_timed=setup.is_timed,
            is_always_seeded=setup.seeded,
        )
        return self._read_script(reply, query) if request.script else self._write(reply, query)

    def _write(self, reply: _ReplySoFar, query: Query) -> Iterator[list[Event]]:
        """If a server cannot be kept from its end token, it is asked to go on after that."""
        request = reply.request
        began = time.monotonic()
        first = yield from self._one_request(reply, query)
        last = first
        if not (self._setup.batched or request.stops_at_end):
            self._seconds_a_token.append((time.monotonic() - began) / request.max_tokens)
        while reply.counted < request.max_tokens and not request.stops_at_end:
            is_held = query.holds_length and self._api.ALWAYS_HOLDS_LENGTH
            if last.reason == "length" or is_held or not request.tokens:
                raise ServerError(
                    f"stopped early: it wrote {reply.counted} of the {request.max_tokens} tokens"
                    " that it was asked for. See that its context holds the prompt and the reply."
                )
            rest = structs.replace(
                request,
                tokens=(*request.tokens, *reply.tokens),
                max_tokens=request.max_tokens - reply.counted,
            )
            going_on = replace(query, request=rest, uses_cache=True)
            last = yield from self._one_request(reply, going_on)
        ending = Ending(
            request=reply.index,
            reason=last.reason if request.stops_at_end else "length",
            text=reply.unsent_text,
            prompt_tokens=first.prompt_tokens,
            output_tokens=reply.counted,
            cached_tokens=first.cached_tokens,
        )
        yield [ending]

    def _one_request(self, reply: _ReplySoFar, query: Query) -> Generator[list[Event], None, Chunk]:
        """Return its reason and its counts. The last piece waits for those."""
        most = query.request.max_tokens
        room = reply.counted + most
        outcome = Chunk()
        heard = 0
        held_back: list[WrittenToken] = []
        for chunks, chunk in enumerate(self._send(query), start=1):
            if chunks > 2 * most + _SPARE_CHUNKS:
                raise ServerError(f"sent endless data: {chunks} chunks for {most} tokens.")
            outcome = _with_outcome(outcome, chunk)
            written = chunk.written or self._api.tokens_in(chunk.text)
            heard += max(len(written), 1)
            reply.unsent_text += chunk.text
            held_back += written
            sendable = max(room - 1 - len(reply.tokens), 0)
            ready = held_back[:sendable]
            if ready and chunk.reason is None:
                del held_back[:sendable]
                yield self._pieces(reply, ready)
        reply.counted += _checked_count(outcome, query, heard)
        self._require_the_whole_prompt(outcome, query.request)
        missing = reply.counted - len(reply.tokens)
        if missing > 0:
            yield self._pieces(reply, self._with_stand_ins(held_back, missing, outcome, query))
        self._prefixes.add(reply.request.tokens, reply.tokens)
        return outcome

    def _send(self, query: Query) -> Iterator[Chunk]:
        """mlx_lm.server dies on a prompt that is a whole cached entry."""
        if self._api.MAY_BE_MLX_LM and self._prefixes.holds_exactly(query.request.tokens):
            self._oust_from_the_cache(query)
        return self._api.send(query)

    def _oust_from_the_cache(self, query: Query) -> None:
        """A longer prompt does that if the cache can be trimmed. A second one shows if it can."""
        vocabulary = self._api.vocabulary
        prompt = query.request.tokens
        # A special token does not join the one before it, and no later prompt goes on so.
        special = vocabulary.end_tokens[:1] or prompt[-1:]

        def send_with(*more: int) -> Chunk:
            longer = CompletionRequest(tokens=(*prompt, *more), max_tokens=1)
            (chunk,) = self._api.send(replace(query, request=longer, is_streamed=False))
            return chunk

        first = send_with(*special, *special, *special)
        second = send_with(*special, *vocabulary.tokens_of("0"))
        in_common = (first.prompt_tokens or 0) - 2
        if 0 < second.cached_tokens < in_common:
            self._empty_the_cache()

    def _empty_the_cache(self) -> None:
        list(self._together(self._prefixes.requests_that_empty_it()))

    def _require_the_whole_prompt(self, outcome: Chunk, request: CompletionRequest) -> None:
        """A shorter prompt must not look faster either."""
        if outcome.prompt_tokens is None:
            return
        read = outcome.prompt_tokens
        sent = len(request.tokens)
        least_share = 1 if self._api.takes_tokens else _LEAST_OF_A_TEXT
        if read < sent * least_share - _SPARE_TOKENS:
            raise ServerError(f"read {read:,} of a prompt's {sent:,} tokens. Give it more context.")

    def _with_stand_ins(
        self, named: Sequence[WrittenToken], count: int, outcome: Chunk, query: Query
    ) -> list[WrittenToken]:
        """Put a stand-in for each token that the server counted and did not name."""
        vocabulary = self._api.vocabulary
        stand_in = WrittenToken(vocabulary.tokens_of(" ")[0])
        filled = list(named[:count])
        filled += [stand_in] * (count - len(filled))
        is_at_an_end_token = outcome.reason == "stop" and not query.request.stop_strings
        if is_at_an_end_token and len(named) < count and vocabulary.end_tokens:
            filled[-1] = WrittenToken(vocabulary.end_tokens[0])
        return filled

    def _pieces(self, reply: _ReplySoFar, written: Sequence[WrittenToken]) -> list[Event]:
        pieces: list[Event] = []
        for each in written:
            pieces.append(_piece(reply.index, each, reply.unsent_text))
            reply.unsent_text = ""
            reply.tokens.append(each.token)
        return pieces

    def _read_script(self, reply: _ReplySoFar, query: Query) -> Iterator[list[Event]]:
        """No server can be made to write a given text. So each position is a request of its own."""
        request = reply.request
        if not request.logprobs:
            raise DeclinedError("a server cannot be given what to write")
        for position, token in enumerate(request.script[: request.max_tokens]):
            prompt = (*request.tokens, *request.script[:position])
            scored = self._score_token(prompt, token, query)
            yield [_piece(reply.index, scored, text="")]
            query = replace(query, uses_cache=True)
        yield [Ending(request=reply.index, reason="length")]

    def _score_token(self, prompt: tuple[int, ...], token: int, query: Query) -> WrittenToken:
        api = self._api
        # Without a cache it is held to rounding, so every token counts. Else the last few do.
        last = len(prompt) if self._setup.prefix_cache == "none" else _TELLING_TOKENS
        if not (api.takes_tokens or api.vocabulary.survives_as_text(prompt, last)):
            return WrittenToken(token)
        request = structs.replace(query.request, tokens=prompt, script=(), max_tokens=1)
        if api.REPORTS_BEFORE_BIAS:  # so it can tell this token's, however unlikely that is
            sampling = structs.replace(request.sampling, logit_bias=((token, _BEST_TOKEN_BIAS),))
            request = structs.replace(request, sampling=sampling)
        (chunk,) = self._send(replace(query, request=request))
        self._prefixes.add(prompt, [each.token for each in chunk.written])
        if not chunk.written:
            return WrittenToken(token)
        written = chunk.written[0]
        logprob = written.logprob if written.token == token else written.best.get(token)
        return WrittenToken(token, logprob, written.best)


def _work_of(requests: Sequence[CompletionRequest]) -> int:
    return sum(len(each.tokens) + len(each.text) // 4 + each.max_tokens for each in requests)


def _with_outcome(earlier: Chunk, chunk: Chunk) -> Chunk:
    """The reason and the counts may come in different chunks."""
    if chunk.output_tokens is not None:
        return replace(chunk, reason=chunk.reason or earlier.reason)
    return replace(earlier, reason=chunk.reason) if chunk.reason else earlier


def _checked_count(outcome: Chunk, query: Query, heard: int) -> int:
    """`heard` is about how many tokens came. Some have no text, and some share a chunk."""
    count = outcome.output_tokens
    most = query.request.max_tokens
    if outcome.reason is None:
        raise ServerError("cut its reply short: it ended with no reason.")
    if count is None:
        raise ServerError("gave no count of its tokens, without which no reply can be timed.")
    if count > most:
        raise ServerError(f"wrote {count} tokens, and was asked for {most} at most.")
    is_all_sent = query.is_streamed and not query.request.stop_strings
    if is_all_sent and heard < _LEAST_HEARD * count - _SPARE_TOKENS:
        raise ServerError(f"counts {count} tokens in a reply, but sent about {heard}.")
    return max(count, 1)  # not every server counts an end token


def _piece(index: int, written: WrittenToken, text: str) -> Piece:
    ids = sorted(written.best, key=written.best.__getitem__, reverse=True)
    return Piece(
        request=index,
        token=written.token,
        text=text,
        logprob=written.logprob,
        top_ids=tuple(ids),
        top_logprobs=tuple(written.best[token] for token in ids),
    )
