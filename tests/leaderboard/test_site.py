"""The site in real Chromium, opened from the disk."""

import subprocess
import sys
from datetime import datetime
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from mlx_referee.contest.jobs.folder import RunFolder
from mlx_referee.contest.tracks import track_of
from mlx_referee.errors import Code
from mlx_referee.formats import records as r
from mlx_referee.formats.board import Fact, Origin
from mlx_referee.formats.challenge import read_challenge
from mlx_referee.formats.documents import document_digest, encode
from mlx_referee.formats.score import Row
from mlx_referee.formats.timings import TokenTiming, Trace
from mlx_referee.leaderboard.backends import BoardFolder, claim
from mlx_referee.leaderboard.ledger import replay
from mlx_referee.leaderboard.site.charts import record_chart
from mlx_referee.leaderboard.site.pages import Site, directory_page, write_run_page
from mlx_referee.leaderboard.site.repository import ContestRepository
from mlx_referee.leaderboard.standings import PARITY
from mlx_referee.publish.charts.series import Dots, StepLine
from support.board import SEASON, Contest, Log, at, sha
from support.challenges import ROOT, referee
from support.records import CHALLENGE, DIGESTS, MACHINE, run_with

pytestmark = pytest.mark.xdist_group("site")
MARKUP = '"><img src=x onerror=alert(1)></bdi></title><script>alert(1)</script>'
NAMES = [MARKUP, "<< 7 * 7 >>{{ 7 * 7 }}", "W" * 100, "../../index", "a" + "\u0301" * 99]
LAYOUT_FAULTS = (ROOT / "tests/support/layout_faults.js").read_text()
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
LABELS_ON_THE_LINE = """() => {
  const line = document.querySelector(".line polyline");
  const corners = [...line.points].map(point => point.matrixTransform(line.getScreenCTM()));
  return [...document.querySelectorAll(".labels text")].filter(label => {
    const box = label.getBoundingClientRect();
    return corners.slice(1).some((end, n) =>
      Math.min(corners[n].x, end.x) <= box.right && Math.max(corners[n].x, end.x) >= box.left &&
      Math.min(corners[n].y, end.y) <= box.bottom && Math.max(corners[n].y, end.y) >= box.top);
  }).map(label => label.textContent);
}"""


@pytest.fixture(scope="module")
def tab(browser):
    """One for all tests, since each new one starts a renderer. It notes any trouble."""
    context, trouble = browser.new_context(offline=True), []
    context.set_default_timeout(120_000)
    page = context.new_page()
    page.on("console", lambda message: trouble.append(message.text))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("requestfailed", lambda request: trouble.append(request.url))
    return page, trouble


@pytest.fixture
def visit(tab):
    """No page may log an error, open a dialog, or ask for anything but a local file."""
    page, trouble = tab
    trouble.clear()

    def visit(path, width=1200, scheme="light"):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        page.goto(path.as_uri())
        return page

    yield visit
    page.goto("about:blank")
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
    assert texts(page, ".ranks td.score")[:2] == ["1.400× 1.390 to 1.410", "1.300× 1.290 to 1.310"]
    assert texts(page, ".ranks .tag") == ["Not confirmed", "Record"]
    assert texts(page, ".remark") == [
        "A second run did not agree",
        "Within the noise of the record",
    ]
    dots = [dot.bounding_box()["x"] for dot in page.locator("td.interval circle").all()]
    assert dots[0] > dots[1] > dots[2] > dots[-1]
    assert page.get_by_role("img", name="The record over time. It was 1.000, then 1.300.").count()


def test_hostile_text_stays_text(site, visit):
    for path in site.pages:
        page = visit(path)
        assert page.locator("script, img, [onerror]").count() == 0, path
        assert MARKUP[:60] in page.locator("header").text_content()
    assert texts(visit(site.root / "index.html"), ".ranks .author")[2:] == [*NAMES, "abc?def"]
    assert texts(visit(site.root / f"runs/{site.failed}.html"), "pre") == [MARKUP * 9]


def test_on_a_phone_nothing_is_too_wide_cut_hidden_or_overlapping(site, visit):
    for path in [*site.pages, site.root / "season-1-2.html", site.root.parent / "index.html"]:
        assert visit(path, 320).evaluate(LAYOUT_FAULTS) == [], path


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(site, visit, scheme):
    for path in site.pages[:3]:
        contrast, lightness = visit(path, scheme=scheme).evaluate(CONTRAST)
        assert (contrast >= 4.5, lightness > 0.5) == (True, scheme == "light"), (path, contrast)


