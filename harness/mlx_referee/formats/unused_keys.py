"""The keys of challenge.toml that a track never reads, so that no organiser relies on one."""

from collections.abc import Iterator, Mapping
from typing import Any

from mlx_referee.formats.types import TrackName

_NOTHING = ""
_DRAFTERS_REVIEW = {
    "review.dataset": _NOTHING,
    "review.specialists": _NOTHING,
    "review.specialist_models": _NOTHING,
    "review.fresh_conversations": _NOTHING,
    "review.fresh_tokens": _NOTHING,
    "review.max_tau_ratio": _NOTHING,
    "review.model_mb": _NOTHING,
    "review.unpacked_mb": _NOTHING,
    "review.scan_seconds": _NOTHING,
}

UNUSED_KEYS: dict[TrackName, dict[str, str]] = {
    "speed": {
        **_DRAFTERS_REVIEW,
        "scenario": 'track = "generate"',
        "draft": _NOTHING,
        "draft.prompt_tokens": "workload.prompt_tokens",
        "draft.continuation_tokens": "official.decode_tokens",
        "draft.request_seconds": "limits.request_seconds",
        "draft.total_seconds": "limits.run_seconds",
        "draft.floor": "score.decode_floor and score.prefill_floor",
        "draft.plausible_up_to": "score.plausible_up_to",
    },
    "generate": {
        **_DRAFTERS_REVIEW,
        "workload.prompt_tokens": "each scenario's prompt_tokens",
        "official.decode_tokens": "each scenario's output_tokens",
        "official.prefills": "each scenario's repeats",
        "preview.decode_tokens": "each scenario's output_tokens",
        "preview.prefills": "each scenario's repeats",
        "quick.prefills": "each scenario's repeats",
        "score.decode_weight": "each scenario's weight",
        "score.prefill_weight": "each scenario's weight",
        "score.decode_floor": "each scenario's floor or between_tokens_floor",
        "score.prefill_floor": "each scenario's floor or first_token_floor",
        "fidelity.tolerance": "fidelity.budget and fidelity.floor",
        "draft": _NOTHING,
        "draft.prompt_tokens": "each scenario's prompt_tokens",
        "draft.continuation_tokens": "each scenario's output_tokens",
        "draft.concurrency": "each scenario's concurrency",
        "draft.request_seconds": "limits.request_seconds",
        "draft.total_seconds": "limits.run_seconds",
        "draft.floor": "each scenario's floor",
        "draft.plausible_up_to": "score.plausible_up_to",
    },
    "draft": {
        "worker.toolchains": _NOTHING,
        "workload.prompt_tokens": "draft.prompt_tokens",
        "workload.question_tokens": _NOTHING,
        "workload.schedule": _NOTHING,
        "workload.stint_seconds": _NOTHING,
        "workload.gpu_repeats": _NOTHING,
        "workload.settle_seconds": _NOTHING,
        "workload.cold_files": _NOTHING,
        "official": _NOTHING,
        "official.decode_tokens": "draft.continuation_tokens",
        "preview": _NOTHING,
        "preview.decode_tokens": "draft.continuation_tokens",
        "quick": "draft.quick_conversations",
        "quick.decode_tokens": "draft.continuation_tokens",
        "scenario": _NOTHING,
        "score": _NOTHING,
        "score.plausible_up_to": "draft.plausible_up_to",
        "fidelity": _NOTHING,
        "semantic": _NOTHING,
        "review.rules": _NOTHING,
    },
}
"""By track, each unused key or whole table, with what serves its purpose there, if anything."""


def written_keys(data: Mapping[str, Any]) -> list[str]:
    """List a file's keys as `table.key`. An empty table goes by its own name."""
    keys: list[str] = []
    for name, value in data.items():
        if isinstance(value, dict) and value:
            keys.extend(f"{name}.{key}" for key in value)
        else:
            keys.append(name)
    return keys


def unused_key_faults(track: TrackName, keys: list[str]) -> Iterator[str]:
    unused = UNUSED_KEYS[track]
    for key in keys:
        table = key.partition(".")[0]
        instead = unused.get(key, unused.get(table))
        if instead is not None:
            remedy = f"Remove it, and set {instead} instead." if instead else "Remove it."
            yield f"{key}: does nothing on the {track} track. {remedy}"
