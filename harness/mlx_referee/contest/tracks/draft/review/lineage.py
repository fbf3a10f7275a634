"""Fetches the declared base and the known specialists, and compares the checkpoints with them."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path

from mlx_referee.contest.tracks.draft.review.likeness import Likeness, inherited_share, likeness
from mlx_referee.contest.tracks.draft.review.samples import Sample, samples_of
from mlx_referee.contest.tracks.review.files import is_in_trajectory
from mlx_referee.errors import RunError
from mlx_referee.formats.challenge import Challenge, ReviewRules
from mlx_referee.formats.submission import LargeFile, Submission
from mlx_referee.formats.types import Part
from mlx_referee.models import hub
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import area_lock, cache_area
from mlx_referee.storage.files import read_file_up_to
from mlx_referee.storage.trees import digest_of

MAX_SAMPLES = 10_000
MAX_CONFIG_BYTES = 1 << 20
_CONFIG = "config.json"
_SAMPLED_SUFFIXES = (".safetensors", ".npz")
_WEIGHT_SUFFIXES = (*_SAMPLED_SUFFIXES, ".gguf", ".bin", ".pt")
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
class SampledModel:
    samples: list[Sample]
    is_specialist: bool = False


def trace_lineage(
    challenge: Challenge,
    declared: Submission,
    paths: Mapping[str, Path],
    *,
    reference: Path,
    progress: Progress,
) -> Lineage:
    rules = challenge.review
    samples_by_file = _sample_submission(paths)
    submitted = list(chain.from_iterable(samples_by_file.values()))
    target = _sample_files(reference.glob("*.safetensors"))

    base = _declared_base(challenge, declared, target, progress)
    base_samples = [] if base is None else base.samples
    base_is_listed = _is_listed(declared.base_model, rules)
    unavailable = bool(declared.base_model) and base is None and not base_is_listed

    inherited = []
    if submitted:
        for model in rules.specialist_models:
            specialist = _fetch(model.id, model.revision, rules, progress, from_contestant=False)
            if specialist is None:
                unavailable = True
                continue
            share = inherited_share(
                specialist.samples, submitted=submitted, base=base_samples, target=target
            )
            inherited.append(share)
    if any(_is_served_from_specialist(file, rules) for file in declared.files):
        inherited.append(1.0)

    return Lineage(
        files=tuple(samples_by_file),
        base=likeness(submitted, base_samples) if submitted and base is not None else None,
        target=likeness(submitted, target) if submitted else None,
        of_target=likeness(target, submitted).same,
        of_specialist=max(inherited, default=0.0),
        base_is_specialist=base_is_listed or (base is not None and base.is_specialist),
        unavailable=unavailable,
    )


def _sample_submission(paths: Mapping[str, Path]) -> dict[str, list[Sample]]:
    """Sample each file outside the trajectory that holds matrices, until there are MAX_SAMPLES."""
    samples_by_file = {}
    count = 0
    for name, path in paths.items():
        if count >= MAX_SAMPLES:
            break
        if is_in_trajectory(name):
            continue
        if samples := samples_of(path):
            samples_by_file[name] = samples
            count += len(samples)
    return samples_by_file


def _sample_files(paths: Iterable[Path]) -> list[Sample]:
    samples = []
    for path in paths:
        samples.extend(samples_of(path))
    return samples


def _declared_base(
    challenge: Challenge, declared: Submission, target: list[Sample], progress: Progress
) -> SampledModel | None:
    """Sample the declared base. One that is listed as a specialist needs no comparing."""
    repo = declared.base_model
    revision = declared.base_revision
    if not repo:
        return None
    if repo == challenge.model.id and revision == challenge.model.revision:
        return SampledModel(target)
    if _is_listed(repo, challenge.review):
        return None
    if not revision:
        progress.warn("submission.toml: base_revision is missing. Add the base model's commit.")
        return None
    return _fetch(repo, revision, challenge.review, progress, from_contestant=True)


def _is_served_from_specialist(file: LargeFile, rules: ReviewRules) -> bool:
    if is_in_trajectory(f"submission/{file.path}"):
        return False
    return _is_listed(file.repo, rules) and file.filename.endswith(_WEIGHT_SUFFIXES)


def _is_listed(repo: str | None, rules: ReviewRules) -> bool:
    """Say whether the challenge lists this repository as a specialist."""
    if not repo:
        return False
    model_ids = [model.id for model in rules.specialist_models]
    patterns = [*rules.specialists, *model_ids]
    return any(fnmatchcase(repo.lower(), pattern.lower()) for pattern in patterns)


def _fetch(
    repo: str, revision: str, rules: ReviewRules, progress: Progress, *, from_contestant: bool
) -> SampledModel | None:
    """Fetch and sample a model, or warn and return None.

    One that the contestant named is fetched without the organiser's token, and its configuration
    may show that it is a specialist.
    """
    progress.stage(f"Fetching {repo} to compare with")
    try:
        listing = hub.list_files(repo, revision, anonymous=from_contestant)
        configs = [
            file for file in listing if file.name == _CONFIG and file.size <= MAX_CONFIG_BYTES
        ]
        weights = [file for file in listing if file.name.endswith(_SAMPLED_SUFFIXES)]
        with area_lock("files"):
            if from_contestant:
                for config in configs:
                    if _is_drafter_config(_cached(config, progress)):
                        return SampledModel([], is_specialist=True)
            if weights and sum(file.size for file in weights) <= rules.model_mb * 1e6:
                return SampledModel(_sample_files(_cached(file, progress) for file in weights))
        progress.warn(f"{repo}: has no safetensors, or more than review.model_mb of them.")
    except hub.NotOnHubError as error:
        progress.warn(str(error))
    except RunError as error:
        progress.warn(f"{repo}: could not be fetched. {error.detail} Review it again.")
    return None


def _cached(file: hub.RemoteFile, progress: Progress) -> Path:
    """Fetch into setup's cache, so a base that is shipped unchanged is fetched only once."""
    path = cache_area("files") / digest_of(file.checksum)
    hub.fetch(file, path, progress)
    return path


def _is_drafter_config(path: Path) -> bool:
    with suppress(ValueError, TypeError, RecursionError):
        config = json.loads(read_file_up_to(path, MAX_CONFIG_BYTES))
        return not _DRAFTING_KEYS.isdisjoint(config)
    return False
