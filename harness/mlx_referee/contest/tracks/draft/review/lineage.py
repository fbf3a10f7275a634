"""Fetches the declared base and the known specialists, and compares the checkpoints with them."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from mlx_referee.contest.tracks.review.files import IN_TRAJECTORY
from mlx_referee.contest.tracks.review.tensors import Sample, samples_of
from mlx_referee.errors import RunError
from mlx_referee.formats.challenge import Challenge, ReviewRules
from mlx_referee.formats.submission import Submission
from mlx_referee.formats.types import Part
from mlx_referee.progress import Progress
from mlx_referee.services import hub
from mlx_referee.storage.cache import area_lock, cache_area
from mlx_referee.storage.files import read_file_up_to
from mlx_referee.storage.trees import digest_of

SAME_WITHIN = 2**-8
"""Rounding to bfloat16 moves a value by at most this share of it."""
NEAR_ABOVE = 0.7
"""Fine-tuning and quantising leave a correlation near 1. Unrelated matrices have about 0."""
MAX_SAMPLES, MAX_CONFIG_BYTES = 10_000, 1 << 20
_CONFIG = "config.json"
_WEIGHTS = (".safetensors", ".npz", ".gguf", ".bin", ".pt")
# Only a drafter's own configuration has these. A name would not do: one general model is "Eagle".
_DRAFTING_KEYS = {"draft_vocab_size", "hydra_num_heads", "medusa_num_heads", "speculators_config"}


@dataclass(frozen=True)
class Likeness:
    """Shares of a model's values. `near` includes `same`."""

    same: float
    near: float


def likeness(model: Sequence[Sample], other: Iterable[Sample]) -> Likeness:
    """Measure how much of `model` is also in `other`, by size and value, never by name."""
    total = sum(sample.size for sample in model) or 1
    matches = list(zip(model, _match(model, other), strict=True))
    return Likeness(
        same=sum(sample.size for sample, (same, _) in matches if same) / total,
        near=sum(sample.size for sample, (_, near) in matches if near) / total,
    )


def apart_from(model: Sequence[Sample], other: Iterable[Sample]) -> list[Sample]:
    """Return the matrices of `model` that resemble none of `other`'s."""
    return [s for s, (_, near) in zip(model, _match(model, other), strict=True) if not near]


def _match(model: Sequence[Sample], other: Iterable[Sample]) -> list[tuple[bool, bool]]:
    by_size = defaultdict(list)
    for sample in other:
        by_size[sample.size].append(sample.values)
    stacks = {size: np.array(rows) for size, rows in by_size.items()}
    centred = {size: stack - stack.mean(axis=1, keepdims=True) for size, stack in stacks.items()}
    spreads = {size: np.linalg.norm(stack, axis=1) for size, stack in centred.items()}
    matches = []
    for sample in model:
        if sample.size not in stacks:
            matches.append((False, False))
            continue
        values = sample.values - sample.values.mean()
        correlations = centred[sample.size] @ values / spreads[sample.size] / np.linalg.norm(values)
        error = np.linalg.norm(stacks[sample.size][correlations.argmax()] - sample.values)
        same = error <= SAME_WITHIN * np.linalg.norm(sample.values)
        matches.append((bool(same), bool(correlations.max() > NEAR_ABOVE)))
    return matches


class Lineage(Part, frozen=True, kw_only=True):
    """`files` hold matrices. `base` and `target` are the shares of those that are theirs.

    `of_target` is the share of the target that is in the files, and `of_specialist` the largest
    such share of a specialist.
    """

    files: tuple[str, ...] = ()
    base: Likeness | None = None
    target: Likeness | None = None
    of_target: float = 0.0
    of_specialist: float = 0.0
    base_is_specialist: bool = False
    unavailable: bool = False


@dataclass(frozen=True)
class Model:
    samples: list[Sample]
    is_specialist: bool = False


