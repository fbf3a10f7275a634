"""Replays the log, by each season's rules. Nothing later rewrites what came before."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mlx_referee.errors import Code, UsageError
from mlx_referee.formats.board import BoardRuling, BoardRun, Conditions, Event, Origin
from mlx_referee.formats.score import Score
from mlx_referee.leaderboard.seasons import seasons_of
from mlx_referee.leaderboard.standings import (
    PARITY,
    RANKED,
    Listing,
    MeasuredValue,
    Reign,
    Season,
    Standing,
    Standings,
    beats,
    measure_of,
    rival_of,
    shared_ranks,
    starting_line,
    submission_of,
    widening_for,
)

FREE_NOISY_RUNS = 3
"""For each author in a season. Noise can be provoked, and each run shows a little hidden data."""
RIVAL_FAILURES = 2
"""A holder whose code fails in this many confirmations is disqualified, or none could beat it."""


def replay(log: Sequence[Event]) -> Standings:
    runs = [event for event in log if isinstance(event, BoardRun)]
    latest_revisions = {run.id: run for run in runs}
    season_by_run = seasons_of(list(latest_revisions.values()))
    account_by_login = {
        run.origin.author.casefold(): run.origin.account for run in runs if run.origin.account
    }
    ledgers: dict[Conditions, Ledger] = {}
    names: dict[Conditions, str] = {}
    ledger_by_run: dict[str, Ledger] = {}
    for event in log:
        if isinstance(event, BoardRun):
            conditions = season_by_run[event.id]
            if conditions not in ledgers:
                ledgers[conditions] = Ledger(conditions.baseline)
                names[conditions] = event.season.strip() or f"Season {len(ledgers)}"
            ledger_by_run[event.id] = ledgers[conditions]
            ledgers[conditions].add(event, _identity(event.origin, account_by_login))
        elif event.id in ledger_by_run:
            ledger_by_run[event.id].rule(event)
        else:
            raise UsageError(f"The log rules on {event.id}, but lacks that run. Restore its file.")

    seasons = []
    uses: Counter[str] = Counter()
    for number, (conditions, ledger) in enumerate(ledgers.items(), start=1):
        name = names[conditions]
        uses[name] += 1
        if uses[name] > 1:
            name = f"{name} ({uses[name]})"
        seasons.append(ledger.season(number, name, conditions))
    return Standings(tuple(seasons))


def _identity(origin: Origin, account_by_login: dict[str, int]) -> Hashable:
    """Identify an author by account, whether the login changed or a maintainer typed it."""
    login = origin.author.casefold()
    return origin.account or account_by_login.get(login, login)


@dataclass(eq=False)
class _Slot:
    """A run in its latest revision, and what it has cost and come to so far."""

    run: BoardRun
    author: Hashable
    outcome: Standing | None = Standing.LOST
    """None for an entry, whose standing moves with later events."""
    attempt: int | None = None
    free: bool = False
    """Whether it used up one of its author's free noisy runs."""
    tried_against: str | None = None
    """The holder against whom it used up a confirmation."""
    widening: float | None = None
    rulings: list[BoardRuling] = field(default_factory=list)
    related: list[str] = field(default_factory=list)


class _Refutation(NamedTuple):
    """An entry that did not win its confirmation, and the digest of what it faced."""

    entry: _Slot
    rival: str


