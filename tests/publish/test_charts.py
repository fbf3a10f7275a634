"""The one chart: its axes, its series, and how Chromium shows it in a page and as a file."""

import math
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_referee.contest.commands.calibration_plot import calibration_svg
from mlx_referee.publish.charts.axes import (
    Axis,
    count_axis,
    linear_axis,
    log_axis,
    size_axis,
    time_axis,
)
from mlx_referee.publish.charts.drawing import Chart, ChartRow, html_figure, svg_file
from mlx_referee.publish.charts.series import (
    Axes,
    Band,
    Bars,
    Dots,
    Extent,
    Intervals,
    Labels,
    Level,
    Line,
    Point,
    StepLine,
)
from mlx_referee.storage.templates import render
from support.challenges import ROOT

LAYOUT_FAULTS = (ROOT / "tests/support/layout_faults.js").read_text()
CUT_OFF = """() => [...document.querySelectorAll("text")].filter(e => {
  const text = e.getBoundingClientRect(), paper = document.querySelector(".paper").getBoundingClientRect();
  return text.left < paper.left || text.right > paper.right || text.top < paper.top || text.bottom > paper.bottom;
}).map(e => e.textContent)"""
MARKUP = '"></title></svg><script>alert(1)</script>'
TEN_BY_TEN = Axes(Axis(0, 10, ticks=()), Axis(0, 10, ticks=()))


def labels(axis):
    return [tick.label for tick in axis.ticks]


def positions(series):
    return [list(mark.positions) for mark in series.marks(TEN_BY_TEN)]


def assert_spans(axis, values):
    assert axis.low <= min(values) <= max(values) <= axis.high
    assert all(axis.low <= tick.value <= axis.high for tick in axis.ticks)
    assert 2 <= len(set(labels(axis))) == len(axis.ticks) <= 8


@pytest.mark.parametrize(
    "values", [[0], [1, 1], [0, 1e-12], [1e-9, 1e18], [1.239, 1.263], [-3], [-2, 0.5]]
)
def test_a_linear_axis_spans_any_values_with_a_few_distinct_labels(values):
    assert_spans(linear_axis(values), values)


@given(st.lists(st.floats(1e-9, 1e18), min_size=1, max_size=3))
def test_a_logarithmic_axis_spans_any_values_with_a_few_distinct_labels(values):
    assert_spans(log_axis(values), values)


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        (linear_axis([1.04, 1.31], unit="×"), "1.0× 1.1× 1.2× 1.3× 1.4×"),
        (linear_axis([-1.3, 1.3], unit="%", signed=True), "-2% -1% 0% +1% +2%"),
        (log_axis([0.79, 1.33]), "0.8 0.9 1.0 1.1 1.2 1.3"),
        (log_axis([0.09, 2.2]), "0.1 0.2 0.5 1 2"),
        (log_axis([0.001, 0.3]), "0.001 0.003 0.01 0.03 0.1 0.3"),
        (log_axis([1, 20_000]), "1 10 100 1,000 10,000"),
        (size_axis([2048, 128, 512]), "128 512 2,048"),
        (count_axis(12), "2 4 6 8 10 12"),
        (time_axis(3600, 4 * 3600), "01:00 02:00 03:00 04:00"),
    ],
)
def test_ticks_are_round(axis, expected):
    assert labels(axis) == expected.split()


def test_a_logarithmic_axis_gives_each_doubling_the_same_length_and_survives_a_zero():
    axis = log_axis([1, 8])
    lengths = [axis.percent(high) - axis.percent(low) for low, high in pairwise([1, 2, 4, 8])]
    assert lengths == pytest.approx([lengths[0]] * 3, abs=0.02)
    assert log_axis([0, 1]).percent(0) == 0


def test_of_sizes_that_are_too_close_to_label_the_larger_keeps_its_label():
    assert labels(size_axis([64, 4000, 4096])) == ["64", "4,096"]


