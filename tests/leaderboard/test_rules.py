import math
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from scipy.stats import t

from mlx_referee.errors import Code, UsageError
from mlx_referee.formats.board import Origin
from mlx_referee.formats.score import Gates
from mlx_referee.leaderboard.ledger import replay
from mlx_referee.leaderboard.standings import (
    MeasuredValue,
    Standing,
    beats,
    shared_ranks,
    widening_for,
)
from mlx_referee.leaderboard.update import admit_ruling, admit_run
from support.board import SEASON, Log, at
from support.challenges import ROOT

ONE_AUTHOR = Origin(author="author-1")


@pytest.fixture
def log():
    """The submission "held" has the record, at 1.2, as run 1."""
    log = Log()
    assert log.record("held", 1.2) == log.holder == "1"
    return log


def test_luck_rarely_takes_the_record_and_a_true_gain_nearly_always_does():
    command = [sys.executable, "-m", "benchmarks.board_luck", "--contests=200"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count(") met")) == (0, 4), result


@pytest.mark.parametrize("sessions", [6, 8, 100])
def test_the_chances_of_all_confirmations_against_one_holder_sum_to_under_five_percent(sessions):
    margins = [t.ppf(0.975, sessions - 1) * widening_for(n) for n in range(1, 1001)]
    assert 0.025 < t.sf(margins, sessions - 1).sum() < 0.05


def test_entries_within_the_noise_share_a_rank_but_do_not_chain():
    log = Log()
    runs = [log.run(f"{value}", value) for value in (1.29, 1.30, 1.10, 1.28, 1.27)]
    assert [log(run).rank for run in runs] == [1, 1, 5, 3, 3]


@given(st.lists(st.tuples(st.floats(1, 2), st.floats(0, 0.1)), max_size=30))
def test_a_rank_is_the_place_of_a_leader_who_beats_nobody_in_its_group(pairs):
    measures = [
        MeasuredValue(value, value - half, value + half) for value, half in sorted(pairs)[::-1]
    ]
    ranks = shared_ranks(measures)
    assert ranks == sorted(ranks)
    assert all(ranks[rank - 1] == rank for rank in ranks)
    assert not any(beats(measures[rank - 1], m) for rank, m in zip(ranks, measures, strict=True))


def test_the_first_complete_result_of_a_submission_stands(log):
    noisy, first, lucky = log.run("a", fault=Code.TOO_NOISY), log.run("a", 1.1), log.run("a", 1.5)
    slow, faster = log.run("b", fault=Code.BELOW_FLOOR), log.run("b", 1.1)
    assert [log(run).standing for run in (noisy, first, lucky, slow, faster)] == [
        *(Standing.INCOMPLETE, Standing.RANKED, Standing.REPEAT),
        *(Standing.FAILED, Standing.REPEAT),
    ]


def test_the_first_record_has_to_beat_the_baseline_twice():
    log = Log()
    unclear, once = log.run("a", 1.005), log.run("b", 1.02)
    assert (log(unclear).standing, log(once).standing) == (Standing.RANKED, Standing.CHALLENGER)
    log.run("b", 1.005)
    assert (log(once).standing, log.holder) == (Standing.UNCONFIRMED, None)
    assert log.record("c", 1.02) == log.holder


def test_running_the_same_workflow_again_confirms_nothing():
    log = Log()
    log.run("a", 1.2, id="70-1")
    assert log(log.run("a", 1.2, id="70-2")).standing is Standing.REPEAT
    assert log(log.run("a", 1.2, id="71-1")).standing is Standing.CONFIRMED
    assert (log("70-1").related, log("71-1").related) == (("70-2", "71-1"), ("70-1",))


def test_a_challenger_only_shares_the_holders_rank_until_it_wins_head_to_head(log):
    challenger = log.run("a", 1.3)
    log.run("a", 1.3)  # against the baseline, so it says nothing about the holder
    assert (log.holder, log("1").rank, log(challenger).rank) == ("1", 1, 1)
    match = log.run("a", 1.08, rival="held")
    assert (log.holder, log("1").rank, log(challenger).rank) == (challenger, 2, 1)
    assert (log(match).standing, log(match).rank) == (Standing.CONFIRMED, None)


