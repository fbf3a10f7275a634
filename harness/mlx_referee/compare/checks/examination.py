"""Runs cases on both sides, judges each, and looks for the smallest request that shows a fault."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from time import monotonic
from typing import Any, TypeVar

from mlx_referee.compare.checks.case import CheckCase, SideReading
from mlx_referee.compare.checks.checked_side import CheckedSide, CheckedSides
from mlx_referee.compare.checks.lanes import Lane, in_lanes, loads_the_model
from mlx_referee.compare.checks.verdicts import (
    CaseTerms,
    Crash,
    JudgedCase,
    in_the_light_of,
    verdict_of,
)
from mlx_referee.completions import Declined, DeclinedError
from mlx_referee.errors import Code, Exit, RunError
from mlx_referee.formats.comparison import CheckVerdict
from mlx_referee.progress import Progress
from mlx_referee.storage.files import tells_of_a_full_disk

_log = logging.getLogger(__name__)

T = TypeVar("T")
SHRINKING_SECONDS = 4
ALL_SHRINKING_SECONDS = 20
"""How long one fault, and all of a model's, are searched for a smaller request."""
_MOST_STRIKES = 3
_GIVEN_UP = Declined("earlier cases hung, or killed the worker")
_TRACEBACK = "Traceback (most recent call last):"
_EXCEPTION = re.compile(r"^([\w.]+)(?::|$)", re.MULTILINE)
_SERVERS_FAULT = re.compile(r"^The server \w+( \S+ with HTTP \d+)?", re.MULTILINE)
"""It tells one kind from another. The server's log, with any traceback, comes before it."""
_OF_THE_MACHINE = (Code.TIMEOUT, Code.MEMORY_LIMIT)
"""If both sides end in one of these, the machine is the likelier cause."""


def on_both(sides: CheckedSides, work: Callable[[CheckedSide], T]) -> tuple[T, T]:
    """Do the same on BASE and HEAD, at once if there is room. If both raise, BASE's error rises."""
    if sides.head is sides.base:
        result = work(sides.base)
        return result, result
    if not sides.fit_together:
        sides.head.close()
        on_base = work(sides.base)
        sides.base.close()
        return on_base, work(sides.head)
    with ThreadPoolExecutor(2) as pool:
        base = pool.submit(work, sides.base)
        head = pool.submit(work, sides.head)
        try:
            return base.result(), head.result()
        except BaseException:
            sides.base.abandon()  # so that an interrupt need not wait for all their cases
            sides.head.abandon()
            raise


def attempt(work: Callable[[], T]) -> T | Declined | Crash:
    """Catch what is the side's own doing. The machine's trouble rises."""
    try:
        return work()
    except DeclinedError as error:
        return error.declined
    except RunError as error:
        if error.exit is not Exit.FAILED or tells_of_a_full_disk(error.detail):
            raise
        if of_a_server := _SERVERS_FAULT.search(error.detail):
            return Crash(kind=of_a_server[0], detail=error.detail)
        _, found, traceback = error.detail.rpartition(_TRACEBACK)
        exception = _EXCEPTION.search(traceback) if found and error.code is Code.CRASHED else None
        if exception is None:
            return Crash(kind=error.code, detail=error.detail)
        # What the worker printed is left out, since most of it is from earlier cases.
        return Crash(kind=exception[1], detail=found + traceback)