class Ledger:
    """One season's state. An entry is a submission's first complete run; others bear on it."""

    def __init__(self, baseline: str) -> None:
        self._baseline = baseline
        self._slots: dict[str, _Slot] = {}
        self._entries: dict[str, _Slot] = {}
        self._entries_by_commit: dict[str | None, _Slot] = {}
        # The ids of failed runs, by the digest of the submission that failed.
        self._failures: defaultdict[str | None, set[str]] = defaultdict(set)
        self._reviewed: dict[str | None, Score] = {}
        self._attempts: Counter[Hashable] = Counter()
        self._free_runs: Counter[Hashable] = Counter()
        # The ids of confirmations in which a holder's code failed, by the holder's digest.
        self._rival_failures: defaultdict[str | None, set[str]] = defaultdict(set)
        self._confirmations: Counter[str] = Counter()
        self._refutations: set[_Refutation] = set()
        self._records: list[_Slot] = []
        self._holder: _Slot | None = None
        self._reigns: list[Reign] = []

    def add(self, run: BoardRun, author: Hashable) -> None:
        """Take in a new run, or a revision of one."""
        slot = self._slots.setdefault(run.id, _Slot(run, author))
        unsettled = slot.run.score is None or slot.outcome in (Standing.LOST, Standing.INCOMPLETE)
        slot.run = run
        if unsettled:  # as a new slot is
            self._refund(slot)
            slot.outcome = self._classify(slot)
        submission = submission_of(run)
        if _disqualifies(run.score):
            self._failures[submission].add(run.id)
        else:
            self._failures[submission].discard(run.id)
        if run.score and run.score.passed and run.score.gates.review == "passed":
            self._reviewed.setdefault(submission, run.score)
        self._update_holder(run.started)

    def rule(self, ruling: BoardRuling) -> None:
        slot = self._slots[ruling.id]
        slot.rulings.append(ruling)
        if ruling.action == "excuse":
            self._refund(slot)
            self._failures[submission_of(slot.run)].discard(ruling.id)
        self._update_holder(ruling.time)

    def standing(self, run_id: str) -> Standing:
        slot = self._slots[run_id]
        if slot.outcome:
            return slot.outcome
        if obstacle := self._obstacle(slot):
            return obstacle
        if slot is self._holder:
            return Standing.RECORD
        if _Refutation(slot, self._rival) in self._refutations:
            return Standing.UNCONFIRMED
        if self._beats_the_record(slot.run.score):
            return Standing.CHALLENGER
        return Standing.RANKED

    def season(self, number: int, name: str, conditions: Conditions) -> Season:
        standings = {run_id: self.standing(run_id) for run_id in self._slots}
        ranks = self._ranks(standings)
        listings = {
            run_id: Listing(
                run=slot.run,
                standing=standings[run_id],
                rank=ranks.get(run_id),
                attempt=slot.attempt,
                widening=slot.widening,
                rulings=tuple(slot.rulings),
                related=tuple(slot.related),
            )
            for run_id, slot in self._slots.items()
        }
        return Season(
            number=number,
            name=name,
            conditions=conditions,
            listings=listings,
            ranking=tuple(listings[run_id] for run_id in ranks),
            reigns=tuple(self._reigns),
        )

    def _ranks(self, standings: dict[str, Standing]) -> dict[str, int]:
        """Give each ranked run's rank by its id, in the board's order.

        The holder leads, so a score that is not confirmed can at most share its rank.
        """
        measures = {}
        for run_id, slot in self._slots.items():
            measure = measure_of(slot.run.score)
            if measure and standings[run_id] in RANKED:
                measures[run_id] = measure
        order = sorted(measures, key=lambda run_id: measures[run_id].value, reverse=True)
        order.sort(key=lambda run_id: standings[run_id] is not Standing.RECORD)
        ranks = shared_ranks([measures[run_id] for run_id in order])
        return dict(zip(order, ranks, strict=True))

    def _classify(self, slot: _Slot) -> Standing | None:
        """Charge for a run and classify it. An unfinished run counts as an attempt too."""
        run = slot.run
        score = run.score
        entry = self._entry_for(run)
        if entry and not slot.related:
            slot.related.append(entry.run.id)
            entry.related.append(run.id)
        none_left = self._attempts[slot.author] >= run.attempts
        if none_left and score is None and entry is None and run.conditions.rules is not None:
            return Standing.OVER_LIMIT  # it was turned away at dispatch, as version 1's were not
        confirms = entry is not None and self._is_confirmation(run, entry)
        self._charge(slot, confirms=confirms)
        if score is None:
            return Standing.LOST
        if score.status == "incomplete":
            return Standing.INCOMPLETE
        head_to_head = bool(rival_of(run))
        if score.digests is None or (_disqualifies(score) and (entry or head_to_head)):
            return Standing.FAILED
        if entry and slot.tried_against:
            return self._settle(slot, score, entry)
        if entry or head_to_head:
            return Standing.NOT_DUE if head_to_head else Standing.REPEAT
        if slot.attempt is not None and slot.attempt > run.attempts:
            return Standing.OVER_LIMIT
        self._entries[score.digests.submission] = slot
        self._entries_by_commit[run.commit] = slot
        return None

    def _charge(self, slot: _Slot, *, confirms: bool) -> None:
        """Count a run against its author's attempts, and against the holder's margin."""
        score = slot.run.score
        blameless = score is not None and not score.counts_as_attempt
        noise = score.noise if score and blameless else None
        if confirms and score and rival_of(slot.run):
            if rival_failed(score):
                self._rival_failures[self._rival].add(slot.run.id)
                return
            if noise and noise.source == "baseline":  # the holder ran on that side
                return
        if blameless and not noise:
            return
        if noise and self._free_runs[slot.author] < FREE_NOISY_RUNS:
            self._free_runs[slot.author] += 1
            slot.free = True
        else:
            self._attempts[slot.author] += 1
            slot.attempt = self._attempts[slot.author]
        if confirms:  # even a free one, since it was a chance to be lucky
            self._confirmations[self._rival] += 1
            slot.tried_against = self._rival

    def _entry_for(self, run: BoardRun) -> _Slot | None:
        """Find a run's entry by its submission or, if it left no digests, by its commit."""
        if submission := submission_of(run):
            return self._entries.get(submission)
        return self._entries_by_commit.get(run.commit) if run.commit else None

    def _is_confirmation(self, run: BoardRun, entry: _Slot) -> bool:
        """Tell a confirmation by who ran against whom, so that none is picked by its result."""
        if self.standing(entry.run.id) is not Standing.CHALLENGER:
            return False
        if run.dispatch == entry.run.dispatch:
            return False  # a workflow that is run again may keep some of its shards' sessions
        if rival := rival_of(run):
            return rival == self._rival
        # An ordinary run is head to head with the baseline. One without digests may have been any.
        return self._holder is None or submission_of(run) is None

    def _settle(self, slot: _Slot, score: Score, entry: _Slot) -> Standing:
        """Decide a confirmation that has a result."""
        widening = widening_for(self._confirmations[self._rival])
        slot.widening = widening
        slot.tried_against = None  # a confirmation with a result is never refunded
        if head_to_head := score.head_to_head:
            low, high = head_to_head.ci95
            won = beats(MeasuredValue(head_to_head.ratio, low, high), PARITY, widening)
        else:
            won = not rival_of(slot.run) and self._beats_the_record(score, widening)
        if won:
            self._records.append(entry)
            return Standing.CONFIRMED
        self._refutations.add(_Refutation(entry, self._rival))
        return Standing.REFUTED

    def _refund(self, slot: _Slot) -> None:
        if slot.attempt is not None:
            self._attempts[slot.author] -= 1
        if slot.tried_against is not None:
            self._confirmations[slot.tried_against] -= 1
        if slot.free:
            self._free_runs[slot.author] -= 1
        self._rival_failures[rival_of(slot.run)].discard(slot.run.id)
        slot.attempt = None
        slot.tried_against = None
        slot.free = False

    def _obstacle(self, entry: _Slot) -> Standing | None:
        """Return what keeps an entry from being ranked, if anything."""
        score = entry.run.score
        actions = [ruling.action for ruling in entry.rulings if ruling.action != "excuse"]
        if actions and actions[-1] == "withdraw":
            return Standing.WITHDRAWN
        if score is None or score.status == "incomplete":
            return Standing.INCOMPLETE
        if score.status == "failed":
            return Standing.FAILED
        submission = submission_of(entry.run)
        if self._failures[submission] or len(self._rival_failures[submission]) >= RIVAL_FAILURES:
            return Standing.DISQUALIFIED
        doubted = score.hold == "implausible"
        if score.hold == "awaiting_review":
            reviewed = self._reviewed.get(submission)
            if reviewed is None:
                return Standing.AWAITING_REVIEW
            doubted = not _vouches_for(reviewed, score)
        approved = bool(actions)
        return Standing.IMPLAUSIBLE if doubted and not approved else None

    def _beats_the_record(self, score: Score | None, widening: float = 1) -> bool:
        measure = measure_of(score)
        if score is None or measure is None:
            return False
        record = measure_of(self._holder.run.score) if self._holder else None
        return beats(measure, record or starting_line(score), widening)

    @property
    def _rival(self) -> str:
        """The digest of what a challenger has to face."""
        if self._holder is None:
            return self._baseline
        return submission_of(self._holder.run) or self._baseline

    def _update_holder(self, time: str) -> None:
        """Give the record to the last entry that took it and is still ranked."""
        holder = next((slot for slot in reversed(self._records) if not self._obstacle(slot)), None)
        if holder is self._holder:
            return
        self._holder = holder
        since = max(time, self._reigns[-1].since) if self._reigns else time
        self._reigns.append(Reign(since=since, holder=holder.run.id if holder else None))


def _vouches_for(reviewed: Score, first: Score) -> bool:
    """The first score stands, but a later run's review vouches only for what that run did."""
    if reviewed.hold:
        return False
    first_measure = measure_of(first)
    reviewed_measure = measure_of(reviewed)
    if first_measure is None or reviewed_measure is None:
        return True
    return not beats(first_measure, reviewed_measure)


def rival_failed(score: Score) -> bool:
    return score.failure is not None and score.failure.code is Code.RIVAL_FAILED


def _disqualifies(score: Score | None) -> bool:
    """Tell whether a run failed, a floor aside: for timings the first result stands."""
    if score is None or score.failure is None:
        return False
    return score.status == "failed" and score.failure.gate != "floor"
