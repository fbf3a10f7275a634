"""Makes the assistant for assisted generation: the model itself, with noise on its logits."""

import copy
from functools import wraps
from typing import Any

import torch
from transformers import GenerationConfig

from mlx_referee.completions import EngineSetup
from mlx_referee.worker.completer import drafter_noise


def make_assistant(model: Any, setup: EngineSetup) -> Any:
    @wraps(model.forward)  # `generate` reads its signature
    def with_noise(**inputs: Any) -> Any:
        output = model.forward(**inputs)
        _, positions, vocabulary = output.logits.shape
        noise = torch.from_numpy(drafter_noise(setup.drafter_noise, vocabulary)).to(model.device)
        tokens = inputs["input_ids"][:, -positions:]
        output.logits = output.logits + noise[tokens % len(noise)]
        return output

    assistant = copy.copy(model)
    assistant.forward = with_noise
    assistant.generation_config = GenerationConfig(
        num_assistant_tokens=setup.draft_tokens,
        num_assistant_tokens_schedule="constant",
        assistant_confidence_threshold=0.0,
    )
    return assistant
