"""A runtime.py that does the worker's chores in our way or in a bare way, and times only those.

The bare way is what a contestant could write in its place: no checks, no layers and no new arrays.
Logits are in bfloat16 on every device, so that a CPU rehearses the code that a GPU runs.
"""

import os
import struct
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from time import perf_counter
from typing import Any

import mlx.core as mx
import msgspec
import numpy as np
from mlx_lm.generate import generate_step

from mlx_referee import Context, Request, Token
from mlx_referee.sampling import NOISE_OFFSETS
from mlx_referee.worker.logits import shared_memory
from mlx_referee.worker.submission import SubmissionHost
from stock import Stock, load_weights  # type: ignore[import-not-found]

REQUESTS, REPLIES = map(int, os.environ["MLX_REFEREE_PIPE"].split(","))
pack_length = struct.Struct(">I").pack
pack_bits = struct.Struct("<" + "xxH" * 8).pack
unpack_floats = struct.Struct("<8f").unpack
encode = msgspec.json.Encoder().encode


class StepRequest(msgspec.Struct):
    nonce: str
    tokens: list[int]


class BareSampling:
    """One request's noise and best logits, in buffers that are made once."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._size = len(request._table) - NOISE_OFFSETS
        self._noise = np.empty(self._size, np.float32)
        self._temperature = np.float32(request.temperature)
        halves = np.empty(self._size, np.uint16)
        self._bytes = halves.data.cast("B")
        self._halves = halves.data
        self._least = halves.argmin
        self._reply_start = b'{"nonce":"%s","result":' % _nonce_being_answered().encode()

    def noise(self, position: int) -> Any:
        request = self._request
        start = request._offsets[position]
        np.multiply(request._table[start : start + self._size], self._temperature, self._noise)
        for token in request._stop_tokens:
            self._noise[token] = -np.inf
        return self._noise

    def token(self, chosen: int, logprobs: Any) -> tuple[Any, ...]:
        """No log-probability is above 0, so the best have the least bits."""
        self._bytes[:] = memoryview(logprobs).cast("B")
        halves = self._halves
        ids = []
        bits = []
        for _ in range(8):
            best = int(self._least())
            ids.append(best)
            bits.append(halves[best])
            halves[best] = 0xFFFF
        return 0, chosen, ids, unpack_floats(pack_bits(*bits))

    def reply(self, token: tuple[Any, ...]) -> bytes:
        body = self._reply_start + encode(token) + b"}"
        return pack_length(len(body)) + body


def _nonce_being_answered() -> str:
    frame: Any = sys._getframe()
    while "nonce" not in frame.f_locals:
        frame = frame.f_back
    return str(frame.f_locals["nonce"])


class Timed(Stock):  # type: ignore[misc]
    def __init__(self, model: Any, context: Context) -> None:
        super().__init__(model, context)
        self.way = "ours"
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)
        self._step_ended = 0.0
        self._recent_logits: deque[mx.array] = deque(maxlen=2)
        """Logits have to be freed in either way, so that is kept out of the time between steps."""

    def generate(self, requests: Sequence[Request]) -> Iterator[Token]:
        """Do every chore in the model's thread, where all of it delays the next step."""
        (request,) = requests
        bare = BareSampling(request)
        is_ours = self.way == "ours"
        buffer = request.scaled_noise(0)
        positions = count()

        def sample(logprobs: mx.array) -> mx.array:
            position = min(next(positions), request.max_tokens - 1)
            began = perf_counter()
            noise = request.scaled_noise(position, buffer) if is_ours else bare.noise(position)
            self._note("noise", began)
            return mx.argmax(logprobs + mx.array(noise), axis=-1)

        held = []
        prompt = mx.array(request.tokens)
        steps = generate_step(prompt, self.model, max_tokens=request.max_tokens, sampler=sample)
        for chosen, given in steps:
            logprobs = _fetched(given)
            began = perf_counter()
            token: Any
            if is_ours:
                token = Token.from_logits(0, chosen, logprobs)
            else:
                token = bare.token(chosen, logprobs)
            self._note("best logits", began)

            began = perf_counter()
            if is_ours:
                yield token
            elif self.way == "bare":
                os.write(REPLIES, bare.reply(token))
            else:
                held.append(bare.reply(token))
            self._note("reply", began)
        os.write(REPLIES, b"".join(held))

    def step(self, tokens: list[int]) -> Any:
        """Time all that lies between two steps, of which the referee's own part never changes."""
        if len(tokens) == 1:
            self._note("between steps", self._step_ended)
        logits = _fetched(super().step(tokens))
        self._recent_logits.append(logits)
        self._step_ended = perf_counter()
        return logits

    def _note(self, chore: str, began: float) -> None:
        seconds = perf_counter() - began
        self.seconds[chore].append(seconds)


def _fetched(logits: Any) -> Any:
    """Compute them and bring them to the host, which either way has to."""
    if logits.dtype != mx.bfloat16:
        logits = logits.astype(mx.bfloat16)
    memoryview(logits)
    return logits


def choose_way(host: Any, way: str) -> None:
    host.runtime.way = way
    host.runtime.seconds.clear()


def chore_seconds(host: Any) -> Any:
    return host.runtime.seconds


def take_over(host: Any, steps: int) -> Iterator[None]:
    """Answer the next steps of the speed track, with none of the worker's code."""
    step = host.runtime.step
    shared = shared_memory()
    decode = msgspec.json.Decoder(StepRequest).decode
    size = host.runtime.model.args.vocab_size
    reply = b'{"nonce":"%%s","result":["bfloat16",%d]}' % size
    yield None
    for _ in range(steps):
        request = decode(os.read(REQUESTS, 4096)[4:])
        shared[: 2 * size] = step(request.tokens)
        body = reply % request.nonce.encode()
        os.write(REPLIES, pack_length(len(body)) + body)


def load(weights: Path, context: Context) -> Timed:
    for operation in (choose_way, chore_seconds, take_over):
        setattr(SubmissionHost, operation.__name__, operation)
    return Timed(load_weights(weights, context), context)
