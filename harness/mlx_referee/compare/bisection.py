"""Finds the first commit that is slower than BASE, or is another model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mlx_referee.compare.conclusion import (
    failing_findings,
    is_at_fault,
    slowest_allowed,
    speedup_over,
)
from mlx_referee.compare.load.limits import judge_limits
from mlx_referee.compare.load.sizing import LoadWork
from mlx_referee.compare.plan import Work
from mlx_referee.compare.sides import Ref, Source, fetch_advice, is_shallow
from mlx_referee.compare.stopping import StopRule
from mlx_referee.compare.workloads import Turns
from mlx_referee.errors import UsageError
from mlx_referee.formats.comparison import (
    MAX_TEXT,
    OVERALL,
    Bisection,
    BisectionStep,
    CommitFinding,
    Comparison,
    Lengths,
    ModelRecord,
    Suspect,
)
from mlx_referee.formats.load import LOAD, LoadLimits, LoadRun
from mlx_referee.formats.text import neutralise
from mlx_referee.formats.timings import Session
from mlx_referee.progress import Progress
from mlx_referee.stats import PairedEstimate

SESSIONS_A_LOOK = 8
MAX_LOOKS = 3
MAX_STEPS = 64
MAX_COMMITS = 100_000
MAX_SUSPECTS = 100
CONFIDENCE = 0.98
"""Of one look. Three of them, each with the sessions of those before, stay under 5% in all."""

MeasureCommit = Callable[[str, Work], ModelRecord | None]
"""Compares a commit with BASE. It gives None for one that cannot be a side at all."""


def commits_between(base: Source, head: Source) -> list[str]:
    """List the commits after BASE up to HEAD. A merge stands for the whole of its branch."""
    if not (isinstance(base, Ref) and isinstance(head, Ref)):
        raise UsageError("--bisect needs git refs for both BASE and HEAD.")
    flags = ("--first-parent", "--ancestry-path", "--reverse", f"--max-count={MAX_COMMITS}")
    listing = base.repository.ask("rev-list", *flags, f"{base.commit}..{head.commit}")
    if not listing and is_shallow(base.repository):
        raise UsageError(
            f"--bisect finds no commits from BASE to HEAD in {base.repository.root}."
            + fetch_advice(base.repository)
        )
    if not listing:
        raise UsageError(
            "--bisect needs a HEAD that comes after BASE. To start where the two parted, write"
            f" {base.given}...{head.given} for BASE."
        )
    return listing.split()


@dataclass(frozen=True)
class Symptom:
    """What went wrong at HEAD, and the least work that shows it."""

    model: str
    work: Work
    max_slowdown: float
    scenarios: Sequence[str] = ()
    speedup: float | None = None
    """Over those scenarios. It is None if HEAD is another model."""
    accept_change: bool = False
    stops_the_run: bool = False
    """Whether HEAD could not even be checked. A commit that cannot be is then a bad one."""
    limits: LoadLimits | None = None
    """Those that HEAD misses under the load of `work`, if that is what went wrong."""


def symptom_of(comparison: Comparison, work: Work) -> Symptom | None:
    """Take the first model that is another model, or else the first that is too slow."""
    work = replace(
        work, stop=StopRule(sessions=work.stop.sessions or SESSIONS_A_LOOK), grading="never"
    )
    for model in comparison.models:
        if shows_it := _work_that_shows_a_fault(model, comparison, work):
            accepts = comparison.accept_change
            return Symptom(model.model, shows_it, comparison.max_slowdown, accept_change=accepts)
    for model in comparison.models:
        if model.trouble and model.trouble.side == "candidate":
            least = replace(work, checks=(), timed=model.trouble.stage == "run", replays=False)
            return Symptom(model.model, least, comparison.max_slowdown, stops_the_run=True)
    for model in comparison.models:
        rows = [row for row in comparison.results if row.model == model.model and row.speedup]
        slow = [row for row in rows if row.too_slow]
        if slow or any(row.too_slow for row in comparison.overall if row.model == model.model):
            scenarios = [row.scenario for row in slow or rows]
            return Symptom(
                model=model.model,
                work=replace(work, only=scenarios, sizes=_sizes_in(model), checks=()),
                max_slowdown=comparison.max_slowdown,
                scenarios=scenarios,
                speedup=speedup_over(model.sessions, scenarios).estimate.ratio,
            )
    return _missed_limits(comparison, work)


def _missed_limits(comparison: Comparison, work: Work) -> Symptom | None:
    for row in comparison.loads:
        model = next(each for each in comparison.models if each.model == row.model)
        if row.verdict == "failed" and (load := _load_in(model)):
            load = replace(load, rates=[row.rate])
            work = replace(work, only=[LOAD], load=load, checks=())
            return Symptom(model.model, work, comparison.max_slowdown, limits=load.limits)
    return None


def _load_in(model: ModelRecord) -> LoadWork | None:
    """A commit is put under the very same load."""
    if model.load is None:
        return None
    lengths = Lengths(prompt=model.load.prompt_tokens, reply=model.load.reply_tokens)
    return LoadWork(rates=model.load.rates, limits=model.load.limits, lengths=lengths)


def _work_that_shows_a_fault(model: ModelRecord, comparison: Comparison, work: Work) -> Work | None:
    """Repeat only the first check that failed, or else the scenarios whose replay did."""
    if failing := failing_findings(model, comparison.accept_change):
        return replace(work, timed=False, checks=[failing[0].check], replays=False, shrinks=False)
    failed = {check.name for check in model.checks if check.outcome == "failed"}
    if not failed:
        return None
    work = replace(work, checks=(), sizes=_sizes_in(model), load=_load_in(model))
    if failed == {OVERALL}:  # no one part shows it, so it takes them all
        return work
    return replace(work, quick=True, only=failed - {OVERALL})


def _sizes_in(model: ModelRecord) -> dict[str, Turns]:
    """A commit is given the same work, since a fault may show only at that depth."""
    return {each.name: each.turns for each in model.scenarios if not each.skipped}


def bisect(
    head: Ref,
    commits: Sequence[str],
    symptom: Symptom,
    *,
    measure: MeasureCommit,
    progress: Progress,
) -> Bisection:
    steps: list[BisectionStep] = []

    def look(index: int) -> CommitFinding:
        progress.note(f"Bisecting: trying {commits[index][:12]}.")
        step = try_commit(commits[index], symptom, measure)
        steps.append(step)
        progress.note(f"Bisecting: {step.commit[:12]} is {step.finding}.")
        return step.finding

    suspects = []
    for index in first_bad(len(commits), look)[:MAX_SUSPECTS]:
        subject = head.repository.ask("show", "--no-patch", "--format=%s", commits[index]) or ""
        suspects.append(Suspect(commit=commits[index], subject=neutralise(subject)[:MAX_TEXT]))
    return Bisection(
        model=symptom.model,
        fault="slower" if symptom.speedup or symptom.limits else "another model",
        commits=len(commits),
        steps=tuple(steps),
        suspects=tuple(suspects),
    )


def first_bad(count: int, look: Callable[[int], CommitFinding]) -> range:
    """Return where the first bad one of `count` commits can be. The last is known to be bad."""
    good = -1
    bad = count - 1
    passed_over: set[int] = set()
    for _ in range(MAX_STEPS):
        left = [index for index in range(good + 1, bad) if index not in passed_over]
        if not left:
            break
        middle = (good + bad) / 2
        chosen = min(left, key=lambda index: abs(index - middle))
        finding = look(chosen)
        if finding == "good":
            good = chosen
        elif finding == "bad":
            bad = chosen
        else:
            passed_over.add(chosen)
    return range(good + 1, bad + 1)


def try_commit(commit: str, symptom: Symptom, measure: MeasureCommit) -> BisectionStep:
    sessions: list[Session] = []
    speedup = None
    finding: CommitFinding = "unclear"
    looks = 0
    while finding == "unclear" and looks < MAX_LOOKS:
        record = measure(commit, symptom.work)
        looks += 1
        if record is None:
            finding = "broken"
        elif record.trouble and record.trouble.side == "candidate":
            finding = (
                "bad" if symptom.stops_the_run and record.trouble.stage != "build" else "broken"
            )
        elif record.trouble:  # BASE's or the machine's, which says nothing about this commit
            continue
        elif _skips_what_shows_it(record, symptom):
            finding = "broken"
        elif symptom.limits:
            sessions += record.sessions
            finding = judge_load([run for each in sessions for run in each.loads], symptom.limits)
        elif symptom.speedup is None:
            finding = "bad" if is_at_fault(record, symptom.accept_change) else "good"
        else:
            sessions += record.sessions
            estimate = speedup_over(sessions, symptom.scenarios, CONFIDENCE).estimate
            speedup = estimate.ratio
            finding = judge_speed(estimate, symptom.speedup, symptom.max_slowdown)
    return BisectionStep(commit=commit, finding=finding, looks=looks, speedup=speedup)


def _skips_what_shows_it(record: ModelRecord, symptom: Symptom) -> bool:
    needed = symptom.work.only or ()
    if needed and record.load and record.load.skipped:
        return True
    return any(each.skipped and each.name in needed for each in record.scenarios)


def judge_load(runs: Sequence[LoadRun], limits: LoadLimits) -> CommitFinding:
    verdict = judge_limits(runs, limits, CONFIDENCE)
    if verdict == "failed":
        return "bad"
    return "good" if verdict == "passed" else "unclear"


def judge_speed(estimate: PairedEstimate, at_head: float, max_slowdown: float) -> CommitFinding:
    """Say whether a commit is slower than BASE, or clearly is not as slow as HEAD."""
    low, high = estimate.ci95
    like_head = estimate.ratio < math.sqrt(at_head)
    if high < slowest_allowed(max_slowdown) or (high < 1 and like_head):
        return "bad"
    return "good" if low > at_head and not like_head else "unclear"