def test_steps_bands_and_levels_go_on_to_the_end_of_the_axis():
    steps = StepLine([Point(0, 1), Point(4, 3)])
    assert positions(steps) == [[(0, 90), (40, 90), (40, 70), (100, 70)]]
    band = Band([Extent(0, low=1, high=2), Extent(4, low=3, high=5)])
    assert positions(band) == [[(0, 80), (40, 90)], [(40, 50), (100, 70)]]
    assert positions(Level(2)) == [[(0, 80), (100, 80)]]


def test_an_interval_that_is_longer_than_the_axis_stops_at_its_ends():
    assert positions(Intervals([Extent(5, low=-99, high=99)])) == [[(50, 100), (50, 0)]]


def test_a_label_is_shortened_and_one_that_would_overlap_is_left_out():
    series = Labels([Point(1, 5, "W" * 99), Point(9, 5.5, "overlaps"), Point(1, 7, "clear")])
    assert [mark.text for mark in series.marks(TEN_BY_TEN)] == ["W" * 15 + "…", "clear"]


@pytest.fixture(scope="module")
def visit(browser, tmp_path_factory):
    page = browser.new_page(offline=True)
    folder = tmp_path_factory.mktemp("charts")

    def visit(name, text, width=390, scheme="light"):
        (folder / name).write_text(text)
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        page.goto((folder / name).as_uri())
        return page

    yield visit
    page.close()


def drawn(name, words):
    """Draw every kind of series, with `words` wherever a chart takes text."""
    points = [Point(1, 1, words), Point(3, 2, words)]
    extents = [Extent(1, low=0.5, high=1.5)]
    series = [
        *(kind(points) for kind in (Bars, Line, StepLine, Labels)),
        *(kind(extents) for kind in (Band, Intervals)),
        Dots(points, name=words),
    ]
    chart = Chart(
        title=words,
        summary=words,
        x=count_axis(3),
        x_title=words,
        y=linear_axis([0, 2]),
        series=series,
    )
    if name.endswith(".svg"):
        return svg_file(words, [ChartRow([chart], heading=words)])
    style = render("charts/style.css", {})
    return f'<!doctype html><meta charset="utf-8"><style>{style}</style>{html_figure(chart)}'


@pytest.mark.parametrize("name", ["chart.html", "chart.svg"])
def test_a_strangers_text_stays_text(visit, name):
    page = visit(name, drawn(name, MARKUP))
    assert page.locator("script, parsererror").count() == 0
    assert page.locator("circle").all_text_contents() == [MARKUP, MARKUP]


@pytest.mark.parametrize("name", ["chart.html", "chart.svg"])
def test_text_is_dark_in_a_light_scheme_and_light_in_a_dark_one(visit, name):
    for scheme in ("light", "dark"):
        label = visit(name, drawn(name, "Words"), scheme=scheme).locator("text.y").first
        red = label.evaluate("e => Number(getComputedStyle(e).fill.match(/\\d+/)[0])")
        assert (red > 128) == (scheme == "dark")


def test_a_figure_fills_a_phone_or_a_desktop_with_text_of_one_size(visit):
    heights = set()
    for width in (390, 1280):
        page = visit("chart.html", drawn("chart.html", "Words"), width)
        assert page.evaluate(LAYOUT_FAULTS) == []
        assert page.get_by_role("img", name="Words").bounding_box()["width"] > width - 100
        heights.add(round(page.locator("text.y").first.bounding_box()["height"]))
    assert len(heights) == 1


@pytest.mark.parametrize(("planned", "most"), [(4, 12), (8, 20), (24, 48), (8, 200)])
def test_no_text_of_a_calibration_plot_overlaps_or_is_cut_off(visit, planned, most):
    curve = [(count, 0.04 / math.sqrt(count), 5 * count) for count in range(4, most + 1, 2)]
    plot = calibration_svg([1.004, 0.991, 1.012, 1], curve, planned, precision=0.01)
    page = visit("calibration.svg", plot, width=1280)
    assert page.evaluate(LAYOUT_FAULTS) == []
    assert page.evaluate(CUT_OFF) == []
    assert page.locator(".labels text").all_text_contents() == ["wanted", "planned"]
