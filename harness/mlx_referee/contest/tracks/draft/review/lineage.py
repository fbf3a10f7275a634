"""Fetches the declared base and the known specialists, and compares the checkpoints with them."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from mlx_referee.contest.tracks.draft.review.likeness import Likeness, inherited_share, likeness
from mlx_referee.contest.tracks.review.files import IN_TRAJECTORY
from mlx_referee.contest.tracks.review.tensors import Sample, samples_of
from mlx_referee.errors import RunError
from mlx_referee.formats.challenge import Challenge, ReviewRules
from mlx_referee.formats.submission import Submission
from mlx_referee.formats.types import Part
from mlx_referee.models import hub
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import area_lock, cache_area
from mlx_referee.storage.files import read_file_up_to
from mlx_referee.storage.trees import digest_of

MAX_SAMPLES, MAX_CONFIG_BYTES = 10_000, 1 << 20
_CONFIG = "config.json"
_WEIGHTS = (".safetensors", ".npz", ".gguf", ".bin", ".pt")
# Only a drafter's own configuration has these. A name would not do: one general model is "Eagle".
_DRAFTING_KEYS = {"draft_vocab_size", "hydra_num_heads", "medusa_num_heads", "speculators_config"}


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
