"""Fits a challenge's limits and repeats to the size of its model."""

import math

from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.settings import Limits
from mlx_referee.formats.types import Mode
from mlx_referee.models.sizes import ModelSize

_DISK_BYTES_PER_SECOND = 100e6
_MOST_SECONDS = 86_400
_REPEATED_SECONDS = 10


def session_seconds(challenge: Challenge, size: ModelSize, mode: Mode, on_cpu: bool) -> float:
    """Return how long one side is timed in a session of the speed track."""
    prefill, decode = size.token_seconds(on_cpu)
    plan = challenge.plan(mode)
    prompts = plan.prefills * challenge.workload.prompt_tokens
    return prompts * prefill + plan.decode_tokens * decode


def fitted_gpu_repeats(challenge: Challenge, size: ModelSize) -> int:
    """Repeat the speed track's sessions on a GPU only as far as they are short."""
    side = session_seconds(challenge, size, "official", on_cpu=False)
    return min(max(round(_REPEATED_SECONDS / side), 1), challenge.gpu_rounds)


def fitted_limits(challenge: Challenge, size: ModelSize, on_cpu: bool) -> dict[str, float]:
    """Return limits that leave the baseline room. No time is shorter than the example's."""
    loaded, given = size.loaded_bytes(on_cpu), challenge.limits
    reading = loaded / _DISK_BYTES_PER_SECOND
    request = 2 * challenge.max_tokens * sum(size.token_seconds(on_cpu))
    sessions = challenge.official.sessions * (1 if on_cpu else challenge.gpu_rounds)
    times = {
        "transform_seconds": 3 * reading,
        "load_seconds": 60 + reading,
        "request_seconds": request,
        "run_seconds": (sessions + 2) * (60 + reading + request),
    }
    limits: dict[str, float] = {
        key: math.ceil(min(max(seconds, getattr(given, key)), _MOST_SECONDS))
        for key, seconds in times.items()
    }
    memory = size.memory_bytes(on_cpu, challenge.max_tokens) / 1e9
    limits["memory_gb"] = math.ceil(max(Limits().memory_gb, memory))
    if challenge.workload.cold_files:  # a contest in streaming needs a tight cap
        limits["memory_gb"] = round(max(0.75 * size.stored_bytes / 1e9, 1), 1)
    limits["weights_gb"] = math.ceil(max(Limits().weights_gb, 1.5 * loaded / 1e9))
    return limits
