"""One season's rules, applied to its events in order. Nothing later rewrites what came before."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from mlx_referee.formats.board import BoardRuling, BoardRun
from mlx_referee.formats.score import Score
from mlx_referee.leaderboard.comparison import (
    PARITY,
    Measure,
    beats,
    measure_of,
    shared_ranks,
    starting_line,
    widening_for,
)
from mlx_referee.leaderboard.standings import (
    RANKED,
    Listing,
    Reign,
    Standing,
    rival_of,
    submission_of,
)


@dataclass(eq=False)
class _Slot:
    run: BoardRun
    author: Hashable
    outcome: Standing | None = Standing.LOST
    """None for an entry, whose standing moves with later events."""
    attempt: int | None = None
    tried: str | None = None
    """The holder against whom it used up a confirmation."""
    widening: float | None = None
    rulings: list[BoardRuling] = field(default_factory=list)
    related: list[str] = field(default_factory=list)


class Ledger:
    """An entry is the first complete run of a submission. Every other run only bears on one."""

    def __init__(self, baseline: str) -> None:
        self._baseline = baseline
        self._slots: dict[str, _Slot] = {}
        self._entries: dict[str, _Slot] = {}
        self._entries_by_commit: dict[str | None, _Slot] = {}
        self._failures: defaultdict[str | None, set[str]] = defaultdict(set)
        self._reviewed: dict[str | None, Score] = {}
        self._attempts: Counter[Hashable] = Counter()
        self._confirmations: Counter[str] = Counter()
        self._refuted: set[tuple[_Slot, str]] = set()
        self._records: list[_Slot] = []
        self._holder: _Slot | None = None
        self.reigns: list[Reign] = []

    def add(self, run: BoardRun, author: Hashable) -> None:
        slot = self._slots.setdefault(run.id, _Slot(run, author))
        slot.run = run
        if slot.outcome in (Standing.LOST, Standing.INCOMPLETE):  # as a new slot's is
            self._refund(slot)
            slot.outcome = self._place(slot)
        failures = self._failures[submission_of(run)]
        (failures.add if _disqualifies(run.score) else failures.discard)(run.id)
        if run.score and run.score.passed and run.score.gates.review == "passed":
            self._reviewed.setdefault(submission_of(run), run.score)
        self._crown(run.started)

    def rule(self, ruling: BoardRuling) -> None:
        slot = self._slots[ruling.id]
        slot.rulings.append(ruling)
        if ruling.action == "excuse":
            self._refund(slot)
            self._failures[submission_of(slot.run)].discard(ruling.id)
        self._crown(ruling.time)

    def standing(self, run: str) -> Standing:
        slot = self._slots[run]
        if fixed := slot.outcome or self._bar(slot):
            return fixed
        if slot is self._holder:
            return Standing.RECORD
        if (slot, self._rival) in self._refuted:
            return Standing.UNCONFIRMED
        return Standing.CHALLENGER if self._beats_the_record(slot.run.score) else Standing.RANKED

    def listings(self) -> tuple[dict[str, Listing], tuple[Listing, ...]]:
        """Every run, and then the ranked ones in order.

        The holder leads, so a score that is not confirmed can at most share its rank.
        """
        standings = {run: self.standing(run) for run in self._slots}
        measures = {
            run: measure
            for run, slot in self._slots.items()
            if standings[run] in RANKED and (measure := measure_of(slot.run.score))
        }
        order = sorted(
            measures, key=lambda run: (standings[run] is not Standing.RECORD, -measures[run].value)
        )
        ranks = dict(zip(order, shared_ranks([measures[run] for run in order]), strict=True))
        listings = {
            run: Listing(
                run=slot.run,
                standing=standings[run],
                rank=ranks.get(run),
                attempt=slot.attempt,
                widening=slot.widening,
                rulings=tuple(slot.rulings),
                related=tuple(slot.related),
            )
            for run, slot in self._slots.items()
        }
        return listings, tuple(listings[run] for run in order)

    def _place(self, slot: _Slot) -> Standing | None:
        """Charge for a run, and say what it is. Dying on purpose costs as much as finishing."""
        run, score = slot.run, slot.run.score
        entry = self._entry_for(run)
        if entry and not slot.related:
            slot.related.append(entry.run.id)
            entry.related.append(run.id)
        if score is None or score.counts_as_attempt:
            self._attempts[slot.author] += 1
            slot.attempt = self._attempts[slot.author]
            if entry and self._is_confirmation(run, entry):
                self._confirmations[self._rival] += 1
                slot.tried = self._rival
        if score is None:
            return Standing.LOST
        if score.status == "incomplete":
            return Standing.INCOMPLETE
        if score.digests is None or (_disqualifies(score) and (entry or rival_of(run))):
            return Standing.FAILED
        if entry and slot.tried:
            return self._settle(slot, score, entry)
        if entry or rival_of(run):
            return Standing.NOT_DUE if rival_of(run) else Standing.REPEAT
        if (slot.attempt or 0) > run.attempts:
            return Standing.OVER_LIMIT
        self._entries[score.digests.submission] = self._entries_by_commit[run.commit] = slot
        return None

    def _entry_for(self, run: BoardRun) -> _Slot | None:
        """A run that left no digests is known only by its commit."""
        if submission := submission_of(run):
            return self._entries.get(submission)
        return self._entries_by_commit.get(run.commit) if run.commit else None

    def _is_confirmation(self, run: BoardRun, entry: _Slot) -> bool:
        """Settled by who ran against whom, never by the result, so none is picked afterwards."""
        if self.standing(entry.run.id) is not Standing.CHALLENGER:
            return False
        if run.dispatch == entry.run.dispatch:
            return False  # a workflow that is run again may keep some of its shards' sessions
        if rival := rival_of(run):
            return rival == self._rival
        # An ordinary run is head to head with the baseline. One without digests may have been any.
        return self._holder is None or submission_of(run) is None

    def _settle(self, slot: _Slot, score: Score, entry: _Slot) -> Standing:
        slot.widening = widening = widening_for(self._confirmations[self._rival])
        slot.tried = None  # a confirmation with a result is never refunded
        if match := score.head_to_head:
            won = beats(Measure(match.ratio, *match.ci95), PARITY, widening)
        else:
            won = not rival_of(slot.run) and self._beats_the_record(score, widening)
        if won:
            self._records.append(entry)
            return Standing.CONFIRMED
        self._refuted.add((entry, self._rival))
        return Standing.REFUTED

    def _refund(self, slot: _Slot) -> None:
        if slot.attempt is not None:
            self._attempts[slot.author] -= 1
        if slot.tried is not None:
            self._confirmations[slot.tried] -= 1
        slot.attempt = slot.tried = None

    def _bar(self, entry: _Slot) -> Standing | None:
        """What keeps an entry from being ranked, if anything does."""
        score = entry.run.score
        actions = [ruling.action for ruling in entry.rulings if ruling.action != "excuse"]
        if actions[-1:] == ["withdraw"]:
            return Standing.WITHDRAWN
        if score is None or score.status == "incomplete":
            return Standing.INCOMPLETE
        if score.status == "failed":
            return Standing.FAILED
        if self._failures[submission_of(entry.run)]:
            return Standing.DISQUALIFIED
        doubted = score.hold == "implausible"
        if score.hold == "awaiting_review":
            if (later := self._reviewed.get(submission_of(entry.run))) is None:
                return Standing.AWAITING_REVIEW
            # The first score stands, but the review vouches only for what the later run did.
            first, again = measure_of(score), measure_of(later)
            doubted = bool(later.hold or (first and again and beats(first, again)))
        return Standing.IMPLAUSIBLE if doubted and not actions else None

    def _beats_the_record(self, score: Score | None, widening: float = 1) -> bool:
        if score is None or (measure := measure_of(score)) is None:
            return False
        record = measure_of(self._holder.run.score) if self._holder else None
        return beats(measure, record or starting_line(score), widening)

    @property
    def _rival(self) -> str:
        """The digest of what a challenger has to face."""
        return (self._holder and submission_of(self._holder.run)) or self._baseline

    def _crown(self, time: str) -> None:
        """The record is with the last entry that took it and is still ranked."""
        holder = next((slot for slot in reversed(self._records) if not self._bar(slot)), None)
        if holder is not self._holder:
            self._holder = holder
            since = max(time, self.reigns[-1].since) if self.reigns else time
            self.reigns.append(Reign(since, holder.run.id if holder else None))


def _disqualifies(score: Score | None) -> bool:
    """A missed floor does not: that is a timing, and for timings the first result stands."""
    if score is None or score.failure is None:
        return False
    return score.status == "failed" and score.failure.gate != "floor"
