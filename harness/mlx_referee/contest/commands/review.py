"""`referee review`, in three steps over a run folder, so that none needs another's powers.

`fetch` uses the network. `gather` runs the submission's server. `judge` holds the API key.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from mlx_referee.contest.commands import review_verdicts
from mlx_referee.contest.jobs import setup
from mlx_referee.contest.jobs.context import reopen_context
from mlx_referee.contest.jobs.folder import RunFolder, open_run_folder
from mlx_referee.contest.jobs.options import RunOptions
from mlx_referee.contest.jobs.transform import transform_side
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.tracks.draft.review.facts import Facts
from mlx_referee.contest.tracks.draft.review.gathering import (
    gather_facts,
    make_probe,
    read_declaration,
)
from mlx_referee.contest.tracks.draft.review.inventory import name_files
from mlx_referee.contest.tracks.draft.review.judgement import judge_checks
from mlx_referee.contest.tracks.draft.review.lineage import Lineage, trace_lineage
from mlx_referee.contest.tracks.draft.review.report import Places, with_verdicts
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import FILE_NAME, Challenge, read_challenge
from mlx_referee.formats.conversations import DraftGolden
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.private import DraftBundle
from mlx_referee.formats.review import Checks, Review, status_of
from mlx_referee.formats.types import now
from mlx_referee.progress import Progress
from mlx_referee.storage import trees
from mlx_referee.storage.atomic import write_atomically
from mlx_referee.storage.locks import machine_lock
from mlx_referee.validation.leaks import LeakScanner

T = TypeVar("T")
Step = Literal["fetch", "gather", "judge"]


@dataclass(frozen=True)
class ReviewOptions:
    trajectory: Path | None = None
    out: Path | None = None
    notes: Path | None = None
    verdicts: review_verdicts.Verdicts = field(default_factory=dict)


def review_alone(options: RunOptions, order: ReviewOptions, progress: Progress) -> Review:
    """Sets up a run of its own, which never gets as far as a score."""
    _require_draft(read_challenge(options.challenge), options.challenge / FILE_NAME)
    with open_run_folder(None) as folder:
        folder.reset()
        setup.run(options, folder, progress)
        steps = _Steps(folder, order, progress)
        steps.fetch()
        steps.gather()
        return steps.judge()


def review_run(
    work: Path, step: Step | None, order: ReviewOptions, progress: Progress
) -> Review | None:
    """Between two jobs of a run, while its private half is there."""
    with open_run_folder(work) as folder:
        if not (folder.started and folder.private.exists()):
            raise UsageError(f"--work {work}: holds no unfinished run. Run `referee setup` first.")
        _require_draft(folder.records().setup.challenge, work)
        steps = _Steps(folder, order, progress)
        if step in (None, "fetch"):
            steps.fetch()
        if step in (None, "gather"):
            steps.gather()
        if step not in (None, "judge"):
            return None
        folder.checkpoint(review := steps.judge())
        return review


def _require_draft(challenge: Challenge, source: Path) -> None:
    if not track_of(challenge).traits.reviewed:
        raise UsageError(f"{source}: only a draft challenge has a review. Use `referee run`.")


class _Steps:
    """Each step leaves what it found in the private half, for the next."""

    def __init__(self, folder: RunFolder, order: ReviewOptions, progress: Progress) -> None:
        self._folder, self._order, self._progress = folder, order, progress
        self._context, self._digests = reopen_context(folder, progress)
        self._challenge, self._candidate = self._context.challenge, folder.engine("candidate")
        self._kept = folder.private / "review"
        self._trajectory = self._kept / "trajectory"
        # Before any slow work, not after it.
        review_verdicts.check_subject(order.verdicts, self._digests.submission)
        if order.out is not None:
            review_verdicts.check_out(order.out, self._digests.submission, self._digests.bundle)
            if order.notes and order.notes.resolve().is_relative_to(order.out.resolve()):
                raise UsageError("--notes: may quote held-out data. Name a file outside --out.")

    def fetch(self) -> None:
        trees.remove_tree(self._kept)
        if self._order.trajectory is not None:
            self._snapshot(self._order.trajectory)
        self._progress.stage("Fingerprinting the checkpoints")
        declared, reference = read_declaration(self._candidate.code), self._folder.reference
        self._keep(
            trace_lineage(self._challenge, declared, self._paths(), reference, self._progress)
        )

    def gather(self) -> None:
        lineage, context, bundle = self._recall(Lineage, "fetch"), self._context, self._bundle()
        public = read_document(DraftGolden, self._folder.public_golden).cases
        with machine_lock(self._progress):  # all of this would disturb another run's timing
            if bundle is not None:
                transform_side(context, context.baseline)
            probe = make_probe(context, bundle.golden.cases if bundle else (), public)
            paths, declared = self._paths(), read_declaration(self._candidate.code)
            self._keep(gather_facts(context, self._candidate, paths, declared, lineage, probe))

    def judge(self) -> Review:
        facts, paths, order = self._recall(Facts, "gather"), self._paths(), self._order
        bundle, key = self._bundle(), os.environ.get("ANTHROPIC_API_KEY", "").strip()
        places = Places(list(paths), LeakScanner([bundle] if bundle else [], os.environ).scan)
        judgement = judge_checks(self._challenge, facts, paths, places, key, self._progress)
        checks, apart = Checks(**judgement.checks), self._trajectory.exists()
        review = Review(
            status=status_of(checks),
            submission=self._digests.submission,
            trajectory=trees.folder_digest(self._trajectory) if apart else None,
            bundle=self._digests.bundle,
            timestamp=now(),
            model=judgement.model,
            file_count=len(facts.inventory.files),
            byte_count=sum(file.size for file in facts.inventory.files),
            checks=checks,
        )
        review = with_verdicts(review, order.verdicts)
        for name, check in review.checks.by_name().items():
            if name in order.verdicts and check.maintainer is None:
                self._progress.warn(f"{name} is not open, so your verdict on it is left out.")
        if order.out is not None:
            review_verdicts.deliver(review, order.out)
        if order.notes is not None:
            notes = {"answers": judgement.answers, "facts": facts}
            write_atomically(order.notes, msgspec.json.format(msgspec.json.encode(notes)), 0o600)
        return review

    def _snapshot(self, source: Path) -> None:
        if not source.is_dir():
            raise UsageError(f"--trajectory {source}: is not a folder. Check the path.")
        limit = self._challenge.limits.submission_mb * 1e6
        try:
            names = trees.list_files(source, limit, skip=trees.LITTER)
        except trees.TreeError as error:
            raise UsageError(f"--trajectory {source}: {error}. Remove that part.") from None
        trees.copy_files(source, names, self._trajectory)

    def _paths(self) -> dict[str, Path]:
        apart = self._trajectory if self._trajectory.exists() else None
        return name_files(self._candidate.code, apart)

    def _bundle(self) -> DraftBundle | None:
        bundle = self._folder.bundle()
        return bundle if isinstance(bundle, DraftBundle) else None

    def _keep(self, found: Lineage | Facts) -> None:
        write_atomically(self._kept / type(found).__name__, msgspec.json.encode(found), 0o600)

    def _recall(self, kind: type[T], step: Step) -> T:
        if not (path := self._kept / kind.__name__).exists():
            raise UsageError(f"The next step of this review is `--step {step}`.")
        return msgspec.json.decode(path.read_bytes(), type=kind)