class Examination:
    def __init__(
        self, sides: CheckedSides, shrunk: Collection[CheckVerdict], progress: Progress
    ) -> None:
        """Only cases with one of the `shrunk` verdicts are made smaller."""
        self._shrunk = shrunk
        self._sides = sides
        self._progress = progress
        self._shrinking_seconds = 0.0

    def judge_all(self, cases: Sequence[CheckCase[Any]]) -> list[JudgedCase]:
        self._progress.stage("Checking both sides", len(cases))
        by_base, by_head = on_both(self._sides, lambda side: self._observe_all(side, cases))
        observed = zip(cases, by_base, by_head, strict=True)
        judged = [self._confirmed(self._judge(*each)) for each in observed]
        return [in_the_light_of(judged, each) for each in judged]

    def smallest(self, judged: JudgedCase) -> JudgedCase:
        """Make the case smaller for as long as its verdict stays, and there is time."""
        is_meant = judged.is_graded and not self._sides.share_weights
        if judged.verdict not in self._shrunk or is_meant:
            return judged
        began = monotonic()
        deadline = began + min(SHRINKING_SECONDS, ALL_SHRINKING_SECONDS - self._shrinking_seconds)
        candidates = judged.case.smaller()
        while monotonic() < deadline and (case := next(candidates, None)):
            tried = self._try(case)
            if tried.verdict == judged.verdict and type(tried.head) is type(judged.head):
                judged = tried
                candidates = case.smaller()
        self._shrinking_seconds += monotonic() - began
        return judged

    def _observe_all(self, side: CheckedSide, cases: Sequence[CheckCase[Any]]) -> list[Any]:
        """The side's own worker takes the first lane, and a twin each of the others."""
        first, *others = in_lanes(cases, self._sides.lanes) or [[]]
        shows_progress = side is self._sides.head

        def on_a_twin(lane: Lane) -> dict[CheckCase[Any], Any]:
            with closing(side.twin(with_the_model=loads_the_model(lane))) as twin:
                return self._observe_lane(twin, lane, shows_progress)

        with ThreadPoolExecutor(self._sides.lanes.workers) as pool:
            beside = [pool.submit(on_a_twin, lane) for lane in others]
            try:
                results = self._observe_lane(side, first, shows_progress)
                for each in beside:
                    results |= each.result()
            except BaseException:
                side.abandon()
                raise
        return [results[case] for case in cases]

    def _observe_lane(
        self, side: CheckedSide, cases: Lane, shows_progress: bool
    ) -> dict[CheckCase[Any], Any]:
        """Once a check has hung on a model, or has often killed the worker, it is given up."""
        results = {}
        strikes = Counter[object]()
        for case in cases:
            group = (case.check, case.subject)
            lost_workers = side.lost_workers
            result = _GIVEN_UP if strikes[group] >= _MOST_STRIKES else _observe(case, side)
            has_hung = isinstance(result, Crash) and result.kind == Code.TIMEOUT
            strikes[group] += _MOST_STRIKES if has_hung else side.lost_workers - lost_workers
            results[case] = result
            if shows_progress:
                self._progress.advance(1)
        return results

    def _try(self, case: CheckCase[Any]) -> JudgedCase:
        return self._judge(case, *on_both(self._sides, lambda side: _observe(case, side)))

    def _confirmed(self, judged: JudgedCase) -> JudgedCase:
        """Where rounding alone can make a side wrong, it must be wrong on other tokens too."""
        readings = [each for each in (judged.base, judged.head) if isinstance(each, SideReading)]
        is_suspect = judged.verdict == "changed" or any(each.right is False for each in readings)
        if not is_suspect:
            return judged
        if judged.note and all(each.right is False for each in readings) and self._varies(judged):
            return replace(
                judged, verdict="already broken", note="BASE does not even repeat itself."
            )
        others = []
        for case in judged.case.repeats():
            others.append(self._try(case))
            if others[-1].verdict == judged.verdict:
                return judged
        return min(others, key=lambda each: each.verdict in ("failed", "changed"), default=judged)

    def _varies(self, judged: JudgedCase) -> bool:
        """Say whether BASE's fault differs from run to run, so that HEAD cannot match it."""
        again = self._try(judged.case).base
        if not (isinstance(again, SideReading) and isinstance(judged.base, SideReading)):
            return False
        return abs((again.error or 0) - (judged.base.error or 0)) > (judged.base.limit or 0)

    def _judge(self, case: CheckCase[Any], by_base: Any, by_head: Any) -> JudgedCase:
        if by_head is _GIVEN_UP:
            return JudgedCase(case=case, verdict="skipped", base=by_base, head=by_head)
        base_seen = None if isinstance(by_base, Declined | Crash) else by_base
        head_seen = None if isinstance(by_head, Declined | Crash) else by_head
        readings = case.arbitrate(base_seen, head_seen, self._sides)
        base = readings.base or by_base
        head = readings.head or by_head
        if all(isinstance(each, Crash) and each.kind in _OF_THE_MACHINE for each in (base, head)):
            raise RunError(Code.BASELINE_FAILED, f"{by_base.kind}: {by_base.detail}")
        both_answered = readings.base is not None and readings.head is not None
        difference = case.difference(base_seen, head_seen) if both_answered else ""
        terms = CaseTerms(
            differs=bool(difference),
            can_be_accepted=case.CAN_BE_ACCEPTED,
            must_match=case.MUST_MATCH,
            share_an_engine=self._sides.share_an_engine,
            is_self_check=self._sides.head is self._sides.base,
        )
        verdict = verdict_of(base, head, terms)
        wrong_sides = sum(each is not None and each.right is False for each in readings)
        has_no_need = wrong_sides == 1 or verdict == "skipped"  # one side's account says it all
        note = "" if has_no_need else difference
        return JudgedCase(case=case, verdict=verdict, base=base, head=head, note=note)


def _observe(case: CheckCase[Any], side: CheckedSide) -> Any:
    began = monotonic()
    result = attempt(lambda: case.observe(side))
    _log.debug(
        "A case of %s on %s took %.2f s.", case.check, case.subject.title, monotonic() - began
    )
    return result