def test_the_keyboard_reaches_a_runs_gates_sessions_and_provenance(site, visit):
    page = visit(site.root / "index.html")
    for key in ("Tab", "Enter", "Tab", "Tab"):  # the skip link, the rules, and then the holder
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
            assert link.startswith(("#", "http")) or (path.parent / link).is_file(), (path, link)


def test_the_badge_is_an_image_of_the_record(site, visit):
    assert texts(visit(site.root / "badge.svg"), "text") == ["contest record", "1.300×"]


def test_the_draft_track_has_its_own_scale_and_plot(visit, tmp_path):
    log = Log("draft")
    run = log.record("a", 0.375)
    log.run("b", 0.5, hold="awaiting_review")
    challenge = replace(CHALLENGE, track="draft")
    BoardFolder(tmp_path, "test").write_site(Site(challenge, replay(log)).files())
    assert texts(visit(tmp_path / "test/index.html"), ".ranks td.score") == ["0.375 0.365 to 0.385"]
    assert "same model" not in visit(tmp_path / "test/index.html").locator("ol").inner_text()
    page = visit(tmp_path / f"test/runs/{run}.html")
    assert texts(page, ".key li") == ["By position 70.0%; 40.0%; 25.0%; 15.0%"]
    assert {"Tau", "Review"} <= set(texts(page, ".gates th"))
    bars = page.get_by_role("img", name="Acceptance")
    assert texts(bars, "rect") == ["70.0%", "40.0%", "25.0%", "15.0%"]


REPOSITORY = "https://git.example/owner/contest"


def built(log, root, challenge=CHALLENGE):
    folder = BoardFolder(root, "test")
    repository = ContestRepository(REPOSITORY, prefix="my contest/", requirement="referee.whl")
    folder.write_site(Site(challenge, replay(log), repository).files())
    (root / "index.html").write_text(directory_page(root, folder.challenges()))
    return folder.site


def facts(model):
    return (Fact(name="Model", result=model),)


def test_the_site_says_what_the_contest_is_and_how_to_enter_even_when_empty(visit, tmp_path):
    page = visit(built(Log(), tmp_path) / "index.html")
    assert texts(page, ".about dt") == ["Model", "Lengths", "Formula", "Hardware"]
    assert "speedup^0.75" in texts(page, ".about dd")[2]
    steps = page.locator(".about ol").inner_text()
    assert "Open a pull request" in steps
    assert "It must still be the same model" in steps
    assert "Each author has 20 official runs in a season." in steps
    assert texts(page, ".about ol code") == [
        "pip install referee.whl",
        "my contest/submission",
        "referee check 'my contest'",
        "referee run 'my contest' --quick",
    ]
    assert page.get_by_role("link", name="the repository").get_attribute("href") == REPOSITORY
    assert "No runs yet" in visit(tmp_path / "index.html").locator(".card").inner_text()

    log = Log(about=facts("owner/model"))
    log.record("a", 1.3)
    assert MACHINE.processor in texts(visit(built(log, tmp_path) / "index.html"), ".about dd")[-1]
    card = visit(tmp_path / "index.html").locator(".card").inner_text()
    assert all(part in card for part in ("owner/model", "1.300×", "author-a", "1 ranked entry"))


@pytest.mark.parametrize("card", [None, b"{", b'{"lede": 1}', b'{"lede": "\xff"}'])
def test_the_top_page_still_links_a_site_without_a_readable_card(tmp_path, card):
    (tmp_path / "old").mkdir()
    if card:
        (tmp_path / "old/card.json").write_bytes(card)
    assert '<a href="old/index.html">old</a>' in directory_page(tmp_path, ["old"])


def test_a_run_is_described_by_its_own_rules_and_never_by_later_ones(visit, tmp_path):
    log = Log()
    unknown = log.run("unknown", 1.1, conditions=replace(SEASON, runner="first"))
    old = log.record("old", 1.2, conditions=replace(SEASON, runner="old"), about=facts("old/model"))
    same = log.run("same", 1.1)
    log.revise(same, digests=replace(DIGESTS, challenge=document_digest(CHALLENGE)))
    site = built(log, tmp_path)
    models = [
        texts(visit(site / f"runs/{run}.html"), ".about dd")[:1] for run in (unknown, old, same)
    ]
    assert models == [[], ["old/model"], ["owner/model (bbbbbbb)"]]
    text = visit(site / "season-2.html").locator("main").inner_text()
    assert ("old/model" in text, "owner/model" in text) == (True, False)
    assert ("Season winner" in text, "Held since" in text, "to now" in text) == (True, False, False)


