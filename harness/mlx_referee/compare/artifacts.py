"""Makes one comparison of the artifacts of a workflow run's jobs.

They are treated as hostile: each is validated, and the joint table is worked out here.
"""

import re

from msgspec.structs import replace

from mlx_referee.compare.conclusion import conclude, record_faults
from mlx_referee.compare.validate import validate_comparison
from mlx_referee.formats.comparison import (
    FILE_NAME,
    MAX_MODELS,
    MINIATURE_PREFIX,
    Comparison,
    ModelRecord,
    Trouble,
)
from mlx_referee.formats.types import Status
from mlx_referee.publish.archives import ArchiveError, read_archive
from mlx_referee.publish.runs import download_archive
from mlx_referee.services.github import GitHub, Run

_ARTIFACT_NAME = re.compile(r"compare-(?P<job>[0-9]{1,3})-(?P<attempt>[0-9]{1,4})")
_INVALID = "The run's files did not pass validation, so none is believed."
_GRAVITY: dict[Status, int] = {"passed": 0, "incomplete": 1, "failed": 2}


class NoResultError(Exception):
    """Why nothing in a run's artifacts is believed."""


class NoArtifactError(NoResultError):
    """The run uploaded none, or they have expired."""


def joint_comparison(api: GitHub, run: Run, max_kl: float | None = None) -> Comparison:
    """Return the run's comparison with no change accepted, or raise NoResultError.

    The pull request wrote the files, so their own limit on the KL divergence does not count.
    """
    parts = [replace(part, max_kl=max_kl) for part in _fetch_parts(api, run)]
    return _join(parts, run.sha)


def _fetch_parts(api: GitHub, run: Run) -> list[Comparison]:
    """Fetch and validate each job's comparison."""
    names = _latest_artifacts(api.artifacts(run.id))
    if not names:
        raise NoArtifactError("The run left no artifact. Its log has the cause.")
    if len(names) > MAX_MODELS:
        raise NoResultError(f"The run has more than {MAX_MODELS} results.")
    return [_fetch_part(api, run, name) for name in names]


def _latest_artifacts(names: list[str]) -> list[str]:
    """Name each job's latest artifact. A job that was not run again keeps its earlier one."""
    matches = []
    for name in names:
        if match := _ARTIFACT_NAME.fullmatch(name):
            matches.append(match)
    latest_by_job = {}
    for match in sorted(matches, key=lambda match: int(match["attempt"])):
        latest_by_job[int(match["job"])] = match.string
    return [latest_by_job[job] for job in sorted(latest_by_job)]


def _fetch_part(api: GitHub, run: Run, name: str) -> Comparison:
    archive = download_archive(api, run, name)
    if archive is None:
        raise NoResultError(_INVALID)
    try:
        # No allow-list: a workflow may upload more files beside the report, and none is used.
        files = read_archive(archive)
    except ArchiveError as error:
        raise NoResultError(f"{_INVALID} {error}") from None
    _, comparison = validate_comparison(files.get(FILE_NAME, b""))
    if comparison is None:
        raise NoResultError(_INVALID)
    return comparison


def _join(parts: list[Comparison], commit: str) -> Comparison:
    first = parts[0]
    terms = {(part.base, part.head, part.max_slowdown, part.rule_version) for part in parts}
    if len(terms) > 1 or first.head.commit != commit:
        raise NoResultError("The run's files are not all of one comparison of this commit.")
    if any(part.self_check for part in parts):
        raise NoResultError("The run checked an engine against itself, and compared no commits.")
    models = _each_miniature_once([model for part in parts for model in part.models], first)
    if len(models) > MAX_MODELS or any(record_faults(models)):
        raise NoResultError("The run has a model twice, or too many models.")
    joint = replace(
        first,
        models=tuple(models),
        trouble=_main_trouble(parts),
        limits_speed=any(part.limits_speed for part in parts),
        quick=any(part.quick for part in parts),
        interrupted=any(part.interrupted for part in parts),
        seconds=first.seconds if len(parts) == 1 else None,
        command=first.command if len(parts) == 1 else "",  # it would repeat only the first job
        accept_change=False,  # the pull request wrote these files, so it would accept itself
    )
    return conclude(joint)


def _each_miniature_once(models: list[ModelRecord], terms: Comparison) -> list[ModelRecord]:
    """`changed` may take a miniature that has a job of its own. The worse record then stands."""

    def gravity(model: ModelRecord) -> tuple[int, int, bool]:
        alone = replace(terms, models=(model,), trouble=None)
        accepted = conclude(replace(alone, accept_change=True)).status
        unaccepted = conclude(replace(alone, accept_change=False)).status
        return _GRAVITY[accepted], _GRAVITY[unaccepted], bool(model.sessions)

    kept: list[ModelRecord] = []
    for model in models:
        names = [each.model for each in kept]
        if model.model.startswith(MINIATURE_PREFIX) and model.model in names:
            index = names.index(model.model)
            kept[index] = max(kept[index], model, key=gravity)
        else:
            kept.append(model)
    return kept


def _main_trouble(parts: list[Comparison]) -> Trouble | None:
    """Return the first trouble that is the candidate's fault, or else the first of any."""
    troubles = [part.trouble for part in parts if part.trouble]
    for trouble in troubles:
        if trouble.side == "candidate":
            return trouble
    return troubles[0] if troubles else None
