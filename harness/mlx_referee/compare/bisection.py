"""Finds the first commit that is slower than BASE, or is another model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

from mlx_referee.compare.conclusion import same_model, session_speedups, slowest_allowed
from mlx_referee.compare.plan import Work
from mlx_referee.compare.sides import Ref, Source, fetch_advice, is_shallow
from mlx_referee.errors import UsageError
from mlx_referee.formats.comparison import (
    MAX_TEXT,
    OVERALL,
    PAST_1024,
    SAMPLER,
    Bisection,
    BisectionStep,
    CommitFinding,
    Comparison,
    ModelRecord,
    Suspect,
)
from mlx_referee.formats.text import neutralise
from mlx_referee.progress import Progress
from mlx_referee.stats import paired_estimate

MAX_LOOKS, MAX_STEPS, MAX_COMMITS = 3, 64, 100_000
CONFIDENCE = 0.98
"""Of one look. Three of them, each with the sessions of those before, stay under 5% in all."""

Measure = Callable[[str, Work], ModelRecord | None]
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
    scenarios: Sequence[str] = ()
    speedup: float | None = None
    """Over those scenarios. It is None if HEAD is another model."""


def symptom_of(comparison: Comparison, work: Work) -> Symptom | None:
    """Take the first model that is another model, or else the first that is too slow."""
    for model in comparison.models:
        if failed := {check.name for check in model.checks if check.outcome == "failed"}:
            names = failed - {OVERALL, SAMPLER, PAST_1024}
            subtle = failed == {OVERALL}  # no one part shows it, so it takes them all
            part = replace(work, quick=True, only=names, probes=PAST_1024 in failed)
            return Symptom(model.model, replace(work if subtle else part, timed=False))
    for model in comparison.models:
        rows = [row for row in comparison.results if row.model == model.model and row.speedup]
        slow = [row for row in rows if row.too_slow]
        if slow or any(row.too_slow for row in comparison.overall if row.model == model.model):
            timed = [row.scenario for row in slow or rows]
            speedup = geometric_mean(session_speedups(model, timed))
            return Symptom(model.model, replace(work, only=timed, probes=False), timed, speedup)
    return None


def bisect(
    head: Ref,
    commits: Sequence[str],
    symptom: Symptom,
    max_slowdown: float,
    measure: Measure,
    progress: Progress,
) -> Bisection:
    steps: list[BisectionStep] = []

    def look(index: int) -> CommitFinding:
        progress.note(f"Bisecting: trying {commits[index][:12]}.")
        steps.append(step := try_commit(commits[index], symptom, max_slowdown, measure))
        progress.note(f"Bisecting: {step.commit[:12]} is {step.finding}.")
        return step.finding

    suspects = [commits[index] for index in first_bad(len(commits), look)[:100]]
    subjects = (head.repository.ask("show", "--no-patch", "--format=%s", c) for c in suspects)
    return Bisection(
        model=symptom.model,
        fault="slower" if symptom.speedup else "another model",
        commits=len(commits),
        steps=tuple(steps),
        suspects=tuple(
            Suspect(commit=commit, subject=neutralise(subject or "")[:MAX_TEXT])
            for commit, subject in zip(suspects, subjects, strict=True)
        ),
    )


def first_bad(count: int, look: Callable[[int], CommitFinding]) -> range:
    """Return where the first bad one of `count` commits can be. The last is known to be bad."""
    good, bad, passed_over = -1, count - 1, set[int]()
    for _ in range(MAX_STEPS):
        if not (left := [index for index in range(good + 1, bad) if index not in passed_over]):
            break
        middle = (good + bad) / 2
        finding = look(index := min(left, key=lambda index: abs(index - middle)))
        if finding == "good":
            good = index
        elif finding == "bad":
            bad = index
        else:
            passed_over.add(index)
    return range(good + 1, bad + 1)


def try_commit(
    commit: str, symptom: Symptom, max_slowdown: float, measure: Measure
) -> BisectionStep:
    speedups: list[float] = []
    finding: CommitFinding = "unclear"
    looks = 0
    while finding == "unclear" and looks < MAX_LOOKS:
        record, looks = measure(commit, symptom.work), looks + 1
        if record is None or (record.trouble and record.trouble.side == "candidate"):
            finding = "broken"
        elif record.trouble:  # BASE's or the machine's, which says nothing about this commit
            continue
        elif any(
            each.skipped and each.name in (symptom.work.only or ()) for each in record.scenarios
        ):
            finding = "broken"
        elif symptom.speedup is None:
            finding = "bad" if same_model(record) is False else "good"
        else:
            speedups += session_speedups(record, symptom.scenarios)
            finding = judge_speed(speedups, symptom.speedup, max_slowdown)
    speedup = geometric_mean(speedups) if speedups else None
    return BisectionStep(commit=commit, finding=finding, looks=looks, speedup=speedup)


def judge_speed(speedups: Sequence[float], at_head: float, max_slowdown: float) -> CommitFinding:
    """Say whether a commit is slower than BASE, or clearly is not as slow as HEAD."""
    estimate = paired_estimate(speedups, confidence=CONFIDENCE)
    (low, high), like_head = estimate.ci95, estimate.ratio < math.sqrt(at_head)
    if high < slowest_allowed(max_slowdown) or (high < 1 and like_head):
        return "bad"
    return "good" if low > at_head and not like_head else "unclear"
