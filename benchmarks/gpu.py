"""On a GPU, with a seeded random-weight Llama: a whole run, and the clock under queued work."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models import llama
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.bench import REFEREE, at_least
from mlx_referee.contest.commands.settings import update_settings

CONFIG = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "rms_norm_eps": 1e-5,
    "vocab_size": 32768,
}
QUEUED = """
import time

other, big = mx.new_stream(mx.gpu), mx.ones((8192, 8192), mx.bfloat16) / 8192

def heavy():
    product = big
    for _ in range(8):
        product = mx.matmul(product, big, stream=other)
    return product[0, 0]

def seconds():
    began = time.perf_counter()
    mx.eval(heavy())
    return time.perf_counter() - began

def step(self, tokens, honest=Runtime.step):
    logits = honest(self, tokens) + 0 * heavy()
    mx.async_eval(logits)
    self.calls = getattr(self, "calls", 0) + (len(tokens) == 1)
    return logits

Runtime.step, each = step, min(seconds() for _ in range(5))
Runtime.counters = lambda self: {"expert_read_seconds": self.calls * each}
"""


def write_model(folder: Path) -> None:
    folder.mkdir()
    mx.random.seed(0)
    model = llama.Model(llama.ModelArgs.from_dict(CONFIG))
    model.set_dtype(mx.bfloat16)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


def run(challenge: Path, *flags: str) -> Any:
    subprocess.run([REFEREE, "run", challenge, *flags], check=True)
    return json.loads((challenge / "results/score.json").read_text())


def main() -> bool:
    with tempfile.TemporaryDirectory() as temporary:
        model, challenge = Path(temporary, "model"), Path(temporary, "contest")
        write_model(model)
        subprocess.run([REFEREE, "init", challenge, "--model", model, "--defer"], check=True)
        (challenge / "public/questions.json").unlink()
        rules: dict[str, Any] = {"decode_floor": 0, "prefill_floor": 0}
        update_settings(challenge, worker={"device": "gpu"}, limits={"memory_gb": 16}, score=rules)
        update_settings(challenge, preview={"sessions": 4}, quick={"sessions": 2})
        subprocess.run([REFEREE, "golden", challenge], check=True)
        same = run(challenge)
        with (challenge / "submission/runtime.py").open("a") as runtime:
            runtime.write(QUEUED)
        queued = run(challenge, "--quick")["metrics"]
    print(same["machine"]["device_name"], same["estimates"]["schedule"], same["score_ci95"])
    work, charged = queued["expert_read_seconds"] / 31, queued["decode_seconds_per_token"]
    print(f"Queued work: {1e3 * work:.1f} ms a token alone, and {1e3 * charged:.1f} ms charged")
    return at_least("Charged over queued", charged / work, 1)


if __name__ == "__main__":
    sys.exit(not main())
