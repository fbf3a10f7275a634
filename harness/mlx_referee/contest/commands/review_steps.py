"""A review's three steps over a run folder, which are apart so that none needs another's powers.

`fetch` uses the network. `gather` runs the submission's server. `judge` holds the API key.
A runtime is only read, so its review has nothing to fetch or to gather.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from mlx_referee.contest.commands.options import ReviewOptions
from mlx_referee.contest.commands.review_output import check_out, deliver
from mlx_referee.contest.commands.review_verdicts import check_verdicts
from mlx_referee.contest.jobs.context import reopen_context
from mlx_referee.contest.jobs.folder import RunFolder
from mlx_referee.contest.jobs.transform import transform_side
from mlx_referee.contest.tracks.draft.review.brief import drafter_brief
from mlx_referee.contest.tracks.draft.review.facts import (
    Facts,
    gather_facts,
    make_probe,
    read_declaration,
)
from mlx_referee.contest.tracks.draft.review.lineage import Lineage, trace_lineage
from mlx_referee.contest.tracks.review.files import is_in_submission, name_files, name_on_side
from mlx_referee.contest.tracks.review.judgement import (
    Places,
    ReviewJudgement,
    judge_checks,
    with_verdicts,
)
from mlx_referee.contest.tracks.review.reviewer import Brief
from mlx_referee.contest.tracks.review.runtime import runtime_brief
from mlx_referee.contest.validation.leaks import LeakScanner
from mlx_referee.errors import UsageError
from mlx_referee.formats.conversations import Conversation, DraftGolden
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.private import DraftBundle
from mlx_referee.formats.review import (
    CHECKS,
    Checks,
    Review,
    digest_of_rules,
    rule_names,
    status_of,
)
from mlx_referee.formats.text import neutralise
from mlx_referee.formats.types import now
from mlx_referee.isolation.checkout import copy_as_committed
from mlx_referee.progress import Progress
from mlx_referee.storage import trees
from mlx_referee.storage.cache import machine_lock
from mlx_referee.storage.files import write_atomically

T = TypeVar("T")
_OWNER_ONLY = 0o600


class ReviewSteps(ABC):
    """What the reviews of a runtime and of a drafter share."""

    def __init__(self, folder: RunFolder, options: ReviewOptions, progress: Progress) -> None:
        self._folder = folder
        self._options = options
        self._progress = progress
        self._context, self._digests = reopen_context(folder, progress)
        self._challenge = self._context.challenge
        self._candidate = folder.engine("candidate")
        self._check_options()  # before any slow work, not after it

    @abstractmethod
    def fetch(self) -> None: ...

    @abstractmethod
    def gather(self) -> None: ...

    @abstractmethod
    def judge(self) -> Review: ...

    def _check_options(self) -> None:
        options = self._options
        rules = self._challenge.review.rules
        checks = rule_names(rules) if rules else CHECKS
        check_verdicts(options.verdicts, submission=self._digests.submission, checks=checks)
        if options.out is None:
            return
        check_out(
            options.out,
            submission=self._digests.submission,
            bundle=self._digests.bundle,
            rules=digest_of_rules(rules),
        )
        if options.notes and options.notes.resolve().is_relative_to(options.out.resolve()):
            raise UsageError("--notes: may quote held-out data. Name a file outside --out.")

    def _judge_checks(self, brief: Brief, places: Places) -> ReviewJudgement:
        api_key = os.environ.get("ANTHROPIC_API_KEY", "").strip()
        return judge_checks(
            brief, self._challenge.review, places, api_key=api_key, progress=self._progress
        )

    def _make_review(
        self, judgement: ReviewJudgement, paths: Collection[Path], **fields: Any
    ) -> Review:
        """Make the review of these files, with the maintainer's verdicts."""
        review = Review(
            status=status_of(judgement.checks.values()),
            submission=self._digests.submission,
            timestamp=now(),
            model=judgement.model,
            file_count=len(paths),
            byte_count=sum(path.stat().st_size for path in paths),
            **fields,
        )
        verdicts = self._options.verdicts
        review = with_verdicts(review, verdicts)
        for name, check in review.by_name().items():
            if name in verdicts and check.maintainer is None:
                self._progress.warn(f"{name} is not open, so your verdict on it is left out.")
        return review

    def _write_outputs(self, review: Review, judgement: ReviewJudgement, facts: object) -> None:
        """Write the review to --out, and the private notes to --notes, where those were given."""
        if self._options.out is not None:
            deliver(review, self._options.out)
        if self._options.notes is not None:
            notes = msgspec.json.encode({"answers": judgement.answers, "facts": facts})
            write_atomically(self._options.notes, msgspec.json.format(notes), _OWNER_ONLY)


