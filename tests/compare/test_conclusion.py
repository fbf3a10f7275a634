import json

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace
from scipy.stats import t

from mlx_referee.compare.wording import headline
from mlx_referee.formats.comparison import Planned, Trouble
from mlx_referee.formats.documents import encode
from support.challenges import referee
from support.comparing import COMMIT, comparison_of, model_record
from support.records import CHALLENGE, worker_run

KINDS = ("chat", "long", "batch", "turns")
STEADY = np.array([0.999, 1.001, 0.998, 1.002])


def test_a_table_of_twelve_cells_for_equal_sides_shows_a_change_about_one_time_in_twenty_at_most():
    random = np.random.default_rng(18)

    def record(name):
        """A session's scenarios share a part of their noise, which has long tails."""
        ratios = np.exp(0.015 * (random.standard_t(5, (4, 4)) + random.standard_t(5, 4)))
        return model_record(dict(zip(KINDS, ratios, strict=True)), name, alternates=True)

    tables = [comparison_of(*map(record, "abc"), max_slowdown=0.0) for _ in range(300)]
    changes = sum(
        any(row.change != "unclear" for row in table.results + table.overall) for table in tables
    )
    failures = sum(table.status != "passed" for table in tables)
    assert 0 < failures <= changes <= 0.05 * len(tables)


def test_an_interrupted_comparison_is_incomplete_whatever_its_rows_show():
    for speedups in (STEADY, STEADY / 1.1):
        table = comparison_of(model_record({"chat": speedups}), interrupted=True)
        assert table.status == "incomplete"


def test_what_going_first_gains_is_no_noise_except_in_a_comparison_by_the_first_rule(tmp_path):
    ratios = [1.0205, 0.9950, 1.0200, 0.9955, 1.0203, 0.9948, 1.0198, 0.9952]
    record = model_record({"chat": ratios}, alternates=True)
    today = comparison_of(record)
    first = comparison_of(record, rule_version=1)
    assert today.results[0].ci95 == pytest.approx((1.007, 1.008), abs=5e-4)
    assert first.results[0].ci95 == pytest.approx((0.996, 1.019), abs=5e-4)
    assert (today.results[0].change, first.results[0].change) == ("faster", "unclear")

    (tmp_path / "compare.json").write_bytes(encode(first))
    referee("validate", tmp_path, expect=0)
    (tmp_path / "compare.json").write_bytes(encode(replace(first, rule_version=2)))
    referee("validate", tmp_path, expect=1)


@pytest.mark.parametrize(
    ("rule_version", "of_a_scenario", "of_overall"), [(1, 0.01, 0.01), (2, 0.00625, 0.025)]
)
def test_the_rows_share_five_false_alarms_in_a_hundred(rule_version, of_a_scenario, of_overall):
    record = model_record(dict.fromkeys(KINDS[:4], STEADY))
    table = comparison_of(record, rule_version=rule_version)
    standard_error = np.log(STEADY).std(ddof=1) / np.sqrt(len(STEADY))
    misses = [
        2 * t.sf(np.log(row.ci95[1] / row.speedup) / standard_error, len(STEADY) - 1)
        for row in (*table.results, *table.overall)
    ]
    assert misses == pytest.approx([*[of_a_scenario] * 4, of_overall])
    assert sum(misses) == pytest.approx(0.05)


def test_more_rows_widen_each_interval():
    alone = comparison_of(model_record({"chat": STEADY})).results[0]
    among = comparison_of(model_record(dict.fromkeys(KINDS, STEADY))).results[0]
    assert among.ci95[0] < alone.ci95[0] < alone.speedup == pytest.approx(among.speedup)


