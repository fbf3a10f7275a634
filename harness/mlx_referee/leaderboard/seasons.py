"""Which runs may be compared: those whose scores mean the same."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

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

NEUTRAL_KEYS = {
    "": "board preview private quick",  # the bundle is a condition of its own
    "official": "sessions",
    "workload": "gpu_repeats settle_seconds",
    "score": "max_half_width plausible_up_to",
    "semantic": "concurrency retries total_seconds",
    "draft": "plausible_up_to quick_conversations",
    "limits": "output_mb transform_seconds load_seconds request_seconds run_seconds",
    "review": "model specialists specialist_models turns tokens retries total_seconds"
    " fresh_conversations fresh_tokens model_mb unpacked_mb scan_seconds",
}
"""By table, the keys that leave a score's meaning alone. Any other key starts a new season."""


def rules_digest(challenge: Challenge, model_sha256: str, scoring_version: int) -> str:
    """Digest what gives a score its meaning. The model counts by its files, not by its address."""
    tables = {
        table: _with_defaults(getattr(challenge, table), keys)
        for table, keys in NEUTRAL_KEYS.items()
        if table
    }
    # Version 1's defaults never change, so a later referee with more keys finds the same digest.
    rules = replace(challenge, schema_version=1, name="", model=Model(), **tables)
    stated = document_digest(_with_defaults(rules, NEUTRAL_KEYS[""]))
    return digest_of([stated, model_sha256, _first_of_its_kind(challenge, scoring_version)])


def _first_of_its_kind(document: Challenge | Score, version: int) -> int:
    """Return the first scoring version with the same rule, since some leave a track as it was."""
    rules = track_of(document).scoring
    return min(earlier for earlier, rule in rules.items() if rule is rules[version])


def _with_defaults(table: P, keys: str) -> P:
    defaults = {field.name: field.default for field in fields(table)}
    return replace(table, **{key: defaults[key] for key in keys.split()})


def seasons_of(runs: Sequence[BoardRun]) -> Iterator[tuple[str, Conditions]]:
    """Assign seasons. A run with no known runner joins the last that fits, or else the next."""
    known = [run.conditions for run in runs if run.conditions.runner is not None]
    nearest = {replace(season, runner=None): season for season in reversed(known)}
    continued = _continued_seasons(runs)
    for run in runs:
        if run.conditions.runner is not None:
            nearest[replace(run.conditions, runner=None)] = run.conditions
        season = nearest.get(run.conditions, run.conditions)
        yield run.id, continued.get(season, season)


def _continued_seasons(runs: Sequence[BoardRun]) -> dict[Conditions, Conditions]:
    """Map new conditions to a season from before rules were recorded, if a run shows them equal."""
    judged = [
        (
            run.conditions,
            (run.score.digests.challenge, _first_of_its_kind(run.score, run.score.scoring_version)),
        )
        for run in runs
        if run.score and run.score.digests
    ]
    old = {(season, rules) for season, rules in judged if season.rules is None}
    return {
        season: earlier
        for season, rules in judged
        if (earlier := replace(season, rules=None), rules) in old
    }
