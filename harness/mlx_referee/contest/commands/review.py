"""`referee review`, in three steps over a run folder, so that none needs another's powers.

`fetch` uses the network. `gather` runs the submission's server. `judge` holds the API key.
A runtime is only read, so its review has nothing to fetch or to gather.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from mlx_referee.contest.commands.options import ReviewOptions, Verdicts
from mlx_referee.contest.decide import is_reviewed
from mlx_referee.contest.jobs import setup
from mlx_referee.contest.jobs.context import reopen_context
from mlx_referee.contest.jobs.folder import RunFolder, add_to_public, open_run_folder
from mlx_referee.contest.jobs.options import RunOptions
from mlx_referee.contest.jobs.transform import transform_side
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.tracks.draft.review.facts import (
    Facts,
    gather_facts,
    make_probe,
    read_declaration,
)
from mlx_referee.contest.tracks.draft.review.lineage import Lineage, trace_lineage
from mlx_referee.contest.tracks.draft.review.reviewer import drafter_brief
from mlx_referee.contest.tracks.review.files import name_files
from mlx_referee.contest.tracks.review.judgement import (
    Judgement,
    Places,
    judge_checks,
    with_verdicts,
)
from mlx_referee.contest.tracks.review.reviewer import Brief
from mlx_referee.contest.tracks.review.runtime import runtime_brief
from mlx_referee.contest.validation.leaks import LeakScanner
from mlx_referee.errors import DocumentError, UsageError
from mlx_referee.formats.challenge import FILE_NAME, Challenge, read_challenge_to_run
from mlx_referee.formats.conversations import DraftGolden
from mlx_referee.formats.documents import read_document, write_document
from mlx_referee.formats.private import DraftBundle
from mlx_referee.formats.public import SCORE_FILE, check_destination, read_records
from mlx_referee.formats.review import (
    CHECKS,
    LOGIN,
    Checks,
    MaintainerVerdict,
    Review,
    digest_of_rules,
    review_faults,
    rule_names,
    status_of,
)
from mlx_referee.formats.review import FILE_NAME as REVIEW_FILE
from mlx_referee.formats.score import Score
from mlx_referee.formats.text import neutralise
from mlx_referee.formats.types import now
from mlx_referee.isolation.checkout import committed_digest, copy_as_committed
from mlx_referee.progress import Progress
from mlx_referee.storage import trees
from mlx_referee.storage.cache import machine_lock, removed_if_killed
from mlx_referee.storage.files import write_atomically

T = TypeVar("T")
Step = Literal["fetch", "gather", "judge"]


def review_alone(run: RunOptions, options: ReviewOptions, progress: Progress) -> Review:
    """Review in a run of its own, which never gets as far as a score."""
    _require_a_review(read_challenge_to_run(run.challenge), run.challenge / FILE_NAME)
    with open_run_folder(None) as folder:
        folder.reset()
        setup.run(run, folder, progress)
        steps = _steps(folder, options, progress)
        steps.fetch()
        steps.gather()
        return steps.judge()


def review_run(
    work: Path, step: Step | None, options: ReviewOptions, progress: Progress
) -> Review | None:
    """Review between two jobs of a run, while its private half is there."""
    with open_run_folder(work) as folder, removed_if_killed(folder.private):
        if not (folder.started and folder.private.exists()):
            raise UsageError(f"--work {work}: holds no unfinished run. Run `referee setup` first.")
        record = folder.records().setup
        if step and not (is_reviewed(record.challenge) or options.verdicts):  # as a workflow asks
            progress.note("The review is skipped: the challenge has no review.rules.")
            return None
        _require_a_review(record.challenge, work)
        if not record.asks_questions:
            progress.note("The review is skipped here: the first shard has it.")
            return None
        steps = _steps(folder, options, progress)
        if step in (None, "fetch"):
            steps.fetch()
        if step in (None, "gather"):
            steps.gather()
        if step not in (None, "judge"):
            return None
        folder.checkpoint(review := steps.judge())
        return review


def _require_a_review(challenge: Challenge, source: Path) -> None:
    if not is_reviewed(challenge):
        raise UsageError(
            f"{source}: only a draft challenge has a review, or one with review.rules. State some."
        )


def _steps(folder: RunFolder, options: ReviewOptions, progress: Progress) -> "_Steps":
    timed = track_of(folder.records().setup.challenge).traits.timed
    return (_RuntimeSteps if timed else _DrafterSteps)(folder, options, progress)


class _Steps(ABC):
    """Each step leaves what it found in the private half, for the next."""

    def __init__(self, folder: RunFolder, options: ReviewOptions, progress: Progress) -> None:
        self._folder, self._options, self._progress = folder, options, progress
        self._context, self._digests = reopen_context(folder, progress)
        self._challenge, self._candidate = self._context.challenge, folder.engine("candidate")
        self._kept = folder.private / "review"
        self._trajectory = self._kept / "trajectory"
        # Before any slow work, not after it.
        rules = self._challenge.review.rules
        check_verdicts(options.verdicts, self._digests.submission, rule_names(rules) or CHECKS)
        if options.out is not None:
            searched = self._digests.bundle
            check_out(options.out, self._digests.submission, searched, digest_of_rules(rules))
            if options.notes and options.notes.resolve().is_relative_to(options.out.resolve()):
                raise UsageError("--notes: may quote held-out data. Name a file outside --out.")

    @abstractmethod
    def fetch(self) -> None: ...

    @abstractmethod
    def gather(self) -> None: ...

    @abstractmethod
    def judge(self) -> Review: ...

    def _ask(self, brief: Brief, places: Places) -> Judgement:
        key = os.environ.get("ANTHROPIC_API_KEY", "").strip()
        return judge_checks(brief, self._challenge.review, places, key, self._progress)

    def _conclude(
        self, judgement: Judgement, paths: Collection[Path], facts: object, **fields: Any
    ) -> Review:
        """Make the review, add the maintainer's verdicts, and write what was asked for."""
        options = self._options
        review = Review(
            status=status_of(judgement.checks.values()),
            submission=self._digests.submission,
            timestamp=now(),
            model=judgement.model,
            file_count=len(paths),
            byte_count=sum(path.stat().st_size for path in paths),
            **fields,
        )
        review = with_verdicts(review, options.verdicts)
        for name, check in review.by_name().items():
            if name in options.verdicts and check.maintainer is None:
                self._progress.warn(f"{name} is not open, so your verdict on it is left out.")
        if options.out is not None:
            deliver(review, options.out)
        if options.notes is not None:
            notes = {"answers": judgement.answers, "facts": facts}
            write_atomically(options.notes, msgspec.json.format(msgspec.json.encode(notes)), 0o600)
        return review


