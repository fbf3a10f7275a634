import re
import xml.etree.ElementTree as ET
from types import SimpleNamespace

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from mlx_referee.compare.report import MAX_MARKDOWN, markdown
from mlx_referee.compare.report_folder import write_report
from mlx_referee.formats.comparison import Bisection, ComparedSide, Imported, Suspect, Trouble
from support.challenges import ROOT
from support.comparing import COMMIT, comparison_of, model_record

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
    page = browser.new_page(offline=True, viewport={"width": width, "height": 800})
    events = []
    for kind in ("console", "dialog", "request"):
        page.on(kind, lambda event: events.append(event))
    page.goto((tmp_path / "compare.html").as_uri())
    assert len(events) == 1
    assert (page.locator("script, a").count(), page.locator("svg circle").count()) == (0, 6)
    assert HOSTILE in page.locator("h2").first.inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.close()


@pytest.mark.parametrize("width", [390, 1280])
@pytest.mark.parametrize("name", ["compare.html", "sweep.svg"])
def test_the_plot_puts_a_slowdown_below_the_line_of_equal_speed(browser, tmp_path, name, width):
    longest_first = dict(reversed(SWEEP.items()))
    write_report(comparison_of(model_record(longest_first, sweep=LENGTHS)), tmp_path)
    page = browser.new_page(offline=True, viewport={"width": width, "height": 800})
    page.goto((tmp_path / name).as_uri())
    short, long = [centre(dot) for dot in page.locator("circle").all()[:2]]
    equal_speed = centre(page.locator(".line.muted polyline").first)
    assert short.x < long.x
    assert long.y > equal_speed.y == pytest.approx(short.y, abs=1)
    assert page.evaluate(LAYOUT_FAULTS) == []
    page.close()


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
