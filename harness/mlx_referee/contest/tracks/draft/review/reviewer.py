"""Claude judges each check in a conversation of its own. Only verified citations count."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct

from mlx_referee.contest.tracks.draft.review import brief
from mlx_referee.contest.tracks.draft.review.facts import Facts, Observation
from mlx_referee.contest.tracks.draft.review.tools import TOOLS, Workspace
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.review import MAX_CITATIONS, CheckName, Ground

if TYPE_CHECKING:
    from mlx_referee.services.claude import NoVerdict

SHORTEST_QUOTE = 8
"""A letter or two would be on almost any line."""
_ALWAYS: tuple[Ground, ...] = ("meets_the_rule", "cannot_tell")
_ENTRY_POINT = "submission/serve.sh"


class Citation(Struct, frozen=True, forbid_unknown_fields=True):
    path: str
    line: int
    quote: str


class ReviewerAnswer(Struct, frozen=True, forbid_unknown_fields=True):
    explanation: str
    citations: list[Citation]
    ground: Ground


def ask_reviewer(
    challenge: Challenge,
    facts: Facts,
    findings: Mapping[CheckName, Sequence[Observation]],
    workspace: Workspace,
    api_key: str,
) -> "dict[CheckName, ReviewerAnswer | NoVerdict]":
    from mlx_referee.services.claude import Claude, Inquiry, Toolbox  # the SDK is slow to import

    rules = challenge.review
    inquiries = [
        Inquiry(
            _message(check, challenge, facts, found, workspace),
            partial(objections, check, workspace),
        )
        for check, found in findings.items()
    ]
    claude = Claude(api_key, rules.model, len(inquiries), rules.retries, rules.total_seconds)
    toolbox = Toolbox(TOOLS, workspace.use, rules.turns, rules.tokens)
    answers = claude.investigate_each(brief.SYSTEM, inquiries, ReviewerAnswer, toolbox)
    return dict(zip(findings, answers, strict=True))


def _message(
    check: CheckName,
    challenge: Challenge,
    facts: Facts,
    findings: Sequence[Observation],
    workspace: Workspace,
) -> str:
    declared, behaviour = facts.declared, facts.behaviour
    late = (behaviour.opened or frozenset()) - (behaviour.opened_early or frozenset())
    return json.dumps(
        {
            "check": check,
            "rule": " ".join(brief.RULES[check].split()),
            "grounds": [*_ALWAYS, *brief.GROUNDS[check]],
            "target": challenge.model.id,
            "pinned_dataset": challenge.review.dataset,
            "declared": {
                "base_model": declared.base_model,
                "base_revision": declared.base_revision,
                "trained": declared.trained,
            },
            "evidence": [
                {**vars(finding), "effect": finding.sign.effect, "meaning": finding.sign.meaning}
                for finding in findings
            ],
            "tau_held_out_and_fresh": [[round(tau, 2) for tau in pair] for pair in behaviour.taus],
            "opened_only_after_the_public_replay": sorted(late)[:50],
            "inventory": workspace.listing(),
        }
    )


def objections(check: CheckName, workspace: Workspace, answer: ReviewerAnswer) -> Iterator[str]:
    """Why an answer cannot stand. The reviewer is told, and may answer again within its budget."""
    if answer.ground not in (*_ALWAYS, *brief.GROUNDS[check]):
        yield f"{answer.ground} is not among this check's grounds."
    if not (answer.ground != "cannot_tell") <= len(answer.citations) <= MAX_CITATIONS:
        yield f"Give 1 to {MAX_CITATIONS} citations."
    for number, citation in enumerate(answer.citations[:MAX_CITATIONS], start=1):
        if not _is_true(citation, workspace):
            yield f"Citation {number} is too short, or is not on that line. Read the file again."
    passes_the_path = check == "actual_inference_path" and answer.ground == "meets_the_rule"
    if passes_the_path and all(citation.path != _ENTRY_POINT for citation in answer.citations):
        yield f"Cite {_ENTRY_POINT}, where the path begins."


def _is_true(citation: Citation, workspace: Workspace) -> bool:
    lines = workspace.lines(citation.path) if citation.path in workspace else []
    if not 1 <= citation.line <= len(lines):
        return False
    quote, line = (" ".join(text.split()) for text in (citation.quote, lines[citation.line - 1]))
    return quote in line and 0 < min(len(line), SHORTEST_QUOTE) <= len(quote)
