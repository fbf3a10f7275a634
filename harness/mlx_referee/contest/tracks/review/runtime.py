"""What the reviewer is asked about a runtime: whether its changes keep the organiser's rules."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlx_referee.contest.tracks.review.files import (
    MAX_OBSERVATIONS_OF_A_CODE,
    File,
    Observation,
    is_in_submission,
    kind_of,
    name_on_side,
)
from mlx_referee.contest.tracks.review.reviewer import Brief, CheckQuestion, ReviewerAnswer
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
MAX_DIFF_CHARACTERS = 100_000
MAX_DIFFED_LINES = 3000
"""The longest file in the diff: comparing lines can take quadratic time."""
MAX_LEFT_OUT_NAMES = 200

_CODING_DECLARATION = re.compile(rb"(?m)^[ \t\f]*#.*?coding[:=][ \t]*([-\w.]+)")
_PLAIN_CODING = re.compile(rb"(?i)utf[-_]?8|ascii|latin[-_]?1")


@dataclass(frozen=True)
class _SourceDiff:
    text: str
    left_out: list[str]
    """The names of the changed files that are not in the text."""


def runtime_brief(challenge: Challenge, paths: Mapping[str, Path]) -> Brief:
    """Brief the reviewer on a runtime. `paths` has the files of submission/ and baseline/."""
    files = {name: _describe(name, path) for name, path in paths.items()}
    workspace = Workspace(files.values(), paths)
    changed = _changed(files)
    unreadable = [
        Observation(FindingCode.NOT_SOURCE, file.name)
        for file in changed
        if file.bundled and not _is_source(file, paths[file.name])
    ]
    rules = challenge.review.rules
    questions = {
        name: CheckQuestion(
            rule=rule,
            failing_grounds=("breaks_the_rule",),
            observations=unreadable[:MAX_OBSERVATIONS_OF_A_CODE],
            objections=_objections,
        )
        for name, rule in zip(rule_names(rules), rules, strict=True)
    }
    diff = _diff(changed, workspace)
    facts = {
        "model": challenge.model.id,
        "diff": diff.text,
        "not_in_the_diff": diff.left_out[:MAX_LEFT_OUT_NAMES],
    }
    return Brief(subject=SUBJECT, facts=facts, questions=questions, workspace=workspace)


def _describe(name: str, path: Path) -> File:
    kind = kind_of(read_file_up_to(path, MAX_SOURCE_BYTES))
    return File(name=name, size=path.stat().st_size, sha256=file_sha256(path), kind=kind)


def _is_source(file: File, path: Path) -> bool:
    """Say whether the reviewer sees what Python would. In UTF-7, a comment can hold code."""
    if file.kind != "text" or file.size > MAX_SOURCE_BYTES:
        return False
    first_lines = read_file_up_to(path, MAX_SOURCE_BYTES).splitlines()[:2]
    codings = _CODING_DECLARATION.findall(b"\n".join(first_lines))
    return all(_PLAIN_CODING.fullmatch(coding) for coding in codings)


def _changed(files: Mapping[str, File]) -> list[File]:
    """List the submission's new and changed files, and the baseline's that it lacks."""
    changed = []
    for name, file in files.items():
        if file.bundled:
            original = files.get(name_on_side("baseline", name))
            if original is None or original.sha256 != file.sha256:
                changed.append(file)
        elif name_on_side("submission", name) not in files:
            changed.append(file)
    return changed


def _diff(changed: Sequence[File], workspace: Workspace) -> _SourceDiff:
    """Diff as many whole files as fit: Python before the rest, and small before large."""
    text = ""
    left_out = []
    for file in sorted(changed, key=lambda file: (not file.name.endswith(".py"), file.size)):
        room = MAX_DIFF_CHARACTERS - len(text)
        part = ""
        if file.kind == "text" and file.size <= room:
            part = _diff_of_file(file.name, workspace)
        if 0 < len(part) < room:
            text += f"{part}\n"
        else:
            left_out.append(file.name)
    return _SourceDiff(text=text, left_out=left_out)


def _diff_of_file(name: str, workspace: Workspace) -> str:
    """Return one file's diff, or nothing if it has too many lines."""
    old_name = name_on_side("baseline", name)
    new_name = name_on_side("submission", name)
    old = workspace.lines(old_name)
    new = workspace.lines(new_name)
    if max(len(old), len(new)) > MAX_DIFFED_LINES:
        return ""
    lines = difflib.unified_diff(old, new, fromfile=old_name, tofile=new_name, lineterm="")
    return "\n".join(lines)


def _objections(answer: ReviewerAnswer) -> Iterator[str]:
    if not all(is_in_submission(citation.path) for citation in answer.citations):
        yield "Cite only lines of submission/."
