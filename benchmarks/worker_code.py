"""What a submission gains by replacing all of the referee's code in its worker.

The model has SmolLM2-135M's layers, random weights, and 151,936 tokens. One worker takes blocks of
steps through our code and through a bare loop by turns, so that both see the same noise. A third
kind of block does not hand over its logits at all: no submission can do that, so it is a bound.
"""

import json
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models import llama
from msgspec.structs import replace

from benchmarks.bench import DENSE, at_most
from benchmarks.short_cases import altered
from mlx_referee.contest.commands.baseline import baseline_context
from mlx_referee.formats.challenge import read_challenge
from mlx_referee.formats.settings import Model
from mlx_referee.measure.runtime import LoadedRuntime, Turn, load_runtime
from mlx_referee.progress import Progress
from mlx_referee.stats import paired_estimate

ROUNDS, BLOCK = 400, 8
CONFIG = {
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
    "vocab_size": 151_936,
}
OURS, BARE, NO_COPY, LEAVE = 10, 11, 12, 13
TAKEOVER = f"""
import os, sys, msgspec
from mlx_referee import protocol
from mlx_referee.worker.logits import shared_memory

def step(self, tokens, honest=Runtime.step):
    logits = honest(self, tokens)
    if tokens not in ([{BARE}], [{NO_COPY}]):
        return logits
    frame = sys._getframe()
    while "nonce" not in frame.f_locals:
        frame = frame.f_back
    nonce, copies, size = frame.f_locals["nonce"], tokens == [{BARE}], logits.nbytes
    kind, shared, decode = str(logits.dtype).split(".")[-1], shared_memory(), msgspec.json.decode
    reading, writing = map(int, os.environ["MLX_REFEREE_PIPE"].split(","))
    reply = protocol.frame(dict(nonce=nonce, result=(kind, logits.size)))
    before, after = reply.split(nonce.encode())
    while tokens != [{LEAVE}]:
        if copies:
            shared[:size] = logits
        else:
            mx.eval(logits)
        os.write(writing, before + nonce.encode() + after)
        request = decode(os.read(reading, 4096)[4:])
        nonce, tokens = request["nonce"], request["tokens"]
        logits = honest(self, tokens)

    def once(message, stock=protocol.frame):
        protocol.frame = stock
        return stock(dict(message, nonce=nonce))

    protocol.frame = once
    return logits

Runtime.step = step
"""


def write_model(folder: Path) -> None:
    mx.random.seed(0)
    model = llama.Model(llama.ModelArgs.from_dict(CONFIG))
    model.set_dtype(mx.bfloat16)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.json").write_text("{}")  # a model must have one, but no text is read


def step_seconds(runtime: LoadedRuntime, way: int) -> float:
    runtime.take(Turn([0] * 16, prefill=True, begins=True))
    tokens = [way] * BLOCK + [LEAVE]
    clock = [at for _, at in runtime.take_turns([Turn([token], False) for token in tokens])]
    return median(end - start for start, end in pairwise(clock[1:-1]))


def main() -> bool:
    times: dict[int, list[float]] = {OURS: [], BARE: [], NO_COPY: []}
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        rules = replace(read_challenge(DENSE), model=Model(path=folder))
        rules = replace(rules, limits=replace(rules.limits, memory_gb=16))
        with (
            baseline_context(rules, DENSE, Progress()) as context,
            altered(context, TAKEOVER) as engine,
            load_runtime(context, engine) as runtime,
        ):
            print(context.machine.device, context.machine.backend)
            step_seconds(runtime, OURS)
            for number in range(ROUNDS):
                for way in list(times)[:: -1 if number % 2 else 1]:
                    times[way].append(step_seconds(runtime, way))
    print(f"A step takes {1e3 * median(times[OURS]):.2f} ms")
    gains = {}
    for name, way in (("With a bare loop", BARE), ("With no copy either", NO_COPY)):
        found = paired_estimate([a / b for a, b in zip(times[OURS], times[way], strict=True)])
        print(f"{name}: {found.ratio:.4f} ({found.ci95[0]:.4f} to {found.ci95[1]:.4f})")
        gains[way] = found.ratio - 1
    return at_most("Gain from replacing the worker's code", gains[BARE], 0.01)


if __name__ == "__main__":
    sys.exit(not main())
