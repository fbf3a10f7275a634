"""Settles the checks by hard evidence, then the reviewer, in a form fit to publish."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from mlx_referee.contest.tracks.review.files import Observation
from mlx_referee.contest.tracks.review.reviewer import Brief, ReviewerAnswer, ask_reviewer
from mlx_referee.formats.challenge import ReviewRules
from mlx_referee.formats.review import (
    PUBLIC_NAME,
    Checks,
    Evidence,
    FindingCode,
    MaintainerVerdict,
    Opinion,
    Place,
    Review,
    ReviewCheck,
    settle,
    status_of,
)
from mlx_referee.progress import Progress
from mlx_referee.stats import significant


class Places:
    """Withholds unfit file names: the contestant's text could itself be held-out data."""

    def __init__(self, names: Sequence[str], withheld: Callable[[bytes], object]) -> None:
        self._numbers = {name: number for number, name in enumerate(names, start=1)}
        self._withheld = withheld

    def of(self, name: str, line: int | None) -> Place:
        fit = re.fullmatch(PUBLIC_NAME, name) and not self._withheld(name.encode())
        return Place(file=name if fit else None, number=self._numbers[name], line=line)


def publish_check(
    findings: Sequence[Observation], opinion: Opinion | None, places: Places
) -> ReviewCheck:
    evidence = [
        Evidence(
            sign=finding.sign,
            effect=finding.sign.effect,
            place=None if finding.file is None else places.of(finding.file, finding.line),
            value=None if finding.value is None else significant(finding.value, 4),
        )
        for finding in findings
    ]
    return settle(evidence, opinion)


def with_verdicts(review: Review, verdicts: Mapping[str, MaintainerVerdict]) -> Review:
    """Apply a maintainer's verdicts to the rules, or to the checks that are still open."""
    checks = {
        name: settle(
            check.evidence, check.reviewer, verdicts.get(name, check.maintainer), bool(review.rules)
        )
        for name, check in review.by_name().items()
    }
    status = status_of(checks.values())
    if review.rules:
        return replace(review, rules=tuple(checks.values()), status=status)
    return replace(review, checks=Checks(**checks), status=status)


@dataclass(frozen=True)
class Judgement:
    """`answers` hold the reviewer's own words, which are never published."""

    checks: dict[str, ReviewCheck]
    answers: dict[str, ReviewerAnswer]
    model: str | None


def judge_checks(
    brief: Brief,
    rules: ReviewRules,
    places: Places,
    api_key: str,
    progress: Progress,
) -> Judgement:
    findings = {check: question.findings for check, question in brief.questions.items()}
    model = None
    undecided = [
        check
        for check, found in findings.items()
        if all(finding.sign.effect != "fails" for finding in found)
    ]
    answers: dict[str, ReviewerAnswer] = {}
    if undecided and api_key:
        model = rules.model
        progress.stage(f"Asking {model} about {len(undecided)} checks")
        replies = ask_reviewer(brief, undecided, rules, api_key)
        for check, reply in replies.items():
            if isinstance(reply, ReviewerAnswer):
                answers[check] = reply
            else:
                why = f"{reply.reason}. {reply.remedy}".strip()
                progress.warn(f"The reviewer gave no verdict on {check}: {why}")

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
