"""A comment's hidden first line: which run it is from, and so which of two comments stands."""

import re
from typing import NamedTuple

from mlx_referee.contest.comment.text import NoScore, Subject
from mlx_referee.formats.score import Score

_NO_COMMIT = "none"
_ORDER = re.compile(
    r"<!-- mlx-referee \S+ \S+ run=(\d+) attempt=(\d+) commit=(\w+) result=(\d) -->"
)


def marker(subject: Subject) -> str:
    return f"<!-- mlx-referee {subject.challenge} {subject.kind} "


class Stamp(NamedTuple):
    """What a comment's hidden first line says about the run behind it."""

    run: int = 0
    attempt: int = 0
    commit: str = _NO_COMMIT
    has_result: bool = False


def stamped(subject: Subject, run: int, attempt: int, result: Score | NoScore, text: str) -> str:
    facts = f"commit={subject.commit or _NO_COMMIT} result={isinstance(result, Score):d}"
    return f"{marker(subject)}run={run} attempt={attempt} {facts} -->\n{text}"


def stamp_of(body: str) -> Stamp:
    found = _ORDER.match(body)
    return Stamp(int(found[1]), int(found[2]), found[3], found[4] == "1") if found else Stamp()


def newest(bodies: list[str]) -> str:
    """The latest run's, except that a run which died or was misdirected never hides a result."""
    stamps = {body: stamp_of(body) for body in bodies}
    scored = {stamp.commit for stamp in stamps.values() if stamp.has_result}
    scored |= {_NO_COMMIT} if scored else set()
    standing = [
        body for body, stamp in stamps.items() if stamp.has_result or stamp.commit not in scored
    ]
    return max(standing, key=lambda body: stamps[body][:2])
