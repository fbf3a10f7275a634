"""Which files a report may replace, and which stored reports are valid."""

import json
import shutil
from pathlib import Path

import pytest

from mlx_referee.cli.compare import remove_report_after_refusal
from mlx_referee.compare import wording
from mlx_referee.compare.report_folder import prepare_folder, write_report
from mlx_referee.compare.seals import sealed
from mlx_referee.compare.unsealed.pages import unsealed_markdown
from mlx_referee.compare.unsealed.plots import split_page
from mlx_referee.compare.validate import validate_comparison, validate_pages
from mlx_referee.errors import UsageError
from support.challenges import referee
from support.comparing import comparison_of, model_record

NAMES = ("compare.json", "compare.md", "compare.html", "sweep.svg")
UNSEALED = Path(__file__).parent / "unsealed"
"""Reports from a release that sealed no page."""
RELEASED = Path(__file__).parents[1] / "releases/2/comparisons"
PASSED = comparison_of(model_record({"chat": [0.99, 1.01]}))
FAILED = comparison_of(
    model_record({"prompt-64": [0.99, 1.01]}, failed=["overall"], sweep={"prompt-64": 64})
)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def faulty_pages(folder):
    _, comparison = validate_comparison((folder / "compare.json").read_bytes())
    findings = validate_pages(folder, comparison)
    return [finding.subject for finding in findings if finding.outcome == "failed"]


@pytest.fixture(params=["sealed", "unsealed"])
def failed(request, tmp_path):
    """A failed comparison's report, with a plot."""
    if request.param == "sealed":
        write_report(FAILED, tmp_path / "report")
    else:
        shutil.copytree(UNSEALED / "failed", tmp_path / "report")
    return tmp_path / "report"


@pytest.fixture
def unsealed(tmp_path):
    return shutil.copytree(UNSEALED / "failed", tmp_path / "report")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("beside_a_report", [False, True])
def test_a_users_own_file_is_refused_and_kept_and_only_what_is_provably_ours_goes(
    failed, name, beside_a_report
):
    for path in () if beside_a_report else failed.iterdir():
        path.unlink()
    (failed / name).write_text('{"mine": true}')
    before = contents(failed)
    with pytest.raises(UsageError, match=f"its {name}.* would be replaced"):
        prepare_folder(failed, with_plot=True)
    unproven = name == "compare.json" and b"sha256=" not in before.get("compare.md", b"")
    assert contents(failed) == (before if unproven else {name: before[name]})


def test_a_users_own_plot_stays_beside_a_report_that_has_none(failed):
    (failed / "sweep.svg").write_text("<svg/>")
    prepare_folder(failed, with_plot=False)
    write_report(PASSED, failed)
    assert (failed / "sweep.svg").read_text() == "<svg/>"
    assert faulty_pages(failed) == []


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("compare.md", "**Failed:", "**Passed:"),
        ("compare.md", "| Same model |", "| Same speed |"),
        ("compare.md", "All tokens: failed", "All tokens: passed"),
        ("compare.md", "| 1.000 (", "| 1.900 ("),
        ("compare.md", "number of rows.\n", "number of rows.\n\nMy notes.\n"),
        ("compare.md", "\n- Sampler", "\n- My notes.\n- Sampler"),
        ("compare.md", "\n- Sampler", "\n```text\nMy notes.\n```\n- Sampler"),
        ("compare.md", "\n- Sampler", "\n| my row | 42 |\n- Sampler"),
        ("compare.md", "is another model.**", "is a little slow.**"),
        ("compare.html", ">Failed:", ">Passed:"),
        ("compare.html", "<td>1.000 (", "<td>1.900 ("),
        ("compare.html", "</table></div>", "</table></div>\n<p>My notes.</p>"),
        ("compare.html", ">64<", ">4,096<"),
        ("compare.html", "By the length of the prompt", "By my notes"),
        ("compare.html", "</g>", "<text>My notes.</text></g>"),
        ("compare.html", "</g>", '<image href="mine.png"/></g>'),
        ("compare.html", "</svg>\n", "</svg>\n<p>My notes.</p>\n"),
        ("sweep.svg", ">64<", ">4,096<"),
        ("sweep.svg", ">owner/model<", ">another/model<"),
        ("sweep.svg", "<circle ", '<circle style="display: none" '),
    ],
)
def test_an_edited_page_is_neither_valid_nor_replaced(failed, name, old, new):
    text = (failed / name).read_text()
    (failed / name).write_text(text.replace(old, new, 1))
    assert faulty_pages(failed) == [name]
    with pytest.raises(UsageError, match=name):
        prepare_folder(failed, with_plot=True)
    assert new in (failed / name).read_text()


def test_an_edited_json_is_kept_however_often_the_command_is_run(failed):
    document = json.loads((failed / "compare.json").read_text())
    document["base"]["given"] = "My note."
    (failed / "compare.json").write_text(json.dumps(document))
    for _ in range(2):
        with pytest.raises(UsageError, match=r"its compare\.json"):
            prepare_folder(failed, with_plot=True)
    assert "My note." in (failed / "compare.json").read_text()


