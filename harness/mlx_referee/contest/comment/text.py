"""The text of a pull request's comment and of its commit status. Pure.

Text that a stranger could have chosen appears only inside a code fence that it cannot close.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from mlx_referee.contest.wording import change_text, notices, remedy_text, score_text
from mlx_referee.errors import Exit
from mlx_referee.formats.identity import describe_toolchains
from mlx_referee.formats.score import Row, Score
from mlx_referee.formats.timings import Bootstrap
from mlx_referee.publish.comments import COMMIT_STATES, CommitState, RunReport
from mlx_referee.publish.markdown import fenced
from mlx_referee.storage.templates import render

_OUTCOMES = {"passed": "✅ passed", "failed": "❌ failed", "skipped": "skipped", None: ""}
_MAX_SESSIONS_SHOWN = 30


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


@dataclass(frozen=True, kw_only=True)
class _VerdictText:
    """Only `detail` may hold a stranger's text."""

    headline: str
    explanation: str
    detail: str | None = None


def run_report(
    subject: Subject, result: Score | NoScore, rows: Sequence[Row] = (), about: Sequence[Row] = ()
) -> RunReport:
    """Word a run's comment and its commit status."""
    description = _verdict_text(result).headline
    if not subject.official:
        description = f"Unofficial. {description}"
    state: CommitState
    if isinstance(result, NoScore):
        state = "error"
    elif result.hold is not None:
        state = "pending"
        description += " Held."
    else:
        state = COMMIT_STATES[result.status]
    return RunReport(
        text=comment_text(subject, result, rows, about),
        state=state,
        description=description,
        has_result=isinstance(result, Score),
    )


def comment_text(
    subject: Subject,
    result: Score | NoScore,
    rows: Sequence[Row],
    about: Sequence[Row] = (),
    caveats: Sequence[str] = (),
) -> str:
    remarks: list[str] = []
    diagnostics = ""
    if isinstance(result, Score):
        remarks += notices(result)
        diagnostics = _diagnostics(result)
    remarks += caveats
    if subject.moved_on:
        remarks.append("The pull request has changed since this commit.")
    verdict = _verdict_text(result)
    return render(
        "comment.md",
        {"fenced": fenced},
        challenge=subject.challenge,
        official=subject.official,
        headline=verdict.headline,
        explanation=verdict.explanation,
        notices=remarks,
        about=about,
        rows=rows,
        outcomes=_OUTCOMES,
        detail=verdict.detail,
        diagnostics=diagnostics,
        commit=subject.commit,
        url=subject.url,
        reproduce=_commands_to_reproduce(subject),
    )


def _verdict_text(result: Score | NoScore) -> _VerdictText:
    if isinstance(result, NoScore):
        return _VerdictText(headline="No result.", explanation=result.reason, detail=result.detail)
    failure = result.failure
    if failure is None:
        return _VerdictText(
            headline=f"Passed, with a score of {score_text(result)}.",
            explanation=change_text(result),
        )
    if failure.gate:
        place = f"the {failure.gate.replace('_', '-')} gate"
    else:
        place = f"the {failure.job} job"
    if failure.code.exit is Exit.FAILED:
        outcome = "Failed"
        blame = "The fault is in the submission."
    else:
        outcome = "Incomplete"
        blame = "This is not the submission's fault."
    return _VerdictText(
        headline=f"{outcome} at {place} ({failure.code}).",
        explanation=f"{failure.code.meaning} {blame}\n\nWhat to try: {remedy_text(result)}",
        detail=failure.detail,
    )


def _diagnostics(score: Score) -> str:
    facts = _timing_facts(score) | _metric_facts(score) | _machine_facts(score)
    if score.digests:
        facts["submission"] = score.digests.submission
    lines = []
    for name, value in facts.items():
        if isinstance(value, float):
            lines.append(f"{name}: {value:,.15g}")
        elif value is not None:
            lines.append(f"{name}: {value}")
    return "\n".join(lines)


def _timing_facts(score: Score) -> dict[str, object]:
    estimates = score.estimates
    if estimates is None:
        return {}
    facts: dict[str, object] = {
        "sessions": f"{estimates.sessions}, {estimates.schedule}",
        "machines": estimates.machines,
    }
    for name, phase in estimates.phases.items():
        if speedups := phase.session_speedups[:_MAX_SESSIONS_SHOWN]:
            facts[f"{name} by session"] = " ".join(f"{speedup:.3f}" for speedup in speedups)
        if phase.bootstrap:
            facts[f"{name} bootstrap"] = _bootstrap_text(phase.bootstrap)
    return facts


def _metric_facts(score: Score) -> dict[str, object]:
    """Pick out the metrics that no row shows. Not every track has them."""
    metrics = score.metrics
    facts: dict[str, object] = {}
    for key in metrics.__struct_fields__:
        if key.startswith(("expert_", "bandwidth_")):
            facts[f"{key} (self-reported)"] = getattr(metrics, key)
    facts["disk_bytes_read (counted by the system)"] = getattr(metrics, "disk_bytes_read", None)
    facts["judge"] = getattr(metrics, "semantic_gpqa_model", None)
    return facts


def _machine_facts(score: Score) -> dict[str, object]:
    machine = score.machine
    if machine is None:
        return {}
    return {
        "machine": f"{machine.processor}, {machine.cores} cores, {machine.memory_gb:g} GB",
        "backend": f"{machine.device}, {machine.backend}",
        "sandbox": f"{machine.sandbox}, frozen by {machine.freezer}",
        "versions": machine.versions.summary,
        "toolchains": describe_toolchains(score.toolchains) or None,
    }


def _bootstrap_text(bootstrap: Bootstrap) -> str:
    low, high = bootstrap.ci95
    text = f"{bootstrap.ratio:.3f} ({low:.3f} to {high:.3f}), unpaired"
    return text if bootstrap.recomputed else f"{text}, not recomputed"


def _commands_to_reproduce(subject: Subject) -> str:
    commands = []
    if subject.pull:
        # By address, because a contestant's own origin is their fork.
        commands.append(f"git fetch {shlex.quote(subject.remote)} pull/{subject.pull}/head")
    commands.append(f"referee run {shlex.quote(subject.folder)} --ref {subject.commit}")
    return "\n".join(commands)