class RuntimeReview(ReviewSteps):
    def fetch(self) -> None:
        if self._options.trajectory is not None:
            raise UsageError("--trajectory: is for a drafter. Leave it out.")

    def gather(self) -> None:
        """Do nothing, since no runtime is run for its review."""

    def judge(self) -> Review:
        paths = name_files(self._candidate.code, baseline=self._context.baseline.code)
        submitted = [name for name in paths if is_in_submission(name)]
        # A name that met the leak scan could test a guess, so only the baseline's names are shown.
        shown = {name_on_side("submission", name) for name in paths if not is_in_submission(name)}
        places = Places(submitted, withheld=lambda name: name not in shown)
        brief = runtime_brief(self._challenge, paths)
        judgement = self._judge_checks(brief, places)

        numbered = [
            f"{number}: {name}"
            for number, name in enumerate(submitted, start=1)
            if name not in shown
        ]
        if numbered:
            self._progress.quote("Files that go by their numbers:", neutralise("\n".join(numbered)))
        review = self._make_review(
            judgement,
            [paths[name] for name in submitted],
            checks=None,
            rules=tuple(judgement.checks.values()),
            rules_digest=digest_of_rules(self._challenge.review.rules),
        )
        self._write_outputs(review, judgement, brief.facts)
        return review


class DrafterReview(ReviewSteps):
    """Each step leaves what it found in the run folder's private half, for the next."""

    def __init__(self, folder: RunFolder, options: ReviewOptions, progress: Progress) -> None:
        super().__init__(folder, options, progress)
        self._saved = folder.private / "review"
        self._trajectory = self._saved / "trajectory"

    def fetch(self) -> None:
        trees.remove_tree(self._saved)
        if self._options.trajectory is not None:
            self._copy_trajectory(self._options.trajectory)
        self._progress.stage("Fingerprinting the checkpoints")
        declared = read_declaration(self._candidate.code)
        lineage = trace_lineage(
            self._challenge,
            declared,
            self._paths(),
            reference=self._folder.reference,
            progress=self._progress,
        )
        self._save(lineage)

    def gather(self) -> None:
        lineage = self._load(Lineage, saved_by="fetch")
        bundle = self._bundle()
        public = read_document(DraftGolden, self._folder.public_golden).cases
        with machine_lock(self._progress):  # all of this would disturb another run's timing
            hidden: tuple[Conversation, ...] = ()
            if bundle is not None:
                hidden = bundle.golden.cases
                transform_side(self._context, self._context.baseline)
            probe = make_probe(self._context, hidden=hidden, public=public)
            facts = gather_facts(
                self._context,
                self._candidate,
                self._paths(),
                declared=read_declaration(self._candidate.code),
                lineage=lineage,
                probe=probe,
            )
            self._save(facts)

    def judge(self) -> Review:
        facts = self._load(Facts, saved_by="gather")
        paths = self._paths()
        bundle = self._bundle()
        scanner = LeakScanner([bundle] if bundle else [], os.environ)
        places = Places(list(paths), withheld=lambda name: bool(scanner.scan(name.encode())))
        brief = drafter_brief(self._challenge, facts, paths)
        judgement = self._judge_checks(brief, places)

        trajectory_digest = None
        if self._trajectory.exists():
            trajectory_digest = trees.folder_digest(self._trajectory)
        review = self._make_review(
            judgement,
            paths.values(),
            checks=Checks(**judgement.checks),
            trajectory=trajectory_digest,
            bundle=self._digests.bundle,
        )
        self._write_outputs(review, judgement, facts)
        return review

    def _copy_trajectory(self, source: Path) -> None:
        if not source.is_dir():
            raise UsageError(f"--trajectory {source}: is not a folder. Check the path.")
        limit = self._challenge.limits.submission_mb * 1e6
        try:
            names = trees.list_files(source, limit, skip=trees.LITTER)
        except trees.TreeError as error:
            raise UsageError(f"--trajectory {source}: {error}. Remove that part.") from None
        copy_as_committed(source, names, self._trajectory)

    def _paths(self) -> dict[str, Path]:
        trajectory = self._trajectory if self._trajectory.exists() else None
        return name_files(self._candidate.code, trajectory=trajectory)

    def _bundle(self) -> DraftBundle | None:
        bundle = self._folder.bundle()
        return bundle if isinstance(bundle, DraftBundle) else None

    def _save(self, found: Lineage | Facts) -> None:
        path = self._saved / type(found).__name__
        write_atomically(path, msgspec.json.encode(found), _OWNER_ONLY)

    def _load(self, kind: type[T], *, saved_by: str) -> T:
        path = self._saved / kind.__name__
        if not path.exists():
            raise UsageError(f"The next step of this review is `--step {saved_by}`.")
        return msgspec.json.decode(path.read_bytes(), type=kind)
