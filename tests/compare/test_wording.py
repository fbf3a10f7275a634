"""What the headline and the rows say was proven, was ruled out, and would settle the rest."""

import re

import numpy as np
import pytest
from msgspec.structs import replace

from mlx_referee.compare.rounding import percent_down, percent_up, ratio_with_interval
from mlx_referee.compare.wording import headline, sections
from mlx_referee.formats.comparison import Check, CheckFinding, ModelRecord, Planned
from support.comparing import comparison_of, model_record

SAME_MODEL = "Passed: HEAD is the same model"
DEFAULTS = {"precision": 0.01, "time_limit_seconds": 300.0}


def around(speedup, noise, sessions=12):
    """Give speedups with exactly this mean, and the same spread whichever side starts."""
    return speedup * np.exp(noise * np.resize([1, 1, -1, -1], sessions))


QUIET = around(1, 0.002)


def timed(speedups, model="owner/model", stopped_by="time", seconds=280.0):
    times = {"seconds": seconds, "seconds_before_timing": 40.0}
    return model_record(speedups, model, alternates=True, stopped_by=stopped_by, **times)


def headline_of(*records, **fields):
    return headline(comparison_of(*records, **DEFAULTS | fields))


def section_of(record, **fields):
    return sections(comparison_of(record, **DEFAULTS | fields))[0]


@pytest.mark.parametrize(
    ("batch", "change", "ending"),
    [
        (around(1, 0.008), "same, within 0.8%", ". It runs at the same speed, within 0.8%."),
        (
            around(1.015, 0.02),
            "at most 0.5% slower",
            ". A slowdown of over 0.5% was ruled out.",
        ),
        (
            around(1.1, 0.005),
            "9.4% to 10.6% faster",
            ". It is 4.5% to 5.2% faster overall, and faster in one more row. A slowdown of over"
            " 0.2% was ruled out.",
        ),
        (
            around(0.995, 0.002),
            "0.3% to 0.7% slower",
            ". It is 0.3% to 0.7% slower in batch, and slower in one more row. A slowdown of over"
            " 0.7% was ruled out.",
        ),
        (
            around(1, 0.013),
            "may be 1.3% slower",
            ", but a slowdown of up to 1.3% in batch was not ruled out; `--time 14 --precision"
            " 0.35` would settle it.",
        ),
        (
            around(0.98, 0.015),
            "0.5% to 3.6% slower",
            ", but it is 0.5% to 3.6% slower in batch, which may be over the limit; `--time 18"
            " --precision 0.35` would settle it.",
        ),
    ],
)
def test_a_pass_says_what_was_ruled_out(batch, change, ending):
    record = timed({"batch": batch, "chat": QUIET})
    assert section_of(record).rows[0].change == change
    assert headline_of(record).startswith(SAME_MODEL + ending)


def test_a_gain_in_every_row_needs_no_bound_on_a_slowdown():
    assert headline_of(timed({"chat": QUIET * 1.2})) == (
        f"{SAME_MODEL}. It is 19.8% to 20.3% faster in chat."
    )


def test_a_failure_gives_the_estimate_what_is_proven_and_the_limit():
    record = timed({"chat": QUIET, "long": around(1 / 1.1, 0.01)})
    assert headline_of(record) == (
        "Failed: HEAD is slower. It takes 10.0% longer in long (at least 8.9%), and the limit is 1%."
    )
    assert section_of(record).rows[1].change == "too slow, by 8.9% or more"


def test_a_headline_names_a_model_by_its_number_and_only_our_own_scenarios():
    records = (timed({"chat": QUIET}, "@one"), timed({"www.a.example": around(1, 0.02)}, "@two"))
    comparison = comparison_of(*records, **DEFAULTS)
    assert " in a scenario with model 2 was not ruled out" in headline(comparison)
    assert not re.search("@|example", headline(comparison))
    assert [section.label for section in sections(comparison)] == ["Model 1", "Model 2"]