def test_a_confirmation_cannot_be_repeated_until_one_is_lucky(log):
    challenger = log.run("a", 1.3)
    first, lucky = log.run("a", 1.005, rival="held"), log.run("a", 1.5, rival="held")
    assert [log(run).standing for run in (challenger, first, lucky)] == [
        Standing.UNCONFIRMED,
        Standing.REFUTED,
        Standing.NOT_DUE,
    ]
    assert log.holder == "1"


def test_a_match_counts_only_between_a_challenger_and_the_holder(log):
    early = log.run("a", 1.5, rival="held")
    log.run("a", 1.3)
    log.run("b", 1.205)
    matches = [early, log.run("a", 1.5, rival="weaker"), log.run("b", 1.5, rival="held")]
    assert {log(run).standing for run in matches} == {Standing.NOT_DUE}
    assert log.holder == "1"


@pytest.mark.parametrize(
    "earlier_try",
    [
        lambda log: log.run("a", rival="held", fault=Code.TOO_NOISY),
        lambda log: log.lost("a"),
        lambda log: (log.run("b", 1.3), log.run("b", 1.0, rival="held")),
    ],
    ids=["forced incomplete", "killed", "a trivial edit"],
)
def test_every_try_at_a_holder_widens_the_next_margin(log, earlier_try):
    log.run("a", 1.3)
    earlier_try(log)
    match = log(log.run("a", 1.012, rival="held"))
    assert (match.standing, match.widening) == (Standing.REFUTED, math.sqrt(2))


def test_an_excused_try_leaves_the_margin_as_it_was(log):
    challenger = log.run("a", 1.3)
    log.rule("excuse", log.lost("a"))
    log.run("a", 1.012, rival="held")
    assert log.holder == challenger


def test_every_run_costs_an_attempt_unless_it_is_excused():
    log = Log(attempts=3, origin=ONE_AUTHOR)
    log.run("a", fault=Code.CRASHED)
    log.run("b", fault=Code.TOO_NOISY)
    lost, over = log.lost("c"), log.run("d", 1.5)
    assert (log(over).standing, log(over).attempt, log(over).rank) == (Standing.OVER_LIMIT, 4, None)
    assert log(log.run("e", 1.1, origin=Origin(author="author-2"))).rank == 1
    assert log(log.run("d", 1.5, attempts=5)).rank == 1
    log.rule("excuse", lost)
    assert (log(lost).attempt, log(log.run("f", 1.1, attempts=5)).rank) == (None, 2)


def test_the_last_attempt_may_still_be_confirmed():
    log = Log(attempts=1)
    assert log.record("a", 1.2) == log.holder


def test_a_new_login_or_another_letter_case_buys_no_attempts():
    log = Log()
    origins = [
        Origin(author="Author-1"),
        Origin(author="author-1", account=7),
        Origin(author="renamed", account=7),
    ]
    runs = [log.run(f"{n}", 1.1, origin=origin) for n, origin in enumerate(origins)]
    assert [log(run).attempt for run in runs] == [1, 2, 3]


def test_approval_lifts_an_implausible_hold_and_only_a_review_lifts_the_other(log):
    huge, unread = log.run("a", 50, hold="implausible"), log.run("b", 1.1, hold="awaiting_review")
    assert (log(huge).rank, log(unread).rank) == (None, None)
    log.append(admit_ruling(log, log.ruling("approve", huge)))
    assert log(huge).standing is Standing.CHALLENGER
    with pytest.raises(UsageError, match="Add a review"):
        admit_ruling(log, log.ruling("approve", unread))
    log.rule("withdraw", unread)
    log.rule("approve", unread)
    assert log(unread).standing is Standing.AWAITING_REVIEW
    log.revise(unread, hold=None)
    assert (log(unread).standing, log(unread).attempt) == (Standing.RANKED, 1)


