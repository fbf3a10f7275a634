import sys

from mlx_referee.cli import main, terminal
from support.challenges import ROOT, referee


def test_help_loads_no_library():
    result = referee(
        "--help", command=[sys.executable, "-X", "importtime", "-m", "mlx_referee"], expect=0
    )
    assert "exit codes" in result.stdout
    assert not any(name in result.stderr for name in ("numpy", "rich", "msgspec", "huggingface"))


def test_an_unexpected_error_is_incomplete_and_not_a_failure(challenge, monkeypatch, capsys):
    monkeypatch.setattr("mlx_referee.contest.jobs.transform.transform_side", lambda *_: 1 / 0)
    assert main(["run", str(challenge.path), "--quick"]) == 3
    assert "Incomplete (internal_error)" in capsys.readouterr().out
    assert '"internal_error"' in (challenge.path / "results/score.json").read_text()


def test_progress_says_how_long_is_left(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(terminal, "monotonic", lambda: now[0])
    progress = terminal.Terminal()
    progress.stage("Timing", total=100)
    now[0] = 30.0
    progress.advance(25)
    assert capsys.readouterr().err == "Timing ...\n  25%, about 1 min 30 s left\n"


def test_a_hidden_runs_log_does_not_say_how_far_a_worker_got(official, monkeypatch, capsys):
    monkeypatch.setattr(terminal, "LOG_SECONDS", 0)
    official.on_step("assert self.held < 50")
    for flags, shown in (([], True), (["--private", str(official.store)], False)):
        main(["run", str(official.path), *flags])
        assert ("%, about" in capsys.readouterr().err) == shown


def test_validating_loads_neither_the_sandboxes_nor_the_terminals_library():
    sample = ROOT / "tests/formats/samples/1/quick"
    loaded = referee("validate", sample, expect=0, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "mlx_referee.contest.decide" in loaded
    assert [name for name in ("mlx_referee.isolation", "rich") if f" {name}" in loaded] == []
