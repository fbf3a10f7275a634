"""The text of a pull request's comment and of its commit status. Pure.

Text that a stranger could have chosen appears only inside a code fence that it cannot close.
"""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlx_referee.contest.wording import change_text, notices, remedy_text, score_text
from mlx_referee.errors import Exit
from mlx_referee.formats.score import Row, Score
from mlx_referee.formats.timings import Bootstrap
from mlx_referee.publish.markdown import fenced
from mlx_referee.storage.templates import render

_OUTCOMES = {"passed": "✅ passed", "failed": "❌ failed", "skipped": "skipped", None: ""}
STATES = {"passed": "success", "failed": "failure", "incomplete": "error"}
_NO_COMMIT = "none"
_STAMP = re.compile(
    r"<!-- mlx-referee \S+ \S+ run=(\d+) attempt=(\d+) commit=(\w+) result=(\d) -->"
)


@dataclass(frozen=True)
class Subject:
    """What a comment is about. Only `comment --from` takes any of it from the artifact.

    `official` is None where nothing can be believed about the kind of run.
    """

    challenge: str
    folder: str
    official: bool | None
    commit: str | None
    pull: int | None = None
    url: str | None = None
    moved_on: bool = False
    remote: str = "origin"

    @property
    def kind(self) -> str:
        return "official" if self.official else "preview"


@dataclass(frozen=True)
class NoScore:
    """Why a run has no artifact that can be believed."""

    reason: str
    detail: str = ""


def comment_text(
    subject: Subject,
    result: Score | NoScore,
    rows: Sequence[Row],
    about: Sequence[Row] = (),
    caveats: Sequence[str] = (),
) -> str:
    score = result if isinstance(result, Score) else None
    remarks = [*(notices(score) if score else []), *caveats]
    if subject.moved_on:
        remarks.append("The pull request has changed since this commit.")
    headline, explanation, detail = _verdict(result)
    return render(
        "comment.md",
        {"fenced": fenced},
        challenge=subject.challenge,
        official=subject.official,
        headline=headline,
        explanation=explanation,
        notices=remarks,
        about=about,
        rows=rows,
        outcomes=_OUTCOMES,
        detail=detail,
        diagnostics=_diagnostics(score) if score else "",
        commit=subject.commit,
        url=subject.url,
        reproduce=_reproduce(subject),
    )


def commit_status(subject: Subject, result: Score | NoScore) -> tuple[str, str]:
    """Return the status's state and description."""
    description = ("" if subject.official else "Unofficial. ") + _verdict(result)[0]
    if isinstance(result, NoScore):
        return "error", description
    if result.hold is not None:
        return "pending", f"{description} Held."
    return STATES[result.status], description


def _verdict(result: Score | NoScore) -> tuple[str, str, str | None]:
    if isinstance(result, NoScore):
        return "No result.", result.reason, result.detail
    if (failure := result.failure) is None:
        return f"Passed, with a score of {score_text(result)}.", change_text(result), None
    code = failure.code
    place = (
        f"the {failure.gate.replace('_', '-')} gate" if failure.gate else f"the {failure.job} job"
    )
    failed = code.exit is Exit.FAILED
    blame = "The fault is in the submission." if failed else "This is not the submission's fault."
    headline = f"{'Failed' if failed else 'Incomplete'} at {place} ({code})."
    explanation = f"{code.meaning} {blame}\n\nWhat to try: {remedy_text(result)}"
    return headline, explanation, failure.detail


def _diagnostics(score: Score) -> str:
    facts: dict[str, object] = {}
    if estimates := score.estimates:
        facts["sessions"] = f"{estimates.sessions}, {estimates.schedule}"
        facts["machines"] = estimates.machines
        for name, phase in estimates.phases.items():
            speedups = " ".join(f"{speedup:.3f}" for speedup in phase.session_speedups[:30])
            facts[f"{name} by session"] = speedups or None
            facts[f"{name} bootstrap"] = phase.bootstrap and _bootstrap_text(phase.bootstrap)
    for key in score.metrics.__struct_fields__:
        if key.startswith(("expert_", "bandwidth_")):
            facts[f"{key} (self-reported)"] = getattr(score.metrics, key)
    facts["disk_bytes_read (counted by the system)"] = getattr(
        score.metrics, "disk_bytes_read", None
    )
    facts["judge"] = getattr(score.metrics, "semantic_gpqa_model", None)
    if machine := score.machine:
        versions = machine.versions
        facts["machine"] = f"{machine.processor}, {machine.cores} cores, {machine.memory_gb:g} GB"
        facts["backend"] = f"{machine.device}, {machine.backend}"
        facts["sandbox"] = f"{machine.sandbox}, frozen by {machine.freezer}"
        facts["versions"] = versions.summary
    if score.digests:
        facts["submission"] = score.digests.submission
    return "\n".join(
        f"{name}: {value:,.15g}" if isinstance(value, float) else f"{name}: {value}"
        for name, value in facts.items()
        if value is not None
    )


def _bootstrap_text(bootstrap: Bootstrap) -> str:
    low, high = bootstrap.ci95
    text = f"{bootstrap.ratio:.3f} ({low:.3f} to {high:.3f}), unpaired"
    return text if bootstrap.recomputed else f"{text}, not recomputed"


def _reproduce(subject: Subject) -> str:
    # By address, because a contestant's own origin is their fork.
    fetch = (
        f"git fetch {shlex.quote(subject.remote)} pull/{subject.pull}/head\n"
        if subject.pull
        else ""
    )
    return f"{fetch}referee run {shlex.quote(subject.folder)} --ref {subject.commit}"


def marker(subject: Subject) -> str:
    return f"<!-- mlx-referee {subject.challenge} {subject.kind} "


class Stamp(NamedTuple):
    """What a comment's hidden first line says about the run behind it."""

    run: int = 0
    attempt: int = 0
    commit: str = _NO_COMMIT
    has_result: bool = False


def stamped(subject: Subject, run: int, attempt: int, result: Score | NoScore, text: str) -> str:
    commit = subject.commit or _NO_COMMIT
    return stamp_line(marker(subject), run, attempt, commit, isinstance(result, Score)) + text


def stamp_line(start: str, run: int, attempt: int, commit: str, has_result: bool) -> str:
    return f"{start}run={run} attempt={attempt} commit={commit} result={has_result:d} -->\n"


def stamp_of(body: str) -> Stamp:
    found = _STAMP.match(body)
    return Stamp(int(found[1]), int(found[2]), found[3], found[4] == "1") if found else Stamp()


def newest(bodies: list[str]) -> str:
    """Pick the latest run's comment, but let no dead or misdirected run hide a result."""
    stamps = {body: stamp_of(body) for body in bodies}
    scored = {stamp.commit for stamp in stamps.values() if stamp.has_result}
    scored |= {_NO_COMMIT} if scored else set()
    standing = [
        body for body, stamp in stamps.items() if stamp.has_result or stamp.commit not in scored
    ]
    return max(standing, key=lambda body: stamps[body][:2])
