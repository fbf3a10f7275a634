"""Turns an official run into a line of the log, from GitHub or from a maintainer's folder."""

from pathlib import Path

from msgspec.structs import replace

from mlx_referee.contest.comment.finished_run import ValidResult, official_target, result_of
from mlx_referee.contest.data import read_public_data
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.validation.validate import validate
from mlx_referee.errors import Exit, RefereeError, UsageError
from mlx_referee.formats.board import MAX_TITLE, BoardRun, Conditions, Fact, Origin
from mlx_referee.formats.challenge import read_challenge
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.public import MANIFEST_FILE, Manifest
from mlx_referee.formats.types import now
from mlx_referee.formats.versions import SCORING_VERSION
from mlx_referee.isolation.checkout import committed_digest
from mlx_referee.leaderboard.seasons import rules_digest
from mlx_referee.progress import Progress
from mlx_referee.publish.findings import validation_log
from mlx_referee.publish.runs import connect
from mlx_referee.services.github import Pull
from mlx_referee.storage.trees import digest_of

_NEVER_RAN = (None, "skipped", "startup_failure", "action_required")
_MEASURED_FILES = ("setup.json", "benchmark.json", "session-", "totals-")


class RefusedError(RefereeError):
    exit = Exit.FAILED


def from_folder(source: Path, folder: Path, origin: Origin) -> BoardRun:
    """Validate a public folder as an official run. The maintainer vouches for where it ran."""
    validation = validate(folder, source)
    score = validation.score
    if score is None:
        raise RefusedError(
            f"{validation_log(validation.faults, trusted=True)} If the challenge has changed since"
            " this run, name a checkout of it as it was."
        )
    if score.mode != "official":
        raise UsageError(
            f"--from {folder}: is a {score.mode} run, which never ranks. Add one that was made"
            " with --private."
        )
    run = _without_result(
        source,
        run_id=_fingerprint(folder)[:12],
        started=score.metrics.timestamp,
        commit=score.metrics.commit,
        origin=origin,
    )
    return _with_result(source, run, ValidResult(score, folder))


def from_github(
    source: Path, run_id: int, workflow: str | None, progress: Progress
) -> list[BoardRun]:
    """Collect every finished attempt, so that one which "Re-run" has hidden still counts."""
    name = read_challenge(source).name
    api = connect()
    latest = api.run(run_id)
    target = official_target(api, latest, workflow or f"{name}-official.yml")
    if target is None:
        progress.note("That is no official run of a pull request here, so it never ranks.")
        return []
    pull, commit = target
    if commit is None:
        progress.note("That run was not given a full SHA, so it ran nothing.")
        return []
    earlier = [api.attempt(run_id, number) for number in range(1, latest.attempt)]
    runs = []
    for attempt in [*earlier, latest]:
        if attempt.conclusion in _NEVER_RAN:
            progress.note(f"Attempt {attempt.attempt} of that run is still going, or did nothing.")
            continue
        # It counts even if the commit has left the pull request: a force-push buys no attempt.
        run = _without_result(
            source,
            run_id=f"{attempt.id}-{attempt.attempt}",
            started=attempt.started,
            commit=commit,
            origin=_origin(pull, f"{latest.url}/attempts/{attempt.attempt}"),
        )
        with result_of(api, attempt, source, commit, official=True, progress=progress) as result:
            if isinstance(result, ValidResult):
                run = _with_result(source, run, result)
        runs.append(run)
    return runs


def dispatched(source: Path, pull_request: int, commit: str, runner: str) -> BoardRun:
    """Describe a run that has not started, to ask the board whether it could count."""
    origin = _origin(connect().pull(pull_request))
    run = _without_result(source, run_id="0", started=now(), commit=commit, origin=origin)
    return replace(run, conditions=replace(run.conditions, runner=runner))


def _origin(pull: Pull, run_url: str | None = None) -> Origin:
    return Origin(
        author=pull.author,
        account=pull.account,
        title=pull.title[:MAX_TITLE],
        pull_request=pull.number,
        pull_request_url=pull.url,
        run_url=run_url,
    )


def _rules(source: Path, scoring_version: int) -> str:
    challenge = read_challenge(source)
    recorded = read_public_data(challenge, source).golden.model_sha256
    pinned = challenge.model
    model = recorded or pinned.sha256 or pinned.revision or str(pinned.path)
    return rules_digest(challenge, model, scoring_version)


def _without_result(
    source: Path, *, run_id: str, started: str, commit: str | None, origin: Origin
) -> BoardRun:
    """Describe a run by what is known without an artifact."""
    challenge = read_challenge(source)
    rows = track_of(challenge).describe(challenge)
    return BoardRun(
        id=run_id,
        started=started,
        commit=commit,
        origin=origin,
        conditions=Conditions(
            baseline=committed_digest(source / "baseline"),
            bundle=challenge.private.sha256,
            runner=None,
            rules=_rules(source, SCORING_VERSION),
        ),
        attempts=challenge.board.attempts,
        season=challenge.board.season,
        fingerprint=None,
        score=None,
        about=tuple(Fact(name=row.name, result=row.result) for row in rows),
    )


def _with_result(source: Path, run: BoardRun, result: ValidResult) -> BoardRun:
    """Add the result, which validation has held to the same rules, baseline and bundle."""
    score = result.score
    conditions = replace(run.conditions, rules=_rules(source, score.scoring_version))
    if score.digests:
        conditions = replace(conditions, baseline=score.digests.baseline, runner=score.runner)
    return replace(
        run,
        started=score.metrics.timestamp,
        conditions=conditions,
        fingerprint=_fingerprint(result.folder),
        score=score,
    )


def _fingerprint(folder: Path) -> str:
    """Digest what a run measured, which a review that is added later leaves as it was."""
    files = read_document(Manifest, folder / MANIFEST_FILE).files
    measured = [file for file in files if file.name.startswith(_MEASURED_FILES)]
    return digest_of({file.name: file.sha256 for file in measured})
