"""`referee upgrade`: move a challenge from a fixed tolerance to the accuracy budget."""

from pathlib import Path

from msgspec.structs import replace

from mlx_referee.contest.commands.baseline import baseline_context
from mlx_referee.contest.commands.private import reachable_store, store_document
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.data import fetch_bundle
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.tracks.speed.golden import record_again
from mlx_referee.contest.tracks.speed.rules import has_budget
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import (
    FILE_NAME,
    PUBLIC_GOLDEN,
    Challenge,
    Fidelity,
    read_challenge_to_run,
)
from mlx_referee.formats.documents import write_document
from mlx_referee.formats.private import Bundle
from mlx_referee.formats.versions import latest
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import machine_lock


def upgrade(source: Path, location: str | None, progress: Progress) -> None:
    """Record the same cases again in float32. The rule changes last, so a failure harms nothing."""
    old = read_challenge_to_run(source)
    golden = track_of(old).read_logit_golden(source)
    if golden is None:
        progress.note("This challenge records no logits, so there is nothing to upgrade.")
        return
    bundle = _pinned_bundle(old, location)
    goldens = [golden, bundle.golden] if bundle else [golden]
    if has_budget(old, *goldens):
        progress.note("This challenge already has an accuracy budget.")
        return
    store = reachable_store(location, source) if location and bundle else None
    version = latest(Challenge.SCHEMA)
    new = replace(old, schema_version=version, fidelity=replace(old.fidelity, rule="budget"))
    with machine_lock(progress), baseline_context(new, source, progress) as context:
        if golden.model_sha256 != context.model_sha256:
            raise UsageError(f"{PUBLIC_GOLDEN}: is of another model. Run `referee golden` first.")
        golden = record_again(context, golden)
        pin = old.private.sha256
        if store and bundle:
            pool = record_again(context, bundle.golden)
            pin = store_document(store, replace(bundle, golden=pool))
    write_document(source / PUBLIC_GOLDEN, golden)
    rules = dict.fromkeys(("rule", "tolerance", "gpu_tolerance"))  # the defaults take their place
    pinned = {"private": {"sha256": pin}} if pin else {}
    update_settings(source, schema_version=version, fidelity=rules, **pinned)
    if old.fidelity.tolerance > Fidelity().tolerance:
        progress.warn(
            "The old tolerance was wider than the default. To go on allowing a lower precision,"
            " name it with `referee mutants --allow NAME --write`."
        )
    season = " The new bundle starts a new season." if bundle else ""
    progress.note(f"It now has an accuracy budget. Commit {FILE_NAME} and {PUBLIC_GOLDEN}.{season}")
    progress.note("The workflows must use this version of the referee too.")


def _pinned_bundle(challenge: Challenge, location: str | None) -> Bundle | None:
    if challenge.private.sha256 is None:
        return None
    if location is None:
        raise UsageError("The hidden bundle has to be upgraded too. Name its store with --private.")
    bundle, _ = fetch_bundle(challenge, location, challenge.private.sha256)
    assert isinstance(bundle, Bundle)
    return bundle
