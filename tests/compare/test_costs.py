import numpy as np
import pytest

from mlx_referee.compare.wording import headline, sections
from support.comparing import comparison_of, model_record, with_costs

STEADY = np.array([0.999, 1.001, 0.998, 1.002, 1.0, 1.0])


def costly(model="owner/model", **ratios):
    return with_costs(model_record({"chat": STEADY}, model), **ratios)


def by_name(comparison):
    return {cost.name: cost for cost in comparison.costs}


def test_each_cost_is_heads_over_bases_with_an_interval():
    record = costly(load_seconds=STEADY * 1.4, first_request=STEADY / 2, peak_ram_gb=STEADY)
    comparison = comparison_of(record)
    assert [tuple(row) for row in sections(comparison)[0].cost_rows] == [
        ("loading", "1 s", "1.4 s", "+40.0% (+39.6% to +40.4%), clearly worse"),
        ("first request", "1 s", "0.5 s", "-50.0% (-50.2% to -49.8%)"),
        ("new lengths", "1 s", "1 s", "+0.0% (+0.0% to +0.0%)"),
        ("peak memory", "1 GB", "1 GB", "+0.0% (-0.3% to +0.3%)"),
    ]


@pytest.mark.parametrize(
    ("ratios", "is_worse"),
    [(STEADY * 1.06, True), (STEADY * 1.04, False), ([1, 2, 0.8, 1.9, 1.1, 1.5], False)],
)
def test_a_cost_is_clearly_worse_only_if_its_whole_interval_is_over_five_percent(ratios, is_worse):
    comparison = comparison_of(costly(peak_ram_gb=ratios))
    assert by_name(comparison)["peak memory"].clearly_worse is is_worse
    assert ("clearly worse in peak memory" in headline(comparison)) is is_worse
    assert comparison.status == "passed"


def test_the_headline_names_each_worse_cost_once_with_its_worst_model():
    first = costly("@a", load_seconds=STEADY * 1.2, first_request=STEADY * 2)
    second = costly("@b", load_seconds=STEADY * 1.5)
    assert headline(comparison_of(first, second)).endswith(
        "HEAD is clearly worse in loading (at least 49.6% more with model 2) and the first request"
        " (at least 99.5% more with model 1)."
    )


def test_a_cost_that_a_session_lacks_has_no_row():
    comparison = comparison_of(costly(peak_ram_gb=[1, 1, 0, 1, 1, 1]))
    assert list(by_name(comparison)) == ["loading"]


def test_a_cost_of_two_wild_sessions_has_no_figures():
    record = with_costs(model_record({"chat": STEADY[:2]}), load_seconds=[0.5, 3])
    assert sections(comparison_of(record))[0].cost_rows[0].change == "too few sessions to tell"


def test_a_comparison_by_the_first_rule_has_no_costs():
    comparison = comparison_of(costly(load_seconds=STEADY * 2), rule_version=1)
    assert (comparison.costs, comparison.timed_seconds) == ((), None)