@pytest.mark.parametrize(
    ("event", "standing"),
    [
        (lambda log, run: log.rule("withdraw", run), Standing.WITHDRAWN),
        (lambda log, run: log.revise(run, fault=Code.SEMANTIC), Standing.FAILED),
        (lambda log, run: log.run("a", fault=Code.WRONG_TOKEN), Standing.DISQUALIFIED),
        (lambda log, run: log.run("a", rival="held", fault=Code.CRASHED), Standing.DISQUALIFIED),
    ],
)
def test_a_holder_that_stops_being_ranked_hands_the_record_back(log, event, standing):
    run = log.record("a", 1.4, rival="held")
    event(log, run)
    assert (log(run).standing, log(run).rank) == (standing, None)
    assert [reign.holder for reign in replay(log).current.reigns] == ["1", run, "1"]


def test_a_later_slow_timing_or_an_excused_failure_does_not_disqualify(log):
    log.run("held", fault=Code.BELOW_FLOOR)
    assert log.holder == "1"
    log.rule("excuse", log.run("held", fault=Code.TIMEOUT))
    assert log.holder == "1"


def test_withdrawing_an_earlier_holder_leaves_the_record_where_it_is(log):
    run = log.record("a", 1.4, rival="held")
    log.rule("withdraw", "1")
    assert log.holder == run


@pytest.mark.parametrize(
    ("again", "standing"), [(0.3, Standing.CHALLENGER), (0.1, Standing.IMPLAUSIBLE)]
)
def test_a_later_run_with_a_passed_review_lifts_the_entrys_hold(again, standing):
    log = Log("draft")
    entry = log.run("a", 0.3, hold="awaiting_review")
    log.run("a", again)
    assert log(entry).standing is Standing.AWAITING_REVIEW
    log[-1] = replace(log[-1], score=replace(log[-1].score, gates=Gates(review="passed")))
    assert log(entry).standing is standing


def test_a_drafters_confirmation_needs_no_review_of_its_own():
    log = Log("draft")
    first, second = log.record("a", 0.3), log.run("b", 0.4)
    assert log.holder == first
    log.run("b", 1.1, rival="a", hold="awaiting_review")
    assert log.holder == second


@pytest.mark.parametrize("change", [{"baseline": "b" * 64}, {"bundle": "b" * 64}, {"runner": "m4"}])
def test_new_conditions_start_a_named_season_and_the_old_one_stays(log, change):
    conditions = replace(SEASON, **change)
    again = log.run("held", 1.1, conditions=conditions, season="Spring")
    lost = log.lost("held", conditions=replace(conditions, runner=None))
    log.run("late", 1.1, started=at(0))
    standings = replay(log)
    old, new = standings.seasons
    assert (old.name, old.holder.run.id, len(old.ranking)) == ("Season 1", "1", 2)
    assert (new.name, new.holder, list(new.listings)) == ("Spring", None, [again, lost])
    assert (standings.current, log(again).attempt) == (new, 1)


def test_a_lost_first_run_joins_the_season_that_follows_and_names_stay_distinct():
    log = Log(season="Spring")
    log.lost("a")
    assert log(log.run("a", 1.1)).attempt == 2
    log.run("a", 1.1, conditions=replace(SEASON, runner="m4"))
    assert [season.name for season in replay(log).seasons] == ["Spring", "Spring (2)"]


def test_a_retry_never_undoes_a_review_and_a_revision_keeps_its_author():
    log = Log("draft")
    log.run("a", 0.3, hold="awaiting_review")
    unread = log[0]
    passed = replace(unread, id="f", origin=ONE_AUTHOR, score=replace(unread.score, hold=None))
    assert admit_run(log, passed, may_revise=False) is None
    log.append(admit_run(log, passed, may_revise=True))
    assert (log("1").rank, log("1").run.origin) == (1, unread.origin)
    assert [admit_run(log, run, may_revise=True) for run in (unread, passed)] == [None, None]


@pytest.mark.parametrize(
    ("ruling", "run", "message"),
    [
        ("approve", "1", "held as implausible"),
        ("excuse", "1", "did not pass"),
        ("withdraw", "2", "Name an entry"),
        ("withdraw", "9", "is not on the board"),
    ],
)
def test_a_ruling_that_does_not_apply_is_refused(log, ruling, run, message):
    with pytest.raises(UsageError, match=message):
        admit_ruling(log, log.ruling(ruling, run))
