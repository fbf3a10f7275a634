"""Sides for the search for a layer, in this process. Each question goes through JSON all the same."""

import traceback

import mlx.core as mx
import msgspec
import numpy as np
from mlx_lm.models import llama, qwen3_moe

from mlx_referee.compare.checks.checked_side import CheckSubject
from mlx_referee.compare.layers.locating import locate
from mlx_referee.compare.layers.tapped_sides import TappedSides
from mlx_referee.errors import Code, RunError
from mlx_referee.worker.layers.requests import answer

TOKENS = np.random.default_rng(0).integers(0, 100, 20).tolist()
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-6,
    "vocab_size": 100,
    "tie_word_embeddings": False,
}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
    "rope_theta": 1e4,
    "max_position_embeddings": 100,
}


def dense(**settings):
    mx.random.seed(0)
    return llama.Model(llama.ModelArgs(model_type="llama", **SHAPE | settings))


def mixture():
    mx.random.seed(0)
    return qwen3_moe.Model(qwen3_moe.ModelArgs(model_type="qwen3_moe", **SHAPE, **EXPERTS))


def change_output(module, change):
    """Have one module give `change(its output)`."""
    sound = type(module)

    class Changed(sound):
        def __call__(self, *arguments, **keywords):
            return change(sound.__call__(self, *arguments, **keywords))

    Changed.__name__ = sound.__name__
    object.__setattr__(module, "__class__", Changed)


class LocalCompleter:
    def __init__(self, model):
        self.model = model

    def plain_logits(self, tokens, positions):
        logits = self.model(mx.array([list(tokens)]))[0].astype(mx.float32)
        return np.array(logits)[list(positions)]


class LocalSide:
    def __init__(self, model, scratch, float_type="float32"):
        self.completer = LocalCompleter(model)
        self.scratch = scratch
        self.scratch.mkdir()
        self.is_open = False
        self.other = None
        self.was_open_beside_the_other = False
        self._float_type = float_type

    def float_type(self, subject):
        return self._float_type

    def ask(self, subject, op, kind, name, request):
        self.is_open = True
        self.was_open_beside_the_other |= self.other.is_open
        message = msgspec.json.decode(msgspec.json.encode(request))
        try:
            result = answer(self.completer, message, self.scratch)
        except Exception:  # noqa: BLE001 - as a worker's main loop does
            raise RunError(Code.CRASHED, traceback.format_exc()) from None
        return msgspec.json.decode(msgspec.json.encode(result), type=kind)

    def move_from_scratch(self, name, destination):
        (self.scratch / name).rename(destination)

    def close(self):
        self.is_open = False


def tapped_sides(base, head, folder, float_type="float32", fit_together=True):
    yardstick = LocalSide(base, folder / "base", float_type)
    candidate = LocalSide(head, folder / "head", float_type)
    yardstick.other = candidate
    candidate.other = yardstick
    (folder / "workshop").mkdir()
    return TappedSides(
        yardstick=yardstick,
        head=candidate,
        subject=CheckSubject("the model", None),
        workshop=folder / "workshop",
        fit_together=fit_together,
    )


def search_of(sides, has_ties=False):
    return locate(sides, TOKENS, against="BASE", has_ties=has_ties)