def advised_flags(text):
    return dict(re.findall(r"--(\w+) ([0-9.]+)", text))


def test_more_time_alone_is_never_advised_after_a_stop_on_precision():
    speedups = {"batch": around(1, 0.012), "chat": QUIET}
    soon = advised_flags(headline_of(timed(speedups, stopped_by="precision", seconds=52.0)))
    late = advised_flags(headline_of(timed(speedups, stopped_by="precision")))
    assert list(soon) == ["precision"]
    assert float(late["precision"]) < 1
    assert float(late["time"]) > 5


def test_the_time_before_timing_is_counted_once_in_the_advice():
    record = timed({"chat": around(1, 0.015)})
    slow_start = replace(record, seconds=record.seconds + 600, seconds_before_timing=640.0)
    usual, later = (int(advised_flags(headline_of(each))["time"]) for each in (record, slow_start))
    assert later == usual + 10


def test_a_fixed_count_is_advised_a_count_that_settles_the_same_noise():
    def fixed(sessions):
        record = timed({"chat": around(1, 0.02, sessions)}, stopped_by="count")
        return headline_of(record, precision=None)

    (flag, sessions), *others = advised_flags(fixed(12)).items()
    assert (flag, others) == ("sessions", [])
    assert "the same speed" in fixed(int(sessions))


@pytest.mark.parametrize(
    ("record", "fields", "remedy"),
    [
        (
            timed({"chat": around(1, 0.06)}),
            {},
            "`--time 60` would narrow that row to about 1.4% either way, but may not settle it.",
        ),
        (
            timed({"chat": around(1, 0.1, 200)}, stopped_by="count"),
            {},
            "settling it would take a far longer run, or a quieter machine.",
        ),
        (
            timed({"chat": around(1, 0.06)}, seconds=3000.0),
            {},
            "settling it would take a far longer run, or a quieter machine.",
        ),
        (
            timed({"chat": QUIET}),
            {"max_slowdown": 0.0},
            "with a limit of 0, only a change in speed could settle it.",
        ),
        (
            timed({"chat": around(1, 0.06, 4)}, stopped_by="count"),
            {"quick": True, "precision": None},
            "a run with no `--quick` or `--sessions` would say more.",
        ),
    ],
    ids=["too noisy", "200 sessions", "hours", "no limit", "quick"],
)
def test_no_run_is_promised_to_settle_what_it_cannot(record, fields, remedy):
    assert headline_of(record, **fields).endswith(f"was not ruled out; {remedy}")


@pytest.mark.parametrize("limit", [0.0, 0.01, 1e4])
def test_two_wild_sessions_are_too_few_to_tell(limit):
    record = timed({"chat": [0.5, 2.1], "long": [0.7, 1.5]}, stopped_by="count")
    fields = {"precision": None, "max_slowdown": limit}
    assert headline_of(record, **fields).startswith(
        f"{SAME_MODEL}, but there were too few sessions to tell its speed; "
    )
    assert section_of(record, **fields).rows[0][1:3] == ("1.025", "too few sessions to tell")


def test_bounds_are_rounded_outward():
    assert (percent_up(0.02801), percent_down(0.02899)) == ("2.9%", "2.8%")
    assert (percent_up(0.00011), percent_down(0.00059)) == ("0.02%", "0.05%")
    assert (percent_up(0.07), percent_down(0.29)) == ("7.0%", "29.0%")
    assert ratio_with_interval(1, (0.9899, 1.0101)) == "1.000 (0.989 to 1.011)"


def test_a_bound_within_the_limit_is_not_rounded_across_it():
    text = headline_of(timed({"chat": around(1, 0.0027)}), max_slowdown=0.0025)
    assert text.endswith("the same speed, within 0.25%.")


