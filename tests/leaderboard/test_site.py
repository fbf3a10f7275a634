"""The site in real Chromium, opened from the disk."""

import shutil
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from playwright.sync_api import sync_playwright

from mlx_referee.contest.jobs.folder import RunFolder
from mlx_referee.errors import Code
from mlx_referee.formats import records as r
from mlx_referee.formats.board import Origin
from mlx_referee.formats.documents import encode
from mlx_referee.formats.timings import Token, Trace
from mlx_referee.leaderboard.backends import BoardFolder, claim
from mlx_referee.leaderboard.ledger import replay
from mlx_referee.leaderboard.site.charts import value_axis
from mlx_referee.leaderboard.site.pages import Site, write_run_page
from support.board import SEASON, Contest, Log
from support.challenges import need, referee
from support.records import CHALLENGE, run_with

pytestmark = pytest.mark.xdist_group("site")
MARKUP = '"><img src=x onerror=alert(1)></bdi></title><script>alert(1)</script>'
NAMES = [MARKUP, "<< 7 * 7 >>{{ 7 * 7 }}", "W" * 100, "../../index", "a" + "\u0301" * 99]
CONTRAST = """() => {
  const light = colour => {
    const [r, g, b] = colour.match(/[\\d.]+/g).map(v => v / 255)
      .map(v => v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = e => {
    const colour = getComputedStyle(e).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(e.parentElement) : colour;
  };
  const ratios = [...document.body.querySelectorAll("*:not(title)")]
    .filter(e => [...e.childNodes].some(n => n.nodeType === 3 && n.data.trim()))
    .map(e => light(getComputedStyle(e)[e.tagName === "text" ? "fill" : "color"]) / light(behind(e)));
  return [Math.min(...ratios.map(r => Math.max(r, 1 / r))), light(behind(document.body))];
}"""


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    need(found, "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found)


@pytest.fixture
def visit(browser):
    """No page may log an error, open a dialog, or ask for anything but a local file."""
    context, trouble = browser.new_context(offline=True), []
    context.set_default_timeout(120_000)
    page = context.new_page()
    page.on("console", lambda message: trouble.append(message.text))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("requestfailed", lambda request: trouble.append(request.url))

    def visit(path, width=1200, scheme="light"):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        page.goto(path.as_uri())
        return page

    yield visit
    context.close()
    assert trouble == []


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """An old season of 120 entries, then one with hostile text wherever a stranger can put it."""
    old = replace(SEASON, runner="old")
    log, root = Log(), tmp_path_factory.mktemp("site")
    for number in range(120):
        log.run(f"{number}", 1 + number / 100, conditions=old)
    log.defaults = {"season": MARKUP[:60], "conditions": replace(SEASON, runner=MARKUP)}
    holder = log.record("held", 1.3)
    hostile = [
        log.run(
            name,
            1.29 - n / 10,
            origin=Origin(author=name, title=name * 2, run_url="https://a.example/'\"><b>"),
        )
        for n, name in enumerate(NAMES)
    ]
    log.run("reversed", 0.5, origin=Origin(author="abc\u202edef"))
    log.run("challenger", 1.4)
    log.run("challenger", 1.001, rival="held")
    log.rule("excuse", log.lost("lost"), MARKUP, MARKUP)
    failed = log.run("failed", fault=Code.CRASHED, started="9999-99-99T99:99:99Z")
    log.revise(failed, failure=r.Failure(code=Code.CRASHED, job="benchmark", detail=MARKUP * 9))

    contest, folder = Contest.at(root / "contest"), BoardFolder(root / "board", "contest")
    claim(folder.root, "the board")
    (folder.site / "log").mkdir(parents=True)
    for number, event in enumerate(log):
        (folder.site / f"log/{number:06}-{event.SCHEMA[6:]}.json").write_bytes(encode(event))
    referee("board", "build", contest.path, "--data", folder.root, expect=0)
    runs = [folder.site / f"runs/{run}.html" for run in replay(log).current.listings]
    tables = [folder.site / name for name in ("index.html", "season-2-runs.html")]
    return SimpleNamespace(
        root=folder.site, holder=holder, hostile=hostile, pages=[*tables, *runs], failed=failed
    )


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def test_the_ranking_shows_shared_ranks_intervals_and_the_record_over_time(site, visit):
    page = visit(site.root / "index.html")
    assert texts(page, "td.rank") == ["=1", "=1", "=1", "4", "5", "6", "7", "8"]
    assert texts(page, "td.score")[:2] == ["1.300× 1.290 to 1.310", "1.400× 1.390 to 1.410"]
    assert texts(page, "tbody .tag") == ["Record", "Not confirmed"]
    dots = [dot.bounding_box()["x"] for dot in page.locator("td.interval circle").all()]
    assert dots[1] > dots[0] > dots[2] > dots[-1]
    assert page.get_by_role("img", name="The record over time. It was 1.000, then 1.300.").count()


def test_hostile_text_stays_text(site, visit):
    for path in site.pages:
        page = visit(path)
        assert page.locator("script, img, [onerror]").count() == 0, path
        assert MARKUP[:60] in page.locator("header").text_content()
    assert texts(visit(site.root / "index.html"), "tbody a")[2:] == [*NAMES, "abc?def"]
    assert texts(visit(site.root / f"runs/{site.failed}.html"), "pre") == [MARKUP * 9]


def test_no_page_is_wider_than_a_phone(site, visit):
    for path in [*site.pages, site.root / "season-1-2.html", site.root.parent / "index.html"]:
        assert visit(path, 320).evaluate("document.documentElement.scrollWidth") == 320, path


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(site, visit, scheme):
    for path in site.pages[:3]:
        contrast, lightness = visit(path, scheme=scheme).evaluate(CONTRAST)
        assert (contrast >= 4.5, lightness > 0.5) == (True, scheme == "light"), (path, contrast)


def test_the_keyboard_reaches_a_runs_gates_sessions_and_provenance(site, visit):
    page = visit(site.root / "index.html")
    for key in ("Tab", "Enter", "Tab"):  # the skip link, and then the holder
        page.keyboard.press(key)
    assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
    page.keyboard.press("Enter")
    page.wait_for_url(f"**/runs/{site.holder}.html")
    assert "Correctness" in texts(page, ".gates th")
    paired = page.get_by_role("img", name="Decode, tokens a second. The candidate was the faster")
    assert paired.locator("circle").count() == 16
    assert {"Submission", "Baseline", "Machine", "Sandbox"} <= set(texts(page, "dt"))


def test_an_old_season_stays_readable_page_by_page(site, visit):
    page = visit(site.root.parent / "index.html")
    for link in ("contest", "Season 1", "Next"):
        page.get_by_role("link", name=link, exact=True).click()
    page.wait_for_url("**/season-1-2.html")
    assert (texts(page, "h1 .tag"), len(texts(page, "td.rank"))) == (["Past season"], 20)


def test_every_link_within_the_site_leads_somewhere(site, visit):
    for path in [*site.root.glob("*.html"), site.pages[2]]:
        for link in visit(path).evaluate("[...document.links].map(a => a.getAttribute('href'))"):
            assert link == "#main" or (path.parent / link).is_file(), (path, link)


def test_the_badge_is_an_image_of_the_record(site, visit):
    assert texts(visit(site.root / "badge.svg"), "text") == ["contest record", "1.300×"]


def test_the_draft_track_has_its_own_scale_and_plot(visit, tmp_path):
    log = Log("draft")
    run = log.record("a", 0.375)
    log.run("b", 0.5, hold="awaiting_review")
    challenge = replace(CHALLENGE, track="draft")
    BoardFolder(tmp_path, "test").write_site(Site(challenge, replay(log)).files())
    assert texts(visit(tmp_path / "test/index.html"), "td.score") == ["0.375 0.365 to 0.385"]
    page = visit(tmp_path / f"test/runs/{run}.html")
    assert {"Tau", "Review"} <= set(texts(page, ".gates th"))
    bars = page.get_by_role("img", name="Acceptance")
    assert texts(bars, "rect") == ["70.0%", "40.0%", "25.0%", "15.0%"]


def traced(run):
    request = run.requests[0]
    gap = request.decode_seconds / (request.output_tokens - 1)
    tokens = [Token(index=n, id=0, seconds=1 + n * gap) for n in range(request.output_tokens)]
    trace = Trace(case="ferry", output_sha256="0" * 64, chunks=(), tokens=tuple(tokens))
    return replace(run, requests=(replace(request, trace=trace), *run.requests[1:]))


def test_a_local_runs_page_is_one_file_with_each_tokens_latency(visit, tmp_path):
    _, records = run_with([(2, 1), (2, 1.01), (2, 0.99)])
    sessions = [
        replace(s, baseline=traced(s.baseline), candidate=traced(s.candidate))
        for s in records.sessions
    ]
    folder = RunFolder(tmp_path / "run")
    folder.checkpoint(*filter(None, records.jobs.values()), *sessions)
    write_run_page(folder.public, tmp_path / "alone/run.html")
    page = visit(tmp_path / "alone/run.html", 320, "dark")
    assert "unofficial" in page.locator(".lede").first.text_content()
    chart = page.get_by_role("img", name="baseline's median is 100. The candidate's median is 50.")
    assert len(chart.locator("polyline.candidate").get_attribute("points").split()) == 127
    assert page.evaluate(CONTRAST)[1] < 0.5


@pytest.mark.parametrize("values", [[0], [1, 1], [0, 1e-12], [1e-9, 1e18], [1.239, 1.263]])
def test_an_axis_spans_any_values_with_a_few_distinct_labels(values):
    axis = value_axis(values)
    assert all(0 <= axis.at(value) <= 100 for value in values)
    assert 2 <= len({tick.label for tick in axis.ticks}) == len(axis.ticks) <= 8
