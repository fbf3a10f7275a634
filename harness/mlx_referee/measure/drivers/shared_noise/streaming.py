"""Has a worker generate one turn, a stint at a time, and checks the form of its tokens."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mlx_referee.errors import Code, UsageError
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.runtime import LoadedRuntime
from mlx_referee.measure.scenarios.running import RunningTurn
from mlx_referee.measure.scenarios.turns import Completion, Turn, TurnResult, history_after
from mlx_referee.sampling import REPORTED_LOGITS


class _SentToken(NamedTuple):
    stream: int
    id: int
    top_ids: list[int]
    top_logits: list[float | None]
    """JSON has no NaN or infinity, so they arrive as None."""


class _Arrival(NamedTuple):
    token: _SentToken
    seconds: float


_TOKEN_OR_END: Any = _SentToken | None


def vocabulary_of(bench: Bench) -> int:
    size = bench.model_setting("vocab_size")
    if size is None:
        raise UsageError(
            "The model's config.json has no vocab_size, which the noise needs. Add it."
        )
    return size


def give_noise(runtime: LoadedRuntime, seed: str, vocabulary: int) -> None:
    runtime.ask("noise", type(None), seed=seed, vocabulary=vocabulary)


class NoisyTurn(RunningTurn):
    def __init__(
        self, runtime: LoadedRuntime, turn: Turn, earlier: Sequence[TurnResult], vocabulary: int
    ) -> None:
        super().__init__(runtime, turn, earlier)
        self._vocabulary = vocabulary
        self._requests = [
            prompt.as_message(history_after(last))
            for prompt, last in zip(turn.prompts, self._before, strict=True)
        ]
        self._wanted = sum(prompt.output_length for prompt in turn.prompts)
        self._arrivals: list[_Arrival] = []
        self._restart_clock_and_peak()

    def _send(self, deadline: float) -> None:
        self._runtime.worker.send("generate", deadline, requests=self._requests)

    def _receive(self, deadline: float) -> None:
        token = self._runtime.worker.receive(_TOKEN_OR_END, deadline)
        if token is None:
            self.busy = False
        elif len(self._arrivals) < self._wanted:
            self._arrivals.append(_Arrival(token, self._runtime.clock.now()))
        else:
            raise self._error(Code.INVALID_TOKEN, "a token came after the last one.")

    def _completions(self) -> list[Completion]:
        streams = self._sorted_by_stream()
        return [self._completion(n, arrivals) for n, arrivals in enumerate(streams)]

    def _sorted_by_stream(self) -> list[list[_Arrival]]:
        prompts = self._turn.prompts
        streams: list[list[_Arrival]] = [[] for _ in prompts]
        for arrival in self._arrivals:
            token = arrival.token
            if not 0 <= token.stream < len(streams):
                raise self._error(Code.INVALID_TOKEN, f"there is no request {token.stream}.")
            stream = streams[token.stream]
            where = f"request {token.stream}, position {len(stream)}"
            if len(stream) == prompts[token.stream].output_length:
                raise self._error(Code.INVALID_TOKEN, f"{where} is past the request's end.")
            if not all(0 <= each < self._vocabulary for each in (token.id, *token.top_ids)):
                raise self._error(Code.INVALID_TOKEN, f"{where} has an id outside the vocabulary.")
            if not _is_a_top(token.top_ids, token.top_logits):
                wanted = f"{REPORTED_LOGITS} different ids with finite logits, best first"
                raise self._error(Code.INVALID_LOGITS, f"{where} does not report {wanted}.")
            stream.append(arrival)
        return streams

    def _completion(self, stream: int, arrivals: Sequence[_Arrival]) -> Completion:
        self._require_full_length(stream, len(arrivals))
        tokens = [arrival.token for arrival in arrivals]
        return Completion(
            turn=self._turn,
            stream=stream,
            before=self._before[stream],
            ids=array("i", [token.id for token in tokens]),
            top_ids=np.array([token.top_ids for token in tokens], np.int32),
            top_logits=np.array([token.top_logits for token in tokens], np.float32),
            arrivals=np.array([arrival.seconds for arrival in arrivals]),
        )


def _is_a_top(ids: Sequence[int], logits: Sequence[Any]) -> bool:
    return (
        len(ids) == len(set(ids)) == len(logits) == REPORTED_LOGITS
        and all(logit is not None and abs(logit) < 1e30 for logit in logits)
        and list(logits) == sorted(logits, reverse=True)
    )
