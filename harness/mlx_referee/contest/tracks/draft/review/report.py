"""Turns findings and answers into what may be published: codes, numbers and harmless names."""

import re
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from mlx_referee.contest.tracks.draft.review.facts import Observation
from mlx_referee.formats.review import (
    PUBLIC_NAME,
    Check,
    CheckName,
    Checks,
    Evidence,
    MaintainerVerdict,
    Opinion,
    Place,
    Review,
    settle,
    status_of,
)
from mlx_referee.stats import significant


class Places:
    """A file's name is the contestant's text, so it could itself be held-out data."""

    def __init__(self, names: Sequence[str], leaks: Callable[[bytes], Sequence[str]]) -> None:
        self._numbers = {name: number for number, name in enumerate(names, start=1)}
        self._leaks = leaks

    def of(self, name: str, line: int | None) -> Place:
        fit = re.fullmatch(PUBLIC_NAME, name) and not self._leaks(name.encode())
        return Place(file=name if fit else None, number=self._numbers[name], line=line)


def publish_check(
    findings: Sequence[Observation], opinion: Opinion | None, places: Places
) -> Check:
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


def with_verdicts(review: Review, verdicts: Mapping[CheckName, MaintainerVerdict]) -> Review:
    """A verdict on a check that the evidence or the reviewer has decided changes nothing."""
    checks = Checks(
        **{
            name: settle(check.evidence, check.reviewer, verdicts.get(name, check.maintainer))
            for name, check in review.checks.by_name().items()
        }
    )
    return replace(review, checks=checks, status=status_of(checks))
