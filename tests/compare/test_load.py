"""The scenario `load`, from its schedules to its report, on simulated servers."""

import json
import random

import numpy as np
import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from mlx_referee.cli.compare_display import show_comparison
from mlx_referee.cli.terminal import Terminal
from mlx_referee.compare import bisection
from mlx_referee.compare.load import sizing
from mlx_referee.compare.load.schedules import LEAD_IN_SECONDS, draw_arrivals
from mlx_referee.compare.load.sizing import LoadPacing, LoadWork
from mlx_referee.compare.pacing import Outlook
from mlx_referee.compare.plan import Work
from mlx_referee.compare.report import markdown, page
from mlx_referee.compare.stopping import StopRule
from mlx_referee.compare.validate import validate_comparison
from mlx_referee.compare.wording import headline
from mlx_referee.compare.workloads import SidePace
from mlx_referee.formats.comparison import Lengths
from mlx_referee.formats.documents import encode_checked
from mlx_referee.formats.load import LoadLimits
from support.challenges import ROOT, referee
from support.comparing import COMMIT, comparison_of, model_record
from support.queues import QueueWorld, simulate

WAIT = LoadLimits(first_token_seconds=3.0)
GAP = LoadLimits(between_tokens_seconds=0.1)


def loaded(**fields):
    return QueueWorld(**fields).record(random.Random(0))


def test_arrivals_are_poisson_at_the_very_rate():
    chance = random.Random(0)
    due = np.array([draw_arrivals(4, 200, chance) for _ in range(20)]) - LEAD_IN_SECONDS
    assert (due.min(), due.max() < 50) == (0, True)
    gaps = np.diff(due)
    assert gaps.min() >= 0
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.25, 0.25), rel=0.05)


@pytest.mark.parametrize(
    ("requests", "tail"), [(9, []), (10, [75]), (25, [90]), (249, [95]), (250, [99])]
)
def test_a_tail_is_the_highest_percentile_with_five_requests_beyond_it(requests, tail):
    record = loaded(sessions=2, requests=requests)
    [row] = comparison_of(record).loads
    assert [each.percentile for each in row.latencies] == [50, *tail] * 2
    waits = [session.loads[0].candidate.first_token_seconds for session in record.sessions]
    last = row.latencies[len(tail)]
    assert last.head == pytest.approx(np.percentile(waits, last.percentile), rel=0.005)


@pytest.mark.parametrize(
    "world",
    [
        QueueWorld(limits=LoadLimits(first_token_seconds=1.7)),
        QueueWorld(requests=100, limits=LoadLimits(between_tokens_seconds=0.0862)),
        QueueWorld(
            sessions=4,
            requests=8,
            request_noise=0.002,
            limits=LoadLimits(between_tokens_seconds=0.08),
        ),
    ],
)
def test_equal_sides_at_the_very_limit_pass_and_their_intervals_hold(world):
    shares = simulate(world, runs=150)
    assert (shares.all_intervals_hold >= 0.95, shares.fails <= 0.01) == (True, True)


def test_the_intervals_hold_where_the_median_request_is_just_one_that_has_to_queue():
    world = QueueWorld(sessions=20, requests=30, head_slowness=1.1)
    assert simulate(world, runs=300).all_intervals_hold >= 0.95


def test_a_slower_head_is_within_its_intervals_and_fails():
    shares = simulate(QueueWorld(head_slowness=1.5, limits=GAP), runs=150)
    assert (shares.all_intervals_hold >= 0.95, shares.fails >= 0.95) == (True, True)


@pytest.mark.parametrize(
    ("fields", "verdict", "words"),
    [
        ({"limits": GAP}, "failed", "Failed: HEAD misses the limits at 0.5 requests a second: 0"),
        ({"limits": WAIT}, "failed", "Failed: HEAD misses the limits"),
        ({}, "no limits", "Passed: HEAD is the same model. Its "),
        ({"limits": GAP, "sessions": 3}, "unclear", "proof takes at least 4 sessions"),
        ({"limits": GAP, "head_slowness": 1}, "passed", "It keeps the limits under load. No"),
        ({"limits": WAIT, "rates": (2.0,)}, "already missed", "Both sides miss the limits at 2 "),
    ],
)
def test_a_load_fails_only_on_limits_that_base_keeps(fields, verdict, words):
    comparison = comparison_of(loaded(**{"head_slowness": 3} | fields))
    assert [row.verdict for row in comparison.loads] == [verdict]
    assert comparison.status == ("failed" if verdict == "failed" else "passed")
    assert words in headline(comparison)


