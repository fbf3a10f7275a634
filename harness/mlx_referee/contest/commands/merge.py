"""`referee merge`: one run's public folder, from the public folders of its shards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlx_referee.contest.decide import executed
from mlx_referee.contest.jobs.folder import open_run_folder
from mlx_referee.contest.validation.validate import validate
from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.identity import MAX_SHARDS, Shard
from mlx_referee.formats.public import SCORE_FILE, check_destination, export, read_records
from mlx_referee.formats.records import MergedShard, MergeRecord, Records
from mlx_referee.formats.score import Score
from mlx_referee.formats.types import Document
from mlx_referee.progress import Progress

MAX_FOLDERS = 16 * MAX_SHARDS
_UNKNOWN = object()
"""Stands for a fact that a shard lacks because its setup did not finish."""


@dataclass(frozen=True)
class ShardAttempt:
    """One try at one shard."""

    folder: Path
    shard: Shard
    records: Records
    score: Score

    @property
    def finished(self) -> bool:
        return self.score.failure is not None and self.score.failure.code is Code.AWAITING_MERGE

    @property
    def failed(self) -> bool:
        return self.score.status == "failed"


def merge(paths: Sequence[Path], out: Path, progress: Progress) -> Score:
    check_destination(out)
    attempts = [_read_attempt(folder) for folder in _shard_folders(paths)]
    if not attempts:
        raise RunError(Code.MISSING_SHARD, "There is no shard at all.")
    if any(out.resolve() == attempt.folder.resolve() for attempt in attempts):
        raise UsageError(f"--out {out}: is one of the shards. Name another folder.")
    if fault := next(conflicts(attempts), None):
        raise UsageError(f"{fault} Merge the shards of one run, each attempt once.")

    chosen = pick_attempts(attempts)
    for attempt in chosen:
        ending = "finished" if attempt.finished else attempt.score.status
        shard = attempt.shard
        progress.note(f"Shard {shard.index}, attempt {shard.run_attempt}: {ending}.")
    candidate_ran = any(executed(attempt.records) for attempt in attempts)
    with open_run_folder(None) as folder:
        folder.reset()
        folder.checkpoint(*_merged_records(chosen, candidate_ran))
        export(folder.public, out)
        return folder.score()


def _merged_records(chosen: Sequence[ShardAttempt], candidate_ran: bool) -> list[Document]:
    """Return one shard's job records, with every shard's measurements if all have finished."""
    leading = _leading_attempt(chosen)
    kept = chosen if leading.finished else [leading]
    documents: list[Document] = [
        record for record in leading.records.jobs.values() if record is not None
    ]
    shards = []
    for attempt in kept:
        documents += attempt.records.sessions
        documents += attempt.records.totals
        shard = attempt.shard
        machine = attempt.records.setup.machine
        if machine is not None:
            merged = MergedShard(index=shard.index, run_attempt=shard.run_attempt, machine=machine)
            shards.append(merged)
    if leading.records.review is not None:
        documents.append(leading.records.review)
    documents.append(MergeRecord(shards=tuple(shards), executed=candidate_ran))
    return documents


def _leading_attempt(chosen: Sequence[ShardAttempt]) -> ShardAttempt:
    """Return the first that failed, or else the first that is incomplete, or else the first."""
    failed = [attempt for attempt in chosen if attempt.failed]
    unfinished = [attempt for attempt in chosen if not attempt.finished]
    return (failed or unfinished or chosen)[0]


def pick_attempts(attempts: Sequence[ShardAttempt]) -> list[ShardAttempt]:
    """Pick each shard's first attempt that ended in a result, so no rerun replaces bad luck."""
    by_shard: dict[int, list[ShardAttempt]] = {}
    for attempt in sorted(attempts, key=lambda attempt: attempt.shard.run_attempt):
        by_shard.setdefault(attempt.shard.index, []).append(attempt)
    chosen = []
    for index in sorted(by_shard):
        tries = by_shard[index]
        with_a_result = [attempt for attempt in tries if attempt.finished or attempt.failed]
        chosen.append(with_a_result[0] if with_a_result else tries[0])
    return chosen


def conflicts(attempts: Sequence[ShardAttempt]) -> Iterator[str]:
    """Say why these are not the shards of one run, each attempt once."""
    facts = {attempt.folder: _facts_of_the_run(attempt) for attempt in attempts}
    names = facts[attempts[0].folder].keys()
    for name in names:
        known = [folder for folder in facts if facts[folder][name] is not _UNKNOWN]
        for folder in known:
            if facts[folder][name] != facts[known[0]][name]:
                yield f"{folder} and {known[0]} differ in their {name}."
    seen: dict[tuple[int, int], ShardAttempt] = {}
    for attempt in attempts:
        first = seen.setdefault((attempt.shard.index, attempt.shard.run_attempt), attempt)
        if first is not attempt:
            yield f"{attempt.folder} and {first.folder} are both shard {attempt.shard.index}."


def _facts_of_the_run(attempt: ShardAttempt) -> dict[str, object]:
    """Return what all of a run's shards must agree on, by the name that a message gives it."""
    setup = attempt.records.setup
    digests = setup.digests
    return {
        "submission": (digests.submission, digests.rival) if digests else _UNKNOWN,
        "golden": (digests.golden, digests.questions, digests.bundle) if digests else _UNKNOWN,
        "challenge": setup.challenge,
        "baseline or model": (digests.baseline, digests.model) if digests else _UNKNOWN,
        "toolchains": setup.toolchains if digests else _UNKNOWN,
        "scoring rule": setup.scoring_version,
        "referee": digests.harness if digests else _UNKNOWN,
        "commit": setup.commit,
        "mode": (setup.mode, setup.hidden),
        "runner label": setup.runner,
        "number of sessions": setup.plan.sessions if setup.machine else _UNKNOWN,
        "number of shards": attempt.shard.count,
        "workflow run": attempt.shard.run_id,
    }


def _shard_folders(paths: Sequence[Path]) -> list[Path]:
    """Find the shards. A path is one, or holds several, as a download of artifacts does."""
    folders = []
    for path in paths:
        if not path.is_dir():
            raise UsageError(f"{path}: is not a folder. Name the shards' public folders, unzipped.")
        if (path / SCORE_FILE).exists():
            folders.append(path)
        else:
            folders += sorted(child for child in path.iterdir() if child.is_dir())
    if len(folders) > MAX_FOLDERS:
        raise UsageError(f"There are over {MAX_FOLDERS:,} folders. Name only one run's shards.")
    return folders


def _read_attempt(folder: Path) -> ShardAttempt:
    score = validate(folder).score
    if score is None:
        raise UsageError(f"{folder}: is not valid. Run `referee validate` on it for the faults.")
    records = read_records(folder)
    if records.setup.shard is None or records.merge is not None:
        raise UsageError(f"{folder}: is not a shard. Shards come from `referee run --shard I/N`.")
    return ShardAttempt(folder=folder, shard=records.setup.shard, records=records, score=score)
