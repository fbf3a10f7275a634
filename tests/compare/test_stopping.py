import numpy as np
import pytest

from mlx_referee.compare.stopping import StopRule
from mlx_referee.formats.comparison import MAX_SESSIONS
from support.comparing import comparison_of, model_record

RULE = StopRule(precision=0.01, seconds=300)


def until_it_stops(speedups, rule=RULE, sessions_in_time=MAX_SESSIONS):
    """Return the record that a comparison with these speedups would leave."""
    sessions = model_record(speedups, alternates=True).sessions
    for count in range(1, len(sessions) + 1):
        has_time = count + 2 <= sessions_in_time
        if reason := rule.reason_to_stop(sessions[:count], list(speedups), has_time=has_time):
            kept = {name: each[:count] for name, each in speedups.items()}
            return model_record(kept, alternates=True, stopped_by=reason)
    pytest.fail("It never stopped.")


def noisy(seed, noise, names=("chat",), count=60):
    random = np.random.default_rng(seed)
    return {name: np.exp(random.normal(0, noise, count)) for name in names}


def stop(record):
    return record.stopped_by, len(record.sessions)


def test_it_never_stops_before_six_sessions_however_narrow_or_late():
    assert stop(until_it_stops(noisy(1, 1e-6))) == ("precision", 6)
    assert stop(until_it_stops(noisy(1, 0.2), sessions_in_time=0)) == ("time", 6)


def test_it_never_stops_on_an_odd_count():
    stops = [
        stop(until_it_stops(noisy(seed, 0.012), sessions_in_time=7 + seed)) for seed in range(16)
    ]
    assert {reason for reason, _ in stops} == {"precision", "time"}
    assert {count % 2 for _, count in stops} == {0}


@pytest.mark.parametrize("shift", [0.5, 1 / 1.01, 1.3])
def test_shifting_every_ratio_does_not_move_the_stop(shift):
    stops = set()
    for seed in range(8):
        speedups = noisy(seed, 0.015, ("chat", "long"))
        shifted = {name: each * shift for name, each in speedups.items()}
        stops.add(unshifted := stop(until_it_stops(speedups)))
        assert stop(until_it_stops(shifted)) == unshifted
    assert len(stops) > 2


@pytest.mark.parametrize("names", [("chat",), ("chat", "long", "batch")])
def test_the_table_has_the_precision_that_stopped_it(names):
    for seed in range(8):
        table = comparison_of(until_it_stops(noisy(seed, 0.012, names)))
        whole = (*table.results, *table.overall)[-1]
        low, high = whole.ci95
        assert (high - low) / 2 / whole.speedup <= RULE.precision


def test_the_rows_of_other_models_ask_for_more_sessions():
    speedups = noisy(3, 0.012)
    among_others = StopRule(precision=0.01, seconds=300, other_weight=20)
    alone = until_it_stops(speedups)
    assert len(until_it_stops(speedups, among_others).sessions) > len(alone.sessions)


def test_a_fixed_count_heeds_neither_the_width_nor_the_time():
    rule = StopRule(sessions=9, seconds=300)
    assert stop(until_it_stops(noisy(1, 1e-6), rule, sessions_in_time=0)) == ("count", 9)


def test_it_stops_at_the_most_sessions_that_a_record_holds():
    sessions = model_record(noisy(1, 0.3, count=MAX_SESSIONS), alternates=True).sessions
    assert RULE.reason_to_stop(sessions[:-2], ["chat"], has_time=True) is None
    assert RULE.reason_to_stop(sessions, ["chat"], has_time=True) == "count"


def test_the_interval_at_the_stop_holds_the_truth():
    """The noise is twice the precision, where stopping does the most harm."""
    runs = 400
    held = 0
    for seed in range(runs):
        record = until_it_stops(noisy(seed, 0.02, count=12), sessions_in_time=12)
        low, high = comparison_of(record).results[0].ci95
        held += low <= 1 <= high
    assert 0.95 * runs <= held < runs


@pytest.mark.parametrize(
    ("names", "narrowest_first"),
    [(("chat",), ["count", "time", "precision"]), (("chat", "long"), ["time", "precision"])],
)
def test_an_interval_allows_for_the_way_that_its_sessions_stopped(names, narrowest_first):
    speedups = noisy(1, 0.02, names, count=8)
    tables = [comparison_of(model_record(speedups, stopped_by=each)) for each in narrowest_first]
    highs = [table.results[0].ci95[1] for table in tables]
    assert highs == sorted(set(highs))