def trace_lineage(
    challenge: Challenge,
    declared: Submission,
    paths: Mapping[str, Path],
    reference: Path,
    progress: Progress,
) -> Lineage:
    rules, ours, files = challenge.review, list[Sample](), []
    for name, path in paths.items():
        if name.startswith(IN_TRAJECTORY) or len(ours) >= MAX_SAMPLES:
            continue
        if samples := samples_of(path):
            ours += samples
            files.append(name)
    target = _samples(reference.glob("*.safetensors"))

    base, repo = None, declared.base_model or ""
    listed = _is_listed(repo, rules)
    if repo and (repo, declared.base_revision) == (challenge.model.id, challenge.model.revision):
        base = Model(target)
    elif repo and declared.base_revision and not listed:
        base = _fetch(repo, declared.base_revision, rules.model_mb, progress, anonymous=True)
    elif repo and not listed:
        progress.warn("submission.toml: base_revision is missing. Add the base model's commit.")
    specialists = [
        _fetch(model.id, model.revision, rules.model_mb, progress, anonymous=False)
        for model in (rules.specialist_models if ours else ())
    ]
    inherited = [
        inherited_share(specialist.samples, ours, base.samples if base else [], target)
        for specialist in specialists
        if specialist is not None
    ]
    for file in declared.files:
        served = not f"submission/{file.path}".startswith(IN_TRAJECTORY)
        if served and _is_listed(file.repo, rules) and file.filename.endswith(_WEIGHTS):
            inherited.append(1.0)
    return Lineage(
        files=tuple(files),
        base=likeness(ours, base.samples) if base and ours else None,
        target=likeness(ours, target) if ours else None,
        of_target=likeness(target, ours).same,
        of_specialist=max(inherited, default=0.0),
        base_is_specialist=listed or (base is not None and base.is_specialist),
        unavailable=None in specialists or (bool(repo) and base is None and not listed),
    )


def _is_listed(repo: str, rules: ReviewRules) -> bool:
    patterns = [*rules.specialists, *(model.id for model in rules.specialist_models)]
    return bool(repo) and any(fnmatchcase(repo.lower(), pattern.lower()) for pattern in patterns)


def inherited_share(
    specialist: Sequence[Sample],
    ours: Sequence[Sample],
    base: Sequence[Sample],
    target: Sequence[Sample],
) -> float:
    """Measure how much of a specialist's own weights the submission or its base holds.

    A specialist borrows the target's embeddings, and may itself be tuned from the declared base.
    Resembling it in those proves nothing, so there only an exact copy counts.
    """
    own = apart_from(specialist, target)
    copied = likeness(own, [*ours, *base]).same
    return max(copied, likeness(apart_from(own, base), ours).near)


def _samples(paths: Iterable[Path]) -> list[Sample]:
    return [sample for path in paths for sample in samples_of(path)]


def _fetch(
    repo: str, revision: str, max_mb: float, progress: Progress, anonymous: bool
) -> Model | None:
    progress.stage(f"Fetching {repo} to compare with")
    try:
        listing = hub.list_files(repo, revision, anonymous=anonymous)
        configs = [f for f in listing if f.name == _CONFIG and f.size <= MAX_CONFIG_BYTES]
        weights = [file for file in listing if file.name.endswith((".safetensors", ".npz"))]
        with area_lock("files"):
            if anonymous and any(_drafts(_cached(file, progress)) for file in configs):
                return Model([], is_specialist=True)
            if weights and sum(file.size for file in weights) <= max_mb * 1e6:
                return Model(_samples(_cached(file, progress) for file in weights))
        progress.warn(f"{repo}: has no safetensors, or more than review.model_mb of them.")
    except hub.NotOnHubError as error:
        progress.warn(str(error))
    except RunError as error:
        progress.warn(f"{repo}: could not be fetched. {error.detail} Review it again.")
    return None


def _cached(file: hub.RemoteFile, progress: Progress) -> Path:
    """Fetch into setup's cache, so a base that is shipped unchanged is fetched only once."""
    hub.fetch(file, path := cache_area("files") / digest_of(file.checksum), progress)
    return path


def _drafts(config: Path) -> bool:
    with suppress(ValueError, TypeError, RecursionError):
        return not _DRAFTING_KEYS.isdisjoint(json.loads(read_file_up_to(config, MAX_CONFIG_BYTES)))
    return False