class _RuntimeSteps(_Steps):
    def fetch(self) -> None:
        if self._options.trajectory is not None:
            raise UsageError("--trajectory: is for a drafter. Leave it out.")

    def gather(self) -> None:
        """Do nothing, since no runtime is run for its review."""

    def judge(self) -> Review:
        paths = name_files(self._candidate.code, baseline=self._context.baseline.code)
        own = {name: path for name, path in paths.items() if name.startswith("submission/")}
        # A name that met the leak scan could test a guess, so only the baseline's names are shown.
        shown = {name.replace("baseline/", "submission/", 1) for name in paths.keys() - own}
        places = Places(list(own), lambda name: name.decode() not in shown)
        brief = runtime_brief(self._challenge, paths)
        judgement = self._ask(brief, places)
        if others := [f"{n}: {name}" for n, name in enumerate(own, start=1) if name not in shown]:
            self._progress.quote("Files that go by their numbers:", neutralise("\n".join(others)))
        return self._conclude(
            judgement,
            own.values(),
            brief.facts,
            checks=None,
            rules=tuple(judgement.checks.values()),
            rules_digest=digest_of_rules(self._challenge.review.rules),
        )


class _DrafterSteps(_Steps):
    def fetch(self) -> None:
        trees.remove_tree(self._kept)
        if self._options.trajectory is not None:
            self._snapshot(self._options.trajectory)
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
        facts, paths, bundle = self._recall(Facts, "gather"), self._paths(), self._bundle()
        places = Places(list(paths), LeakScanner([bundle] if bundle else [], os.environ).scan)
        judgement = self._ask(drafter_brief(self._challenge, facts, paths), places)
        return self._conclude(
            judgement,
            paths.values(),
            facts,
            checks=Checks(**judgement.checks),
            trajectory=trees.folder_digest(self._trajectory) if self._trajectory.exists() else None,
            bundle=self._digests.bundle,
        )

    def _snapshot(self, source: Path) -> None:
        if not source.is_dir():
            raise UsageError(f"--trajectory {source}: is not a folder. Check the path.")
        limit = self._challenge.limits.submission_mb * 1e6
        try:
            names = trees.list_files(source, limit, skip=trees.LITTER)
        except trees.TreeError as error:
            raise UsageError(f"--trajectory {source}: {error}. Remove that part.") from None
        copy_as_committed(source, names, self._trajectory)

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