def test_one_bad_session_is_no_proof():
    record = loaded(limits=GAP)
    sessions = (loaded(head_slowness=3).sessions[0], *record.sessions[1:])
    [row] = comparison_of(replace(record, sessions=sessions)).loads
    assert (row.head.within_limits < 0.9, row.verdict) == (True, "unclear")


def test_a_load_takes_no_part_in_the_speedups():
    plain = model_record({"chat": [1.0, 1.01] * 3, "long": [1.0, 0.99] * 3}, alternates=True)
    load = loaded(head_slowness=3)
    pairs = zip(plain.sessions, load.sessions, strict=True)
    sessions = tuple(replace(session, loads=other.loads) for session, other in pairs)
    both = replace(plain, load=load.load, sessions=sessions)
    with_load = comparison_of(both)
    without = comparison_of(plain)
    assert (with_load.results, with_load.overall) == (without.results, without.overall)
    assert (with_load.status, with_load.loads[0].latencies[0].ci95[0] > 1) == ("passed", True)


@pytest.fixture(scope="module")
def curve():
    rates = (0.1, 0.3, 0.7, 2.0)
    return comparison_of(loaded(rates=rates, requests=40, head_slowness=2, limits=LoadLimits()))


def test_several_rates_give_the_highest_that_each_side_sustains(curve):
    assert [(each.base, each.head) for each in curve.sustained] == [(0.7, 0.3)]
    overloaded = curve.loads[-1]
    served = (overloaded.base.served_rate, overloaded.head.served_rate)
    assert served == pytest.approx((1, 0.5), rel=0.08)


def test_a_rate_is_sustained_only_within_the_limits():
    comparison = comparison_of(loaded(rates=(0.1, 0.3), head_slowness=2, limits=GAP))
    assert [(each.base, each.head) for each in comparison.sustained] == [(0.3, None)]


def test_each_form_of_the_report_has_the_load(curve, capsys):
    show_comparison(Terminal(), curve)
    for text in (capsys.readouterr().out, markdown(curve), page(curve)):
        for words in ("Under load", "first token, p95", "by HEAD, 0.3 requests", "It had 6"):
            assert words in text
        assert "Nothing was timed" not in text
    rendered = MarkdownIt().enable("table").render(markdown(curve))
    assert ("<th>Served/s</th>" in rendered, "<th>Latency</th>" in rendered) == (True, True)


@pytest.mark.parametrize("width", [390, 1280])
def test_the_page_has_the_curves_and_hides_nothing(curve, browser, width):
    tab = browser.new_page(offline=True, viewport={"width": width, "height": 800})
    tab.set_content(page(curve))
    assert tab.locator("figure").count() == 4
    hidden = "tables => tables.map(each => each.scrollWidth - each.clientWidth)"
    assert set(tab.locator(".wide").evaluate_all(hidden)) == {0}
    assert tab.evaluate((ROOT / "tests/support/layout_faults.js").read_text()) == []
    tab.close()


def test_a_load_that_could_not_run_is_incomplete():
    record = loaded()
    load = replace(record.load, skipped="HEAD cannot")
    comparison = comparison_of(replace(record, load=load, sessions=()))
    assert headline(comparison) == "Incomplete: the load that was asked for could not run."
    assert "Skipped: `HEAD cannot`" in markdown(comparison)