def test_the_holders_are_named_listed_and_linked_as_is_a_rival(visit, tmp_path):
    log = Log()
    first, second = log.record("a", 1.25), log.record("b", 1.5, rival="a")
    tied, lost = log.run("c", 1.5), log.lost("d")
    site = built(log, tmp_path)
    page = visit(site / "index.html")
    assert texts(page, ".labels text") == ["2", "1"]
    assert texts(page, ".key a") == [f"Run {first}", f"Run {second}"]
    assert texts(page, "td.gain") == ["Gain +20.0%", "Gain +25.0%"]
    assert texts(page, "td.held") == ["2026-01-01 to now", "2026-01-01 to 2026-01-01"]
    row = page.locator(".holders tbody tr").first
    row.click(position={"x": row.bounding_box()["width"] - 20, "y": 10})  # far from its title
    page.wait_for_url(f"**/runs/{second}.html")

    page = visit(site / f"runs/{int(second) + 1}.html")
    assert texts(page, ".rival .author") == ["author-a"]
    assert page.locator(".rival a").get_attribute("href") == f"{first}.html"
    page = visit(site / f"runs/{tied}.html")
    assert texts(page, ".place b") == ["Rank =1"]
    assert "within the noise of the record" in page.locator(".why").inner_text()
    commit = visit(site / f"runs/{lost}.html").get_by_role("link", name=sha("d")[:12])
    assert commit.get_attribute("href") == f"{REPOSITORY}/commit/{sha('d')}"
    attempt = visit(site / "season-1-runs.html", 320).locator("td.attempt").first
    assert attempt.inner_text() == "Attempt 1 of 20"


def test_the_record_steps_up_at_its_confirmation_and_down_at_a_withdrawal():
    log = Log()
    log.record("a", 1.25)
    log.rule("withdraw", log.record("b", 1.5, rival="a"))
    chart = record_chart(replay(log).current, PARITY, "×")
    (line,) = (series for series in chart.series if isinstance(series, StepLine))
    (dots,) = (series for series in chart.series if isinstance(series, Dots) and not series.muted)
    _start, *steps = [(point.x, point.y) for point in line.points]
    assert steps == [(point.x, point.y) for point in dots.points]
    moments = [datetime.fromisoformat(time).timestamp() for time in (at(2), at(4), log[-1].time)]
    assert steps == list(zip(moments, (1.25, 1.5, 1.25), strict=True))


def test_a_chart_with_no_record_does_not_call_its_starting_line_one():
    log = Log()
    log.run("a", 1.25)
    chart = record_chart(replay(log).current, PARITY, "×")
    assert [series.name for series in chart.legend] == ["Ranked entry", "Starting line"]


def test_a_command_in_a_message_is_set_as_code_and_no_backtick_shows(tmp_path):
    log, contest = Log(), Contest.at(tmp_path / "contest")
    runs = {code: log.run(code, fault=code) for code in Code}
    pages = dict(Site(read_challenge(contest.path), replay(log)).files())
    assert [name for name, page in pages.items() if name.endswith(".html") and "`" in page] == []
    assert "Run <code>referee doctor</code> for" in pages[f"runs/{runs[Code.NO_SANDBOX]}.html"]


def test_a_tie_across_pages_keeps_its_sign(tmp_path):
    log = Log()
    for number in range(101):
        log.run(f"{number}", 1 + max(number, 1) / 10)
    assert '<td class="rank">=100</td>' in (built(log, tmp_path) / "season-1-2.html").read_text()


def test_thirty_rows_and_a_crowded_axis_stay_readable(visit, tmp_path, monkeypatch):
    result = "1.234× (1.200 to 1.268), 1,234.5 → 1,523.4 tok/s"
    rows = [Row(f"long-conversation-{n}, first token", result, "passed") for n in range(30)]
    monkeypatch.setattr(track_of(CHALLENGE), "summarise", lambda score: rows)
    log = Log()
    run = log.run("a", 1.2415, half=0.002)
    log.run("b", 1.2615, half=0.002)
    site = built(log, tmp_path)
    for width in (320, 850, 1200):
        for name in ("index.html", f"runs/{run}.html"):
            assert (page := visit(site / name, width)).evaluate(LAYOUT_FAULTS) == [], (name, width)
        assert page.locator(".gates tr").count() == 30


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """Three records, a waiting challenger, and a failed, a held and a withdrawn entry."""
    root = tmp_path_factory.mktemp("demo")
    subprocess.run([sys.executable, "-m", "benchmarks.board_demo", root], cwd=ROOT, check=True)
    return root / "dense"