@pytest.mark.parametrize(("command", "is_removed"), [("compare", True), ("run", False)])
def test_a_command_line_that_is_refused_leaves_no_verdict_of_a_comparison(
    failed, command, is_removed
):
    remove_report_after_refusal(["-v", command, "--scenario", "code", "--out", str(failed)])
    assert (contents(failed) == {}) == is_removed


def test_a_sealed_report_is_still_ours_after_a_rewording(tmp_path, monkeypatch):
    write_report(FAILED, tmp_path)
    monkeypatch.setattr(wording, "headline", lambda _: "No good.")
    monkeypatch.setattr(wording, "LEGEND", "Other words.")
    assert faulty_pages(tmp_path) == []
    prepare_folder(tmp_path, with_plot=False)
    assert contents(tmp_path) == {}


def test_a_later_comparison_may_not_wear_the_unsealed_words_which_leave_out_its_findings(tmp_path):
    write_report(PASSED, tmp_path)
    (tmp_path / "compare.md").write_text(unsealed_markdown(PASSED))
    assert faulty_pages(tmp_path) == ["compare.md"]


def test_a_report_is_still_ours_with_other_line_ends(failed):
    for path in failed.iterdir():
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert faulty_pages(failed) == []
    prepare_folder(failed, with_plot=False)
    assert contents(failed) == {}


@pytest.mark.parametrize(
    "stored",
    [*sorted(UNSEALED.iterdir()), *sorted(RELEASED.iterdir())],
    ids=lambda path: f"{path.parent.name}-{path.name}",
)
def test_every_kind_of_unsealed_report_is_valid_and_is_replaced(stored, tmp_path):
    """Their words are known by being written again."""
    assert faulty_pages(stored) == []
    prepare_folder(out := shutil.copytree(stored, tmp_path / "report"), with_plot=True)
    assert contents(out) == {}


@pytest.mark.parametrize("name", ["compare.html", "sweep.svg"])
@pytest.mark.parametrize(("old", "new"), [('cy="90.0"', 'cy="10.0"'), (">1.137<", ">9.137<")])
def test_unsealed_plots_that_differ_are_both_refused_and_kept(unsealed, name, old, new):
    (unsealed / name).write_text((unsealed / name).read_text().replace(old, new, 1))
    assert faulty_pages(unsealed) == ["compare.html", "sweep.svg"]
    with pytest.raises(UsageError, match=r"compare\.html and sweep\.svg"):
        prepare_folder(unsealed, with_plot=True)
    assert sorted(contents(unsealed)) == ["compare.html", "sweep.svg"]


def test_an_unsealed_page_whose_plot_was_cut_out_is_not_valid(unsealed):
    page = unsealed / "compare.html"
    page.write_text(split_page(page.read_text()).without_plot)
    assert faulty_pages(unsealed) == ["compare.html"]


def test_an_unsealed_page_of_no_sweep_is_not_valid_with_a_plot(unsealed, tmp_path):
    other = shutil.copytree(UNSEALED / "bisected", tmp_path / "other")
    plot = f"<h2>By the length of the prompt</h2>\n{(unsealed / 'sweep.svg').read_text()}\n"
    page = other / "compare.html"
    page.write_text(page.read_text().replace("</main>", f"{plot}</main>"))
    assert faulty_pages(other) == ["compare.html"]


def test_validate_says_what_it_did_not_check_of_an_unsealed_plot(unsealed):
    unchecked = "It has no seal, so its plot's points and y axes were not checked"
    log = referee("validate", unsealed, expect=0).stdout
    assert f"{unchecked}, except that sweep.svg has the same." in log
    assert f"{unchecked}, except that compare.html has the same." in log
    (unsealed / "compare.html").unlink()
    assert f"{unchecked}." in referee("validate", unsealed, expect=0).stdout


def test_sealed_pages_are_ours_without_their_json(tmp_path):
    write_report(FAILED, tmp_path)
    (tmp_path / "compare.json").unlink()
    prepare_folder(tmp_path, with_plot=True)
    assert contents(tmp_path) == {}


def test_a_link_to_a_report_is_the_users_own(tmp_path):
    write_report(PASSED, tmp_path / "kept")
    (tmp_path / "compare.md").symlink_to("kept/compare.md")
    with pytest.raises(UsageError, match=r"compare\.md"):
        prepare_folder(tmp_path, with_plot=False)


def test_pages_of_another_comparison_are_not_valid(tmp_path):
    write_report(PASSED, tmp_path / "ours")
    swept = model_record({"prompt-64": [1.1, 1.2]}, sweep={"prompt-64": 64})
    write_report(comparison_of(swept), tmp_path / "other")
    shutil.copy(tmp_path / "ours/compare.json", tmp_path / "other")
    assert faulty_pages(tmp_path / "other") == list(NAMES[1:])


def test_validate_refuses_a_page_that_says_passed_of_a_failure_even_with_a_new_seal(tmp_path):
    write_report(FAILED, tmp_path)
    referee("validate", tmp_path, "--page", tmp_path / "compare.html", expect=0)
    referee("validate", tmp_path, expect=0)
    (tmp_path / "compare.md").write_text(sealed("**Passed: HEAD is the same model.**\n", FAILED))
    assert (
        "It says Passed, but the status is failed" in referee("validate", tmp_path, expect=1).stdout
    )
