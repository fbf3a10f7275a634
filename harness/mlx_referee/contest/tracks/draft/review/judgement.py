"""Settles the four checks: hard evidence, and for whatever that has not failed, the reviewer."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mlx_referee.contest.tracks.draft.review.evidence import observations_of
from mlx_referee.contest.tracks.draft.review.facts import Facts, Observation
from mlx_referee.contest.tracks.draft.review.report import Places, publish_check
from mlx_referee.contest.tracks.draft.review.reviewer import ReviewerAnswer, ask_reviewer
from mlx_referee.contest.tracks.draft.review.tools import Workspace
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.finding_codes import FindingCode
from mlx_referee.formats.review import Check, CheckName, Opinion
from mlx_referee.progress import Progress


@dataclass(frozen=True)
class Judgement:
    """`answers` hold the reviewer's own words, which are never published."""

    checks: dict[CheckName, Check]
    answers: dict[CheckName, ReviewerAnswer]
    model: str | None


def judge_checks(
    challenge: Challenge,
    facts: Facts,
    paths: Mapping[str, Path],
    places: Places,
    api_key: str,
    progress: Progress,
) -> Judgement:
    findings, model = observations_of(facts, challenge.review), None
    undecided = {
        check: found
        for check, found in findings.items()
        if all(finding.sign.effect != "fails" for finding in found)
    }
    answers: dict[CheckName, ReviewerAnswer] = {}
    if undecided and api_key:
        model = challenge.review.model
        progress.stage(f"Asking {model} about {len(undecided)} checks")
        replies = ask_reviewer(challenge, facts, undecided, Workspace(facts, paths), api_key)
        for check, reply in replies.items():
            if isinstance(reply, ReviewerAnswer):
                answers[check] = reply
            else:
                progress.warn(f"The reviewer gave no verdict on {check}: {reply.reason}.")

    checks = {}
    for check, found in findings.items():
        opinion = None
        if answer := answers.get(check):
            cited = tuple(places.of(citation.path, citation.line) for citation in answer.citations)
            opinion = Opinion(ground=answer.ground, citations=cited)
        elif check in undecided:
            found = [
                *found,
                Observation(FindingCode.NO_OPINION if api_key else FindingCode.NO_REVIEWER),
            ]
        checks[check] = publish_check(found, opinion, places)
    return Judgement(checks, answers, model)