def parse_verdicts(
    typed: str | None, by: str | None, digest: str | None, submission: Path | None
) -> Verdicts:
    if typed is None:
        return {}
    if by is None or not re.fullmatch(LOGIN, by):
        raise UsageError("--verdicts needs --by with the maintainer's GitHub login.")
    digest = _digest_of(submission) if submission else (digest or "").lower()
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise UsageError("--verdicts needs the --submission that you read, or its --digest.")
    verdicts: Verdicts = {}
    for verdict in typed.lower().split(","):
        name, _, word = (part.strip() for part in verdict.partition("="))
        known = name in CHECKS or re.fullmatch("rule_[0-9]{1,2}", name)
        if not known or name in verdicts or word not in ("pass", "fail"):
            raise UsageError(
                f"--verdicts: cannot use {verdict[:80]!a}. Write CHECK=pass or CHECK=fail, at most"
                f" once for each of {', '.join(CHECKS)}; or for a runtime, rule_1 and so on."
            )
        verdicts[name] = MaintainerVerdict(passed=word == "pass", by=by, submission=digest)
    return verdicts


def _digest_of(submission: Path) -> str:
    if not submission.is_dir():
        raise UsageError(f"--submission {submission}: is not a folder. Check the path.")
    try:
        return committed_digest(submission)
    except trees.TreeError as error:
        raise UsageError(f"--submission {submission}: {error}. Name the reviewed one.") from None


def check_verdicts(verdicts: Verdicts, submission: str, checks: Collection[str]) -> None:
    if unknown := [name for name in verdicts if name not in checks]:
        raise UsageError(f"--verdicts: this review has no {unknown[0]}. Use {', '.join(checks)}.")
    if any(verdict.submission != submission for verdict in verdicts.values()):
        raise UsageError(
            f"--verdicts: are on another submission than {submission}, which is under review."
            " Read that one, and name it."
        )


def amend(out: Path, verdicts: Verdicts) -> Review:
    if not (path := out / REVIEW_FILE).is_file():
        raise UsageError(f"--out {out}: has no {REVIEW_FILE}. Review without --verdicts first.")
    review = read_document(Review, path)
    if faults := list(review_faults(review)):
        raise DocumentError(path, *(f"{fault} Review it again." for fault in faults))
    check_verdicts(verdicts, review.submission, review.by_name())
    for name, check in review.by_name().items():
        if name in verdicts and not review.rules and check.decided_by in ("evidence", "reviewer"):
            raise UsageError(
                f"--verdicts: {name} is not open; the {check.decided_by} decided it. Leave it out."
            )
    check_out(out, review.submission, review.bundle, review.rules_digest)
    deliver(amended := with_verdicts(review, verdicts), out)
    return amended


def check_out(out: Path, submission: str, bundle: str | None, rules: str | None) -> None:
    """Refuse a public folder whose run scored something other than what is reviewed."""
    check_destination(out)
    if not (out / SCORE_FILE).exists():
        return
    digests = read_document(Score, out / SCORE_FILE).digests
    if digests is None or digests.submission != submission:
        raise UsageError(f"--out {out}: holds a run of another submission. Name another folder.")
    if rules != digest_of_rules(read_records(out).setup.challenge.review.rules):
        raise UsageError(f"--out {out}: holds a run under other review.rules. Name another folder.")
    if rules is None and digests.bundle not in (None, bundle):
        raise UsageError(f"--out {out}: holds a run on held-out data. Give its --private.")


def deliver(review: Review, out: Path) -> None:
    if (out / SCORE_FILE).exists():
        add_to_public(out, review)
    else:
        write_document(out / REVIEW_FILE, review)
