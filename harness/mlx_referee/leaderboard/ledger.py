"""Replays the log, by each season's rules. Nothing later rewrites what came before."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from mlx_referee.errors import Code, UsageError
from mlx_referee.formats.board import BoardRuling, BoardRun, Conditions, Event, Origin
from mlx_referee.formats.score import Score
from mlx_referee.leaderboard.seasons import seasons_of
from mlx_referee.leaderboard.standings import (
    PARITY,
    RANKED,
    Listing,
    Measure,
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
    conditions = dict(seasons_of(list({run.id: run for run in runs}.values())))
    accounts = {r.origin.author.casefold(): r.origin.account for r in runs if r.origin.account}
    ledgers: dict[Conditions, Ledger] = {}
    names: dict[Conditions, str] = {}
    ledger_of: dict[str, Ledger] = {}
    for event in log:
        if isinstance(event, BoardRun):
            if (key := conditions[event.id]) not in ledgers:
                ledgers[key] = Ledger(key.baseline)
                names[key] = event.season.strip() or f"Season {len(ledgers)}"
            ledger_of[event.id] = ledgers[key]
            ledgers[key].add(event, _identity(event.origin, accounts))
        elif event.id in ledger_of:
            ledger_of[event.id].rule(event)
        else:
            raise UsageError(f"The log rules on {event.id}, but lacks that run. Restore its file.")

    seasons: list[Season] = []
    uses: Counter[str] = Counter()
    for key, ledger in ledgers.items():
        uses[name := names[key]] += 1
        name = name if uses[name] == 1 else f"{name} ({uses[name]})"
        seasons.append(
            Season(len(seasons) + 1, name, key, *ledger.listings(), tuple(ledger.reigns))
        )
    return Standings(tuple(seasons))


def _identity(origin: Origin, accounts: dict[str, int]) -> Hashable:
    """Identify an author by account, whether the login changed or a maintainer typed it."""
    login = origin.author.casefold()
    return origin.account or accounts.get(login, login)


@dataclass(eq=False)
class _Slot:
    run: BoardRun
    author: Hashable
    outcome: Standing | None = Standing.LOST
    """None for an entry, whose standing moves with later events."""
    attempt: int | None = None
    free: bool = False
    """Whether it used up one of its author's free noisy runs."""
    tried: str | None = None
    """The holder against whom it used up a confirmation."""
    widening: float | None = None
    rulings: list[BoardRuling] = field(default_factory=list)
    related: list[str] = field(default_factory=list)


class Ledger:
    """One season's state. An entry is a submission's first complete run; others bear on it."""

    def __init__(self, baseline: str) -> None:
        self._baseline = baseline
        self._slots: dict[str, _Slot] = {}
        self._entries: dict[str, _Slot] = {}
        self._entries_by_commit: dict[str | None, _Slot] = {}
        self._failures: defaultdict[str | None, set[str]] = defaultdict(set)
        self._reviewed: dict[str | None, Score] = {}
        self._attempts: Counter[Hashable] = Counter()
        self._free_runs: Counter[Hashable] = Counter()
        self._rival_failures: defaultdict[str | None, set[str]] = defaultdict(set)
        self._confirmations: Counter[str] = Counter()
        self._refuted: set[tuple[_Slot, str]] = set()
        self._records: list[_Slot] = []
        self._holder: _Slot | None = None
        self.reigns: list[Reign] = []

    def add(self, run: BoardRun, author: Hashable) -> None:
        slot = self._slots.setdefault(run.id, _Slot(run, author))
        unsettled = slot.run.score is None or slot.outcome in (Standing.LOST, Standing.INCOMPLETE)
        slot.run = run
        if unsettled:  # as a new slot is
            self._refund(slot)
            slot.outcome = self._classify(slot)
        failures = self._failures[submission_of(run)]
        (failures.add if _disqualifies(run.score) else failures.discard)(run.id)
        if run.score and run.score.passed and run.score.gates.review == "passed":
            self._reviewed.setdefault(submission_of(run), run.score)
        self._update_holder(run.started)

    def rule(self, ruling: BoardRuling) -> None:
        slot = self._slots[ruling.id]
        slot.rulings.append(ruling)
        if ruling.action == "excuse":
            self._refund(slot)
            self._failures[submission_of(slot.run)].discard(ruling.id)
        self._update_holder(ruling.time)

    def standing(self, run: str) -> Standing:
        slot = self._slots[run]
        if fixed := slot.outcome or self._obstacle(slot):
            return fixed
        if slot is self._holder:
            return Standing.RECORD
        if (slot, self._rival) in self._refuted:
            return Standing.UNCONFIRMED
        return Standing.CHALLENGER if self._beats_the_record(slot.run.score) else Standing.RANKED

    def listings(self) -> tuple[dict[str, Listing], tuple[Listing, ...]]:
        """List every run, and then the ranked ones in order.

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

    def _classify(self, slot: _Slot) -> Standing | None:
        """Charge for a run and classify it. An unfinished run counts as an attempt too."""
        run, score = slot.run, slot.run.score
        entry = self._entry_for(run)
        if entry and not slot.related:
            slot.related.append(entry.run.id)
            entry.related.append(run.id)
        spent = self._attempts[slot.author] >= run.attempts
        if spent and score is None and entry is None and run.conditions.rules is not None:
            return Standing.OVER_LIMIT  # it was turned away at dispatch, as version 1's were not
        self._charge(slot, confirms=entry is not None and self._is_confirmation(run, entry))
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

    def _charge(self, slot: _Slot, confirms: bool) -> None:
        """Count a run against its author's attempts, and against the holder's margin."""
        score = slot.run.score
        noise = score.noise if score and not score.counts_as_attempt else None
        if confirms and score and rival_of(slot.run):
            if rival_failed(score):
                self._rival_failures[self._rival].add(slot.run.id)
                return
            if noise and noise.source == "baseline":
                return
        if score and not (score.counts_as_attempt or noise):
            return
        if noise and self._free_runs[slot.author] < FREE_NOISY_RUNS:
            self._free_runs[slot.author] += 1
            slot.free = True
        else:
            self._attempts[slot.author] += 1
            slot.attempt = self._attempts[slot.author]
        if confirms:  # even a free one, since it was a chance to be lucky
            self._confirmations[self._rival] += 1
            slot.tried = self._rival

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
        if slot.free:
            self._free_runs[slot.author] -= 1
        self._rival_failures[rival_of(slot.run)].discard(slot.run.id)
        slot.attempt, slot.tried, slot.free = None, None, False

    def _obstacle(self, entry: _Slot) -> Standing | None:
        """Return what keeps an entry from being ranked, if anything."""
        score = entry.run.score
        actions = [ruling.action for ruling in entry.rulings if ruling.action != "excuse"]
        if actions[-1:] == ["withdraw"]:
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
            if (later := self._reviewed.get(submission)) is None:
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

    def _update_holder(self, time: str) -> None:
        """Give the record to the last entry that took it and is still ranked."""
        holder = next((slot for slot in reversed(self._records) if not self._obstacle(slot)), None)
        if holder is not self._holder:
            self._holder = holder
            since = max(time, self.reigns[-1].since) if self.reigns else time
            self.reigns.append(Reign(since, holder.run.id if holder else None))


def rival_failed(score: Score) -> bool:
    return score.failure is not None and score.failure.code is Code.RIVAL_FAILED


def _disqualifies(score: Score | None) -> bool:
    """Tell whether a run failed, a floor aside: for timings the first result stands."""
    if score is None or score.failure is None:
        return False
    return score.status == "failed" and score.failure.gate != "floor"