def test_the_demo_has_sessions_a_commit_a_machine_and_one_start_time(demo, visit):
    page = visit(demo / "runs/2.html")
    shown = dict(zip(texts(page, "dt"), texts(page, "dd"), strict=True))
    assert {"Model", "Sessions", "Commit", "Machine"} <= set(shown)
    assert shown["Started"] in page.locator(".lede").first.inner_text()


def test_the_top_is_in_order_and_the_records_card_names_the_waiting_challenger(demo, visit):
    page = visit(demo / "index.html")
    assert texts(page, ".ranks td.score b")[:3] == ["1.305×", "1.264×", "1.249×"]
    assert texts(page, "td.rank")[:4] == ["pending", "=1", "=1", "=4"]
    assert "It scored 1.305×" in page.locator(".hero .waiting").inner_text()
    assert "1 failed, 1 held, 1 withdrawn" in page.locator(".unranked").inner_text()
    page.locator(".hero .waiting a").click()
    page.wait_for_url("**/runs/12.html")
    assert texts(page, ".place b") == ["Rank pending"]


@pytest.mark.parametrize("width", [320, 390, 1280])
def test_the_chart_agrees_with_the_card_and_no_label_crosses_its_line(demo, visit, width):
    page = visit(demo / "index.html", width)
    assert "Held since 2026-01-07" in page.locator(".hero").inner_text()
    assert texts(page, ".key li")[-1] == "3 Fuse the gate and up projections 1.264× from 2026-01-07"
    assert texts(page, ".labels text") == ["3", "2", "1"]
    assert page.evaluate(LABELS_ON_THE_LINE) == []
    page.locator(".dots.accent a").last.click()
    page.wait_for_url("**/runs/9.html")


def test_a_run_page_explains_itself_with_no_hover(demo, visit):
    page = visit(demo / "runs/5.html", 390)
    assert "Digests" in texts(page, "h3")
    assert texts(page, ".successor a") == ["Fuse the gate and up projections"]
    skipped = page.locator(".gates tr:has(.skipped)")
    assert texts(skipped, "small") == ["This run collected no answers."] * 2
    tooltips = set(texts(page, ".chart title"))
    shown = page.locator("main").inner_text()
    assert len(tooltips) > 8
    assert [tooltip for tooltip in tooltips if tooltip not in shown] == []


@pytest.mark.parametrize(
    ("run", "standing", "why"),
    [
        (13, "Failed", "logit_drift"),
        (14, "Held", "beyond what the challenge finds plausible"),
        (15, "Withdrawn", "It is fast only at the one length"),
    ],
)
def test_an_unranked_entry_is_found_by_its_number_and_says_why(demo, visit, run, standing, why):
    assert visit(demo / "index.html").locator(f"[href='runs/{run}.html']").count() == 0
    page = visit(demo / "season-1-runs.html", 390)
    assert page.evaluate(LAYOUT_FAULTS) == []
    row = page.locator("tbody tr", has_text=f"Run {run},")
    assert texts(row, ".tag") == [standing]
    row.click()
    page.wait_for_url(f"**/runs/{run}.html")
    shown = page.locator("main").inner_text()
    assert why in shown
    assert "It is faster than the baseline" not in shown
    assert page.evaluate(LAYOUT_FAULTS) == []
    commit = dict(zip(texts(page, "dt"), texts(page, "dd"), strict=True))["Commit"]
    assert page.evaluate("[...document.links].map(a => a.href).filter(h => /^http/.test(h))") == [
        f"{REPOSITORY}/pull/{run - 3}",
        f"{REPOSITORY}/commit/{commit}",
        REPOSITORY,
    ]


def traced(run):
    request = run.requests[0]
    gap = request.decode_seconds / (request.output_tokens - 1)
    tokens = [TokenTiming(index=n, id=0, seconds=1 + n * gap) for n in range(request.output_tokens)]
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
    assert texts(page, ".about dd")[1].startswith("512 prompt tokens, then 128 decoded")
    chart = page.get_by_role("img", name="baseline's median is 100. The candidate's median is 50.")
    assert len(chart.locator(".accent polyline").get_attribute("points").split()) == 127
    assert page.evaluate(CONTRAST)[1] < 0.5
