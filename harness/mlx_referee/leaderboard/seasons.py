"""Which runs may be compared: those whose scores mean the same."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import fields, replace

from mlx_referee.contest.tracks import track_of
from mlx_referee.formats.board import BoardRun, Conditions
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.documents import document_digest
from mlx_referee.formats.score import Score
from mlx_referee.formats.settings import Model
from mlx_referee.formats.types import Part
from mlx_referee.storage.trees import digest_of

P = TypeVar("P", bound=Part)

# These keys leave a score's meaning alone. Any other key starts a new season.
_NEUTRAL_TABLES = ("board", "preview", "private", "quick")  # the bundle is a condition of its own
_NEUTRAL_KEYS_BY_TABLE = {
    "official": ("sessions",),
    "workload": ("gpu_repeats", "settle_seconds"),
    "score": ("max_half_width", "plausible_up_to"),
    "semantic": ("concurrency", "retries", "total_seconds"),
    "draft": ("plausible_up_to", "quick_conversations"),
    "limits": ("output_mb", "transform_seconds", "load_seconds", "request_seconds", "run_seconds"),
    "review": (
        "model",
        "specialists",
        "specialist_models",
        "turns",
        "tokens",
        "retries",
        "total_seconds",
        "fresh_conversations",
        "fresh_tokens",
        "model_mb",
        "unpacked_mb",
        "scan_seconds",
    ),
}


class _Judged(NamedTuple):
    """The conditions of a run with a result, and what its score says that it was judged by."""

    conditions: Conditions
    challenge_digest: str
    scoring_version: int


def rules_digest(challenge: Challenge, model_sha256: str, scoring_version: int) -> str:
    """Digest what gives a score its meaning. The model counts by its files, not by its address."""
    tables = {
        table: _with_defaults(getattr(challenge, table), keys)
        for table, keys in _NEUTRAL_KEYS_BY_TABLE.items()
    }
    # Version 1's defaults never change, so a later referee with more keys finds the same digest.
    rules = replace(challenge, schema_version=1, name="", model=Model(), **tables)
    stated = document_digest(_with_defaults(rules, _NEUTRAL_TABLES))
    return digest_of([stated, model_sha256, _first_with_same_rule(challenge, scoring_version)])


def _first_with_same_rule(document: Challenge | Score, version: int) -> int:
    """Return the first scoring version with the same rule, since some leave a track as it was."""
    rules = track_of(document).scoring
    return min(earlier for earlier, rule in rules.items() if rule is rules[version])


def _with_defaults(table: P, keys: Sequence[str]) -> P:
    defaults = {field.name: field.default for field in fields(table)}
    return replace(table, **{key: defaults[key] for key in keys})


def seasons_of(runs: Sequence[BoardRun]) -> dict[str, Conditions]:
    """Give each run's season by the run's id.

    A run with no known runner, or no known toolchains, joins the last season that fits, or else
    the next.
    """
    nearest: dict[Conditions, Conditions] = {}
    for run in runs:
        if own := _own_season(run):
            nearest.setdefault(run.conditions, own)
    for run in runs:
        if run.conditions.runner is not None:
            season = nearest.get(run.conditions, run.conditions)
            nearest.setdefault(replace(run.conditions, runner=None), season)
    continued = _continued_seasons(runs)
    seasons = {}
    for run in runs:
        season = _own_season(run) or nearest.get(run.conditions, run.conditions)
        if run.conditions.runner is not None:
            nearest[run.conditions] = season
            nearest[replace(run.conditions, runner=None)] = season
        seasons[run.id] = continued.get(season, season)
    return seasons


def _own_season(run: BoardRun) -> Conditions | None:
    """Count the toolchains' versions among the rules. Only a run whose setup finished has them."""
    if run.conditions.runner is None or run.score is None or run.score.digests is None:
        return None
    if not run.score.toolchains:
        return run.conditions
    versions = [[each.name, each.version] for each in run.score.toolchains]
    return replace(run.conditions, rules=digest_of([run.conditions.rules, versions]))


def _continued_seasons(runs: Sequence[BoardRun]) -> dict[Conditions, Conditions]:
    """Map new conditions to a season from before rules were recorded, if a run shows them equal."""
    all_judged = set()
    for run in runs:
        if run.score and run.score.digests:
            version = _first_with_same_rule(run.score, run.score.scoring_version)
            all_judged.add(_Judged(run.conditions, run.score.digests.challenge, version))
    continued = {}
    for judged in all_judged:
        without_rules = replace(judged.conditions, rules=None)
        if judged._replace(conditions=without_rules) in all_judged:
            continued[judged.conditions] = without_rules
    return continued
