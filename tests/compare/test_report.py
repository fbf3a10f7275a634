import re
import xml.etree.ElementTree as ET
from types import SimpleNamespace

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from mlx_referee.cli.compare_display import show_comparison
from mlx_referee.cli.terminal import Terminal
from mlx_referee.compare.report import MAX_MARKDOWN, markdown, page
from mlx_referee.compare.report_folder import write_report
from mlx_referee.formats.comparison import (
    Bisection,
    CheckFinding,
    ComparedSide,
    Imported,
    Suspect,
    Trouble,
)
from support.challenges import ROOT
from support.comparing import COMMIT, comparison_of, model_record, with_costs

HOSTILE = "`` | @everyone <script>alert(1)</script> [x](//a.example) ``` </svg>"
LAYOUT_FAULTS = (ROOT / "tests/support/layout_faults.js").read_text()
SWEEP = {"prompt-64": [0.99, 1.01, 1.0], "prompt-4096": [0.49, 0.51, 0.5]}
LENGTHS = {"prompt-64": 64, "prompt-4096": 4096}


@pytest.fixture
def hostile():
    lines = f"{HOSTILE}\n```\n# {HOSTILE}"
    record = replace(
        model_record(SWEEP, lines, sweep=LENGTHS),
        imports=(Imported(side="candidate", module=HOSTILE, version=HOSTILE, own=True),),
        trouble=Trouble(side="candidate", stage="run", detail=lines),
    )
    suspects = (Suspect(commit=COMMIT, subject=lines),)
    return comparison_of(
        record,
        head=ComparedSide(given=lines, commit=None, engine=lines),
        command=lines,
        bisection=Bisection(model=lines, fault="slower", commits=2, steps=(), suspects=suspects),
    )


def test_a_strangers_text_is_only_ever_code_in_markdown(hostile):
    html = MarkdownIt("commonmark").enable("table").render(markdown(hostile))
    assert html.count("@everyone") > 5
    assert "everyone" not in re.sub(r"(?s)<code.*?</code>", "", html)
    assert html.count("<tr>") == 10


@pytest.mark.parametrize("width", [375, 1200])
def test_the_page_stands_alone_and_runs_nothing(hostile, browser, tmp_path, width):
    write_report(hostile, tmp_path)
    tab = browser.new_page(offline=True, viewport={"width": width, "height": 800})
    events = []
    for kind in ("console", "dialog", "request"):
        tab.on(kind, lambda event: events.append(event))
    tab.goto((tmp_path / "compare.html").as_uri())
    assert len(events) == 1
    assert (tab.locator("script, a").count(), tab.locator("svg circle").count()) == (0, 6)
    assert HOSTILE in tab.locator("h2").first.inner_text()
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    tab.close()


@pytest.mark.parametrize("width", [390, 1280])
@pytest.mark.parametrize("name", ["compare.html", "sweep.svg"])
def test_the_plot_puts_a_slowdown_below_the_line_of_equal_speed(browser, tmp_path, name, width):
    longest_first = dict(reversed(SWEEP.items()))
    write_report(comparison_of(model_record(longest_first, sweep=LENGTHS)), tmp_path)
    tab = browser.new_page(offline=True, viewport={"width": width, "height": 800})
    tab.goto((tmp_path / name).as_uri())
    short, long = [centre(dot) for dot in tab.locator("circle").all()[:2]]
    equal_speed = centre(tab.locator(".line.muted polyline").first)
    assert short.x < long.x
    assert long.y > equal_speed.y == pytest.approx(short.y, abs=1)
    assert tab.evaluate(LAYOUT_FAULTS) == []
    tab.close()


def centre(element):
    box = element.bounding_box()
    return SimpleNamespace(x=box["x"] + box["width"] / 2, y=box["y"] + box["height"] / 2)


def test_a_report_with_no_sweep_leaves_no_plot_of_an_earlier_one(hostile, tmp_path):
    write_report(hostile, tmp_path)
    assert ET.parse(tmp_path / "sweep.svg").getroot().tag.endswith("svg")
    write_report(comparison_of(model_record(SWEEP)), tmp_path)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".html", ".json", ".md"]


def test_the_largest_report_still_fits_in_a_comment():
    trouble = Trouble(side="candidate", stage="run", detail="x" * 6000)
    models = [replace(model_record(SWEEP, str(n)), trouble=trouble) for n in range(16)]
    text = markdown(comparison_of(*models))
    assert (len(text) < MAX_MARKDOWN, "too long to show here" in text) == (True, True)


COMMAND = "referee compare main HEAD --model owner/model --seed 7"


@pytest.fixture
def crowded():
    """It has the longest words of each column."""
    speedups = {
        "chat": [0.5, 2.1, 0.4, 1.9],
        "prompt-131072": [0.499, 0.501, 0.5, 0.5],
        "n" * 64: [12.1, 12.3, 12.2, 12.4],
    }
    ran_on = ("HuggingFaceTB/SmolLM2-135M-Instruct in bfloat16", "the miniature in float32")
    finding = CheckFinding(check="quantised-cache", verdict="changed", cases=1, ran_on=ran_on)
    record = model_record(speedups, findings=(finding,), stopped_by="count", seconds=100.0)
    record = with_costs(record, load_seconds=[11, 12, 13, 14], first_request=[1, 1.1, 0.9, 1])
    return comparison_of(record, accept_change=True, command=COMMAND)


@pytest.fixture
def printed(capsys, monkeypatch):
    def printed(comparison, lines=24):
        monkeypatch.setenv("COLUMNS", "200")
        monkeypatch.setenv("LINES", str(lines))
        show_comparison(Terminal(), comparison)
        return capsys.readouterr().out

    return printed


def test_each_form_leads_with_the_verdict_and_the_limit_and_gives_the_command(crowded, printed):
    in_order = ["Failed: HEAD is slower.", "The limit is 1%:", "BASE:", "owner/model", "Findings"]
    in_order += ["Speed", "Stopped at", "Costs", "Checks", COMMAND]
    for text in (printed(crowded), markdown(crowded), page(crowded)):
        places = [text.index(words) for words in in_order]
        assert places == sorted(places)
        assert not re.search(r"unclear|[0-9]e[+-][0-9]", text)


def test_the_terminals_tables_fit_in_80_columns_with_nothing_cut(crowded, printed):
    lines = [line for line in printed(crowded).splitlines() if line.startswith(("│", "╭"))]
    assert max(map(len, lines)) == 80
    assert "…" not in "".join(lines)


@pytest.mark.parametrize(("lines", "times"), [(24, 2), (200, 1)])
def test_the_verdict_is_repeated_only_if_it_has_scrolled_away(crowded, printed, lines, times):
    text = printed(crowded, lines)
    assert text.count("Failed: HEAD is slower.") == times
    assert text.splitlines()[-1].startswith("Failed") is (times == 2)


@pytest.mark.parametrize("width", [390, 1280])
def test_the_page_hides_no_column(crowded, browser, width):
    tab = browser.new_page(offline=True, viewport={"width": width, "height": 800})
    tab.set_content(page(crowded))
    same_model = tab.get_by_role("columnheader", name="Same model").bounding_box()
    assert same_model["x"] + same_model["width"] <= width
    hidden = "tables => tables.map(each => each.scrollWidth - each.clientWidth)"
    assert tab.locator(".wide").evaluate_all(hidden) == [0, 0, 0, 0]
    assert tab.evaluate(LAYOUT_FAULTS) == []
    tab.close()