def first_run(report):
    return report["models"][0]["sessions"][0]["loads"][0]


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (lambda report: report["loads"][0].update(verdict="passed"), "verdict"),
        (lambda report: report["models"][0]["load"].update(rates=[0.6]), "other rates"),
        (lambda report: report["models"][0].update(load=None), "other rates"),
        (lambda report: report["models"][0]["checks"].pop(0), "was not checked"),
        (lambda report: first_run(report)["candidate"]["first_token_seconds"].pop(), "every"),
        (lambda report: [s.update(loads=[]) for s in report["models"][0]["sessions"][1:]], "two"),
    ],
)
def test_an_edited_load_does_not_validate(edit, fault):
    content = encode_checked(comparison_of(loaded(head_slowness=3, limits=GAP)))
    assert validate_comparison(content).comparison is not None
    report = json.loads(content)
    edit(report)
    findings, comparison = validate_comparison(json.dumps(report).encode())
    assert (comparison, fault in str(findings)) == (None, True)


@pytest.mark.parametrize(("step", "reply"), [(0.001, 64), (0.015, 32), (5, 4)])
def test_requests_are_as_long_as_the_time_allows(step, reply):
    pace = SidePace({48: 4 * step}, step_seconds=step)
    assert sizing.longest_within(20, pace, context=2048).reply == reply


@pytest.mark.parametrize("rates", [(0.5,), (0.4, 0.8, 3.0)])
def test_sessions_under_load_fill_the_time_and_keep_within_it(rates):
    stop = StopRule(precision=0.01, seconds=1200)
    pacing = LoadPacing.estimated(rates, capacities=[1, 0.5])
    sessions = []
    seconds_left = stop.seconds

    def outlook():
        wanted = pacing.after(sessions).wanted_seconds(stop)
        times = {"seconds_left": seconds_left, "overhead_seconds": 2, "wanted_seconds": wanted}
        return Outlook(stop=stop, done=len(sessions), **times)

    chance = random.Random(0)
    while not stop.reason_to_stop(
        sessions, [], has_time=outlook().sessions_left > 0, load_goes_on=True
    ):
        requests = pacing.after(sessions).requests_within(outlook().timed_seconds, stop)
        world = QueueWorld(rates=rates, sessions=1, requests=requests, head_slowness=2)
        sessions += world.record(chance).sessions
        seconds_left -= sessions[-1].timed_seconds + 2
    assert -0.02 < seconds_left / stop.seconds < 0.1


def test_no_precision_stops_a_load_but_a_full_report_does():
    sessions = model_record({"chat": [1.0] * 6}).sessions
    stop = StopRule(precision=0.01, seconds=300)
    assert stop.reason_to_stop(sessions, ["chat"], has_time=True, load_goes_on=True) is None
    assert stop.reason_to_stop(sessions, [], has_time=True) == "count"
    full = loaded(sessions=34, requests=256).sessions
    assert [sizing.has_enough(full[:count]) for count in (30, 32, 33)] == [False, True, False]


@pytest.mark.parametrize(("slowness", "finding"), [(1, "good"), (3, "bad")])
def test_a_bisection_puts_each_commit_under_the_load_that_failed(slowness, finding):
    comparison = comparison_of(loaded(rates=(0.2, 0.5), head_slowness=3, limits=GAP))
    work = Work([], (), StopRule(sessions=4), quick=False, load=LoadWork(limits=GAP))
    symptom = bisection.symptom_of(comparison, work)
    lengths = Lengths(prompt=16, reply=11)
    assert symptom.work.load == LoadWork(rates=[0.2], limits=GAP, lengths=lengths)
    record = loaded(rates=(0.2,), head_slowness=slowness, limits=GAP)
    assert bisection.try_commit(COMMIT, symptom, lambda commit, work: record).finding == finding


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--rate 2", "Add --scenario load"),
        ("--scenario load --rate 0", "from 0.05 to 1000"),
        ("--scenario load --rate 1 2 3 4 5 6 7 8 9", "up to 8 rates"),
        ("--scenario load --max-first-token 2,000", "such as 2000"),
    ],
)
def test_a_mistaken_load_is_refused(flags, words):
    result = referee("compare", "--model", "mini:llama", *flags.split(), expect=2)
    assert words in " ".join(result.stderr.split())
