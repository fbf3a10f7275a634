"""Fits a challenge's limits and repeats to the size of its model."""

import math

from mlx_referee.contest.tracks import track_of
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.settings import Limits
from mlx_referee.formats.types import Mode
from mlx_referee.models.sizes import ModelSize

_DISK_BYTES_PER_SECOND = 100e6
_MOST_SECONDS = 86_400
_REPEATED_SECONDS = 10


def session_seconds(challenge: Challenge, size: ModelSize, mode: Mode, on_cpu: bool) -> float:
    """Return how long one side is timed in a session."""
    prefill, decode = size.token_seconds(on_cpu)
    tokens = track_of(challenge).session_tokens(challenge, mode, on_gpu=not on_cpu)
    return tokens.prompt * prefill + tokens.output * decode


def fitted_gpu_repeats(challenge: Challenge, size: ModelSize) -> int:
    """Repeat the speed track's sessions on a GPU only as far as they are short."""
    seconds = session_seconds(challenge, size, "official", on_cpu=False)
    repeats = max(round(_REPEATED_SECONDS / seconds), 1)
    return min(repeats, challenge.gpu_rounds)


def streaming_memory_gb(size: ModelSize) -> float:
    """Return the memory for a contest in streaming, which needs a cap that the model overflows."""
    return 0.75 * size.stored_bytes / 1e9


def fitted_limits(challenge: Challenge, size: ModelSize, on_cpu: bool) -> dict[str, float]:
    """Return limits that leave the baseline room. No time is shorter than the example's."""
    limits: dict[str, float] = {}
    for key, needed in _needed_seconds(challenge, size, on_cpu).items():
        seconds = max(needed, getattr(challenge.limits, key))
        limits[key] = math.ceil(min(seconds, _MOST_SECONDS))

    if challenge.workload.cold_files:
        limits["memory_gb"] = round(max(streaming_memory_gb(size), 1), 1)
    else:
        memory_gb = size.memory_bytes(on_cpu, challenge.max_tokens) / 1e9
        limits["memory_gb"] = math.ceil(max(Limits().memory_gb, memory_gb))
    weights_gb = 1.5 * size.loaded_bytes(on_cpu) / 1e9
    limits["weights_gb"] = math.ceil(max(Limits().weights_gb, weights_gb))
    return limits


def _needed_seconds(challenge: Challenge, size: ModelSize, on_cpu: bool) -> dict[str, float]:
    """Return the time that the baseline may need, for each of the limits on time."""
    reading = size.loaded_bytes(on_cpu) / _DISK_BYTES_PER_SECOND
    load = 60 + reading
    prefill, decode = size.token_seconds(on_cpu)
    request = 2 * challenge.max_tokens * (prefill + decode)
    session = max(request, 2 * session_seconds(challenge, size, "official", on_cpu))
    rounds = 1 if on_cpu else challenge.gpu_rounds
    sessions = challenge.official.sessions * rounds
    return {
        "transform_seconds": 3 * reading,
        "load_seconds": load,
        "request_seconds": request,
        "run_seconds": (sessions + 2) * (load + session),
    }