@pytest.mark.parametrize(
    ("speedups", "limit", "status", "change"),
    [
        (STEADY / 1.03, 0.01, "failed", "slower"),
        (STEADY / 1.03, 0.05, "passed", "slower"),
        (STEADY * 1.2, 0.0, "passed", "faster"),
        ([0.7, 1.1, 0.8, 1.0], 0.01, "passed", "unclear"),
    ],
)
def test_only_a_proven_slowdown_beyond_the_limit_fails(speedups, limit, status, change):
    table = comparison_of(model_record({"chat": speedups}), max_slowdown=limit)
    assert (table.status, table.results[0].change, table.same_model) == (status, change, True)
    assert headline(table).startswith(status.capitalize())


def test_a_gain_in_one_scenario_does_not_pay_for_a_loss_in_another():
    table = comparison_of(model_record({"chat": STEADY * 2, "long": STEADY / 1.1}))
    assert (table.status, table.overall[0].change) == ("failed", "faster")
    assert "10.0% longer" in headline(table)


def test_a_wrong_sampler_makes_every_row_another_model():
    table = comparison_of(model_record({"chat": STEADY, "long": STEADY}, failed=["sampler"]))
    assert [row.same_model for row in table.results + table.overall] == [False] * 3


def test_a_broken_base_is_incomplete_but_hides_no_failure_with_another_model():
    trouble = Trouble(side="baseline", stage="load", detail="")
    sound = model_record({"chat": STEADY})
    broken = replace(sound, model="b", sessions=(), checks=(), trouble=trouble)
    table = comparison_of(sound, broken)
    assert (table.status, table.same_model) == ("incomplete", None)
    assert comparison_of(model_record({"chat": STEADY}, failed=["chat"]), broken).status == "failed"


def test_a_model_whose_every_scenario_was_skipped_has_not_passed():
    skipped = Planned(name="batch", shape="", sweep_tokens=None, skipped="HEAD cannot do it")
    table = comparison_of(
        replace(model_record({"chat": STEADY}), scenarios=(skipped,), sessions=())
    )
    assert (table.status, table.results[0].change) == ("incomplete", "skipped")


def head_run(data):
    return data["models"][0]["sessions"][0]["candidate"]


FED_REQUEST = msgspec.to_builtins(worker_run(CHALLENGE.quick).requests[0])
FORGERIES = {
    "status": lambda data: data.update(status="passed"),
    "results[0].speedup": lambda data: data["results"][0].update(speedup=1.2),
    "results[1].ci95": lambda data: data["results"][1].update(ci95=[0.1, 9]),
    "both sides must do": lambda data: head_run(data)["scenarios"].pop(),
    "must do every scenario": lambda data: head_run(data).update(requests=[FED_REQUEST]),
    "was not checked": lambda data: data["models"][0].update(checks=[]),
    "over its limit": lambda data: data["models"][0]["checks"][1].update(error=5.0),
    "there twice": lambda data: data["models"].append(data["models"][0]),
    "Its records are whole": lambda data: data["models"][0].update(
        sessions=data["models"][0]["sessions"][:1]
    ),
    "It follows its schema.": lambda data: data.update(extra=1),
}


@pytest.mark.parametrize("fault", FORGERIES)
def test_validate_works_the_table_out_again(fault, tmp_path):
    table = comparison_of(model_record({"chat": STEADY / 1.1, "long": STEADY}))
    FORGERIES[fault](data := json.loads(encode(table)))
    (tmp_path / "compare.json").write_text(json.dumps(data))
    printed = referee("validate", tmp_path, expect=1).stdout
    assert any(line.startswith("FAILED") and fault in line for line in printed.splitlines())


def test_a_valid_record_of_a_failure_is_valid_however_it_was_saved(tmp_path):
    content = encode(comparison_of(model_record({"chat": STEADY / 1.1})))
    (file := tmp_path / "compare (1).json").write_bytes(
        b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n")
    )
    page = tmp_path / "page.html"
    result = referee("validate", file, "--commit", COMMIT, "--page", page, expect=0)
    assert "Failed: HEAD is slower" in result.stdout
    assert "Failed: HEAD is slower" in page.read_text()
    referee("validate", file, "--commit", "c" * 40, expect=1)
