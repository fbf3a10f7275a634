"""`referee merge`: one run's public folder, from the public folders of its shards."""

from collections.abc import Callable, Iterator, Sequence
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
from mlx_referee.progress import Progress

MAX_FOLDERS = 16 * MAX_SHARDS


@dataclass(frozen=True)
class Attempt:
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


_MUST_AGREE: dict[str, Callable[[Attempt], object]] = {
    "submission": lambda a: (d := a.records.setup.digests) and (d.submission, d.rival),
    "golden": lambda a: (d := a.records.setup.digests) and (d.golden, d.questions, d.bundle),
    "challenge": lambda a: a.records.setup.challenge,
    "baseline or model": lambda a: (d := a.records.setup.digests) and (d.baseline, d.model),
    "scoring rule": lambda a: a.records.setup.scoring_version,
    "referee": lambda a: (d := a.records.setup.digests) and d.harness,
    "commit": lambda a: (a.records.setup.commit,),
    "mode": lambda a: (a.records.setup.mode, a.records.setup.hidden),
    "runner label": lambda a: (a.records.setup.runner,),
    "number of sessions": lambda a: a.records.setup.machine and a.records.setup.plan.sessions,
    "number of shards": lambda a: a.shard.count,
    "workflow run": lambda a: (a.shard.run_id,),
}


def merge(paths: Sequence[Path], out: Path, progress: Progress) -> Score:
    check_destination(out)
    attempts = [_open(folder) for folder in _folders(paths)]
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
    # The job records are one shard's: a failure if there is one, or else the first shard's.
    lead = min(chosen, key=lambda attempt: (not attempt.failed, attempt.finished))
    kept = chosen if lead.finished else [lead]
    shards = tuple(
        MergedShard(
            index=a.shard.index, run_attempt=a.shard.run_attempt, machine=a.records.setup.machine
        )
        for a in kept
        if a.records.setup.machine is not None
    )
    with open_run_folder(None) as folder:
        folder.reset()
        folder.checkpoint(
            *filter(None, lead.records.jobs.values()),
            *(session for attempt in kept for session in attempt.records.sessions),
            *(totals for attempt in kept for totals in attempt.records.totals),
            *filter(None, [lead.records.review]),
            MergeRecord(shards=shards, executed=any(executed(a.records) for a in attempts)),
        )
        export(folder.public, out)
        return folder.score()


def pick_attempts(attempts: Sequence[Attempt]) -> list[Attempt]:
    """Pick each shard's first attempt that ended in a result, so no rerun replaces bad luck."""
    best: dict[int, Attempt] = {}
    for attempt in sorted(
        attempts, key=lambda a: (not (a.finished or a.failed), a.shard.run_attempt)
    ):
        best.setdefault(attempt.shard.index, attempt)
    return [best[index] for index in sorted(best)]


def conflicts(attempts: Sequence[Attempt]) -> Iterator[str]:
    for what, read in _MUST_AGREE.items():
        known = [attempt for attempt in attempts if read(attempt) is not None]
        for attempt in known:
            if read(attempt) != read(known[0]):
                yield f"{attempt.folder} and {known[0].folder} differ in their {what}."
    seen: dict[tuple[int, int], Attempt] = {}
    for attempt in attempts:
        first = seen.setdefault((attempt.shard.index, attempt.shard.run_attempt), attempt)
        if first is not attempt:
            yield f"{attempt.folder} and {first.folder} are both shard {attempt.shard.index}."


def _folders(paths: Sequence[Path]) -> list[Path]:
    """Find the shards. A path is one, or holds several, as a download of artifacts does."""
    folders = []
    for path in paths:
        if not path.is_dir():
            raise UsageError(f"{path}: is not a folder. Name the shards' public folders, unzipped.")
        inside = sorted(child for child in path.iterdir() if child.is_dir())
        folders += [path] if (path / SCORE_FILE).exists() else inside
    if len(folders) > MAX_FOLDERS:
        raise UsageError(f"There are over {MAX_FOLDERS:,} folders. Name only one run's shards.")
    return folders


def _open(folder: Path) -> Attempt:
    validation = validate(folder)
    if validation.score is None:
        raise UsageError(f"{folder}: is not valid. Run `referee validate` on it for the faults.")
    records = read_records(folder)
    if records.setup.shard is None or records.merge is not None:
        raise UsageError(f"{folder}: is not a shard. Shards come from `referee run --shard I/N`.")
    return Attempt(folder, records.setup.shard, records, validation.score)