@pytest.mark.parametrize(
    ("stopped_by", "precision", "reason"),
    [
        ("precision", 0.01, "Stopped on reaching the precision of 1%, after 12 sessions."),
        ("time", 0.01, "Stopped by the time limit of 5 min, after 12 sessions."),
        ("count", None, "Stopped at the fixed count of 12 sessions."),
        ("count", 0.01, "Stopped at 12 sessions, the most that a model can have."),
        ("interrupt", 0.01, "Stopped by an interrupt, after 12 sessions."),
    ],
)
def test_a_model_says_what_stopped_it_and_how_much_was_timed(stopped_by, precision, reason):
    section = section_of(timed({"chat": QUIET}, "m", stopped_by, 96.0), precision=precision)
    assert section.stop == f"{reason} It took 1 min 36 s, of which 25% was timed."


def with_text(record, outcome, **fields):
    checks = [Check(name=name, outcome=outcome, **fields) for name in ("chat", "long", "overall")]
    return replace(record, checks=tuple(checks))


def with_finding(record, verdict):
    return replace(record, findings=(CheckFinding(check="decode", verdict=verdict, cases=1),))


TWO_ROWS = {"chat": QUIET, "long": QUIET}


def test_an_interrupted_comparison_keeps_its_rows_and_its_failed_check():
    record = with_text(timed(TWO_ROWS, stopped_by="interrupt"), "skipped", reason="Interrupted.")
    record = with_finding(record, "failed")
    assert headline_of(record, interrupted=True) == (
        "Incomplete: the comparison was interrupted after 12 sessions. By then it had found that"
        " HEAD is another model. It fails decode."
    )
    section = section_of(record, interrupted=True)
    assert len(section.rows) == 3
    assert section.details[0].title == "decode: failed"
    assert section.not_checked == [("Text not checked", "chat, long (Interrupted.)")]


def test_an_interrupt_before_any_interval_says_so():
    assert headline_of(ModelRecord(model="m", stopped_by="interrupt"), interrupted=True) == (
        "Incomplete: the comparison was interrupted before it had the two sessions that an"
        " interval needs."
    )


@pytest.mark.parametrize(
    ("record", "fields", "cells"),
    [
        (model_record(TWO_ROWS), {}, ["yes"] * 3),
        (model_record(TWO_ROWS, failed=["long", "overall"]), {}, ["yes", "NO", "NO"]),
        (model_record(TWO_ROWS, failed=["overall"]), {}, ["fails elsewhere"] * 2 + ["NO"]),
        (with_finding(model_record(TWO_ROWS), "failed"), {}, ["fails elsewhere"] * 2 + ["NO"]),
        (
            with_finding(model_record(TWO_ROWS), "changed"),
            {"accept_change": True},
            ["change accepted"] * 3,
        ),
        (
            with_finding(with_text(model_record(TWO_ROWS), "skipped"), "passed"),
            {},
            ["text not checked"] * 3,
        ),
    ],
)
def test_a_row_is_blamed_or_cleared_only_by_its_own_text(record, fields, cells):
    assert [row.same_model for row in section_of(record, **fields).rows] == cells


def test_a_likelihood_test_and_a_replay_each_have_their_own_words():
    likely = with_text(model_record(TWO_ROWS), "passed", tokens=1234)
    errors = {"error": 0.001, "base_error": 0.002, "allowed_error": 0.004}
    replayed = with_text(likely, "passed", tokens=1234, **errors)
    assert section_of(likely).check_lines == [
        "Likelihood: the timed text is as likely as the model's own, over 1,234 tokens."
    ]
    assert "HEAD's logit error is 0.001 and BASE's 0.002" in section_of(replayed).check_lines[0]


def test_a_skipped_scenario_has_a_row_and_its_reason():
    record = timed({"chat": QUIET})
    deep = Planned(name="deep", shape="", sweep_tokens=None, skipped="no time for it")
    section = section_of(replace(record, scenarios=(*record.scenarios, deep)))
    assert section.rows[1] == ("deep", "", "skipped", "skipped")
    assert section.skipped_scenarios == [("Skipped", "deep (no time for it)")]
