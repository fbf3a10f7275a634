"""What the reviewer is asked about a runtime: whether its changes keep the organiser's rules."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mlx_referee.contest.tracks.review.files import File, Observation, kind_of
from mlx_referee.contest.tracks.review.reviewer import Brief, Question, ReviewerAnswer
from mlx_referee.contest.tracks.review.tools import Workspace
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.review import FindingCode, rule_names
from mlx_referee.storage.files import read_file_up_to
from mlx_referee.storage.trees import file_sha256

SUBJECT = """You review one submission to a contest of LLM runtimes, on one of its rules.

A submission is the folder submission/. Its transform.py lays out the model's weights, and its
runtime.py runs them. It is timed against baseline/, the organiser's own code, which keeps every
rule. Other gates have checked its accuracy. You judge its method, and only by this rule.

The user message is a JSON object from the referee. "rule" says what to decide, "grounds" lists the
answers that you may give, and "evidence" is what the referee found. "diff" is the change from
baseline/ to submission/. It leaves out the files in "not_in_the_diff", so read those with the
tools. Follow what the changed code imports and calls. Cite only lines of submission/."""

MAX_SOURCE_BYTES = 1 << 20
"""A changed file that is larger is data, or more than a reviewer would read."""
DIFF_CHARACTERS, DIFF_LINES = 100_000, 3000
"""The whole diff's size, and the longest file in it: comparing lines can take quadratic time."""
MAX_FINDINGS = 20


def runtime_brief(challenge: Challenge, paths: Mapping[str, Path]) -> Brief:
    """Brief the reviewer on a runtime. `paths` has the files of submission/ and baseline/."""
    files = {name: _describe(name, path) for name, path in paths.items()}
    workspace, changed = Workspace(files.values(), paths), _changed(files)
    unreadable = [f.name for f in changed if f.bundled and not _is_source(f, paths[f.name])]
    findings = [Observation(FindingCode.NOT_SOURCE, name) for name in unreadable[:MAX_FINDINGS]]
    diff, left_out = _diff(changed, workspace)
    rules = challenge.review.rules
    return Brief(
        subject=SUBJECT,
        facts={"model": challenge.model.id, "diff": diff, "not_in_the_diff": left_out[:200]},
        questions={
            name: Question(rule, ("breaks_the_rule",), findings, _objections)
            for name, rule in zip(rule_names(rules), rules, strict=True)
        },
        workspace=workspace,
    )


def _describe(name: str, path: Path) -> File:
    kind = kind_of(read_file_up_to(path, MAX_SOURCE_BYTES))
    return File(name=name, size=path.stat().st_size, sha256=file_sha256(path), kind=kind)


def _is_source(file: File, path: Path) -> bool:
    """Say whether the reviewer sees what Python would. In UTF-7, a comment can hold code."""
    if file.kind != "text" or file.size > MAX_SOURCE_BYTES:
        return False
    opening = b"\n".join(read_file_up_to(path, MAX_SOURCE_BYTES).splitlines()[:2])
    declared = re.findall(rb"(?m)^[ \t\f]*#.*?coding[:=][ \t]*([-\w.]+)", opening)
    return all(re.fullmatch(rb"(?i)utf[-_]?8|ascii|latin[-_]?1", name) for name in declared)


def _on(side: str, name: str) -> str:
    return f"{side}/{name.partition('/')[2]}"


def _changed(files: Mapping[str, File]) -> list[File]:
    """List the submission's new and changed files, and the baseline's that it lacks."""
    changed = []
    for name, file in files.items():
        other = files.get(_on("baseline" if file.bundled else "submission", name))
        if other is None or (file.bundled and other.sha256 != file.sha256):
            changed.append(file)
    return changed


def _diff(changed: Sequence[File], workspace: Workspace) -> tuple[str, list[str]]:
    """Return the diff of as many whole files as fit, code first, and the names of the others."""
    diff, left_out = "", []
    for file in sorted(changed, key=lambda file: (not file.name.endswith(".py"), file.size)):
        names, part = (_on("baseline", file.name), _on("submission", file.name)), ""
        if file.kind == "text" and file.size <= DIFF_CHARACTERS - len(diff):
            before, after = (workspace.lines(name) if name in workspace else [] for name in names)
            if max(len(before), len(after)) <= DIFF_LINES:
                part = "\n".join(difflib.unified_diff(before, after, *names, lineterm=""))
        if part and len(diff) + len(part) < DIFF_CHARACTERS:
            diff += f"{part}\n"
        else:
            left_out.append(file.name)
    return diff, left_out


def _objections(answer: ReviewerAnswer) -> Iterator[str]:
    if not all(citation.path.startswith("submission/") for citation in answer.citations):
        yield "Cite only lines of submission/."
