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

    def __init__(self, names: Sequence[str], withheld: Callable[[str], bool]) -> None:
        self._numbers = {name: number for number, name in enumerate(names, start=1)}
        self._withheld = withheld

    def of(self, name: str, line: int | None) -> Place:
        is_plain = re.fullmatch(PUBLIC_NAME, name) is not None
        is_shown = is_plain and not self._withheld(name)
        return Place(file=name if is_shown else None, number=self._numbers[name], line=line)


@dataclass(frozen=True)
class ReviewJudgement:
    """`answers` hold the reviewer's own words, which are never published."""

    checks: dict[str, ReviewCheck]
    answers: dict[str, ReviewerAnswer]
    model: str | None


def judge_checks(
    brief: Brief, rules: ReviewRules, places: Places, *, api_key: str, progress: Progress
) -> ReviewJudgement:
    """Settle each check. The reviewer is asked only about those that no evidence has failed."""
    undecided = [
        check
        for check, question in brief.questions.items()
        if all(observation.sign.effect != "fails" for observation in question.observations)
    ]
    model = None
    answers: dict[str, ReviewerAnswer] = {}
    if undecided and api_key:
        model = rules.model
        answers = _collect_answers(brief, undecided, rules, api_key=api_key, progress=progress)

    checks = {}
    for check, question in brief.questions.items():
        evidence = [_public_evidence(observation, places) for observation in question.observations]
        opinion = None
        if check in answers:
            opinion = _public_opinion(answers[check], places)
        elif check in undecided:
            why_open = FindingCode.NO_OPINION if api_key else FindingCode.NO_REVIEWER
            evidence.append(_public_evidence(Observation(why_open), places))
        checks[check] = settle(evidence, opinion)
    return ReviewJudgement(checks=checks, answers=answers, model=model)


def with_verdicts(review: Review, verdicts: Mapping[str, MaintainerVerdict]) -> Review:
    """Apply a maintainer's verdicts to the rules, or to the checks that are still open."""
    checks = {
        name: settle(
            check.evidence,
            reviewer=check.reviewer,
            maintainer=verdicts.get(name, check.maintainer),
            overrides=bool(review.rules),
        )
        for name, check in review.by_name().items()
    }
    status = status_of(checks.values())
    if review.rules:
        return replace(review, rules=tuple(checks.values()), status=status)
    return replace(review, checks=Checks(**checks), status=status)


def _collect_answers(
    brief: Brief, checks: Sequence[str], rules: ReviewRules, *, api_key: str, progress: Progress
) -> dict[str, ReviewerAnswer]:
    """Ask the reviewer about these checks, and warn of each one that gets no verdict."""
    progress.stage(f"Asking {rules.model} about {len(checks)} checks")
    answers = {}
    for check, reply in ask_reviewer(brief, checks, rules, api_key).items():
        if isinstance(reply, ReviewerAnswer):
            answers[check] = reply
        else:
            why = f"{reply.reason}. {reply.remedy}".strip()
            progress.warn(f"The reviewer gave no verdict on {check}: {why}")
    return answers


def _public_evidence(observation: Observation, places: Places) -> Evidence:
    place = None
    if observation.file is not None:
        place = places.of(observation.file, observation.line)
    value = None
    if observation.value is not None:
        value = significant(observation.value, 4)
    return Evidence(sign=observation.sign, effect=observation.sign.effect, place=place, value=value)


def _public_opinion(answer: ReviewerAnswer, places: Places) -> Opinion:
    cited = tuple(places.of(citation.path, citation.line) for citation in answer.citations)
    return Opinion(ground=answer.ground, citations=cited)
