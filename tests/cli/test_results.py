"""A result says what it is about, and a results folder is enough to read it."""

import pytest
from msgspec.structs import replace

from mlx_referee.cli import main
from mlx_referee.cli.results import show_score
from mlx_referee.cli.terminal import Terminal
from mlx_referee.contest.decide import decide
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.validation.validate import validate
from mlx_referee.contest.wording import about
from mlx_referee.formats.board import Origin
from mlx_referee.formats.settings import Model
from mlx_referee.leaderboard.intake import from_folder
from support.board import Contest, sha
from support.records import CHALLENGE, run_with

ABOUT = (
    "HuggingFaceTB/SmolLM2-135M-Instruct (12fd25f)",
    "512 prompt tokens, then 256 decoded, in 8 sessions",
    "decode speedup^0.75 × prefill speedup^0.25",
)


@pytest.fixture
def contest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    return Contest.at(tmp_path / "contest")


@pytest.fixture
def printed(capsys):
    def printed(*arguments, expect=0):
        assert main(list(map(str, arguments))) == expect
        return capsys.readouterr().out

    return printed


def test_every_view_of_a_folder_names_the_model_the_lengths_and_the_weights(
    contest, printed, capsys, tmp_path
):
    folder = contest.result("a", 1.2)
    page = tmp_path / "run.html"
    score = validate(folder).score
    show_score(Terminal(), score, folder)
    terminal = capsys.readouterr().out
    log = printed("validate", folder, "--page", page)
    comment = printed("comment", "--from", folder)
    logged = str(from_folder(contest.path, folder, Origin(author="a")).about)
    for text in (terminal, log, comment, page.read_text(), logged):
        assert [part for part in ABOUT if part not in text] == []
    for line in ("Mode       official", f"Commit     {sha('a')}", f"Score      {score.score:.3f}"):
        assert line in log
    assert "checked only against each other" in comment


@pytest.mark.parametrize(
    ("mode", "run_id", "words"),
    [
        ("official", "7", "an official run"),
        ("preview", "7", "a preview"),
        ("preview", "", "a local run"),
        ("quick", "", "a local run"),
    ],
)
def test_the_terminal_names_the_kind_of_run(mode, run_id, words, contest, capsys, monkeypatch):
    folder = contest.result("a", 1.2)
    monkeypatch.setenv("GITHUB_RUN_ID", run_id)
    show_score(Terminal(), replace(validate(folder).score, mode=mode), folder)
    assert f"This was {words}." in capsys.readouterr().out


def test_an_official_run_stays_official_after_the_challenge_has_changed(contest, printed):
    folder = contest.result("a", 1.2)
    assert "\n> " not in printed("comment", contest.path, "--from", folder)
    contest.set(score={"decode_weight": 0.25, "prefill_weight": 0.75})
    comment = printed("comment", contest.path, "--from", folder)
    assert comment.startswith("### contest: official result\n\n**Passed")
    assert "not with the challenge as it is now" in comment
    assert ABOUT[2] in comment
    printed("comment", "no-such-challenge", "--from", folder, expect=2)


def test_an_invalid_folder_gets_no_score_no_page_and_no_mode(contest, printed, tmp_path):
    folder = contest.result("a", 1.2)
    page = tmp_path / "run.html"
    printed("validate", folder, "--page", folder / "run.html", expect=2)
    (folder / "totals-000.json").unlink()
    assert "Score " not in printed("validate", folder, "--page", page, expect=1)
    assert not page.exists()
    comment = printed("comment", "--from", folder)
    assert comment.startswith("### mlx-referee: invalid results\n\n**No result.**")
    assert "preview" not in comment


def test_the_lengths_are_the_modes_and_the_formula_is_the_tracks():
    assert (
        about(CHALLENGE, "quick")[1].result == "512 prompt tokens, then 32 decoded, in 4 sessions"
    )
    rows = about(replace(CHALLENGE, track="draft"), "official")
    assert [row.name for row in rows] == ["Model", "Lengths", "Formula"]
    assert rows[2].result.startswith("(tau - 1) / 4, from 0 to 1")


def test_a_local_model_shows_neither_its_path_nor_markup():
    local = replace(CHALLENGE, model=Model(path="/home/someone/@all <b>|x"))
    assert about(local, "official")[0].result == "-all-b-x"


def test_a_floor_that_passes_over_a_lower_speedup_says_why():
    score = decide(*run_with([(1, 0.5), (1, 1.2), (1, 0.8)]))
    rows = {row.name: row for row in track_of(score).summarise(score)}
    high = score.estimates.prefill.paired.ci95[1]
    assert rows["Prefill"].result.startswith("0.783×")
    assert rows["Prefill floor"].outcome == "passed"
    assert rows["Prefill floor"].result.endswith(f"reaches that, and it ends at {high:.3f}×")
    assert rows["Decode floor"].result == "at least 0.95×"
