from mlx_referee.cli.terminal import Terminal


def test_a_terminal_gets_a_live_bar_and_then_the_stages_time(monkeypatch, capsys):
    for name, value in {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("mlx_referee.cli.terminal.REDRAW_SECONDS", 0)
    terminal = Terminal()
    terminal.stage("Timing", 4)
    terminal.advance(1)
    terminal.note("[bold]done")
    drawn = capsys.readouterr().err
    assert [text for text in ("25%, about", "Timing: ", "[bold]done") if text not in drawn] == []


def test_a_table_without_outcomes_has_no_column_for_them(capsys):
    Terminal().table([("Noise", "1%", None)])
    assert "│ Noise │ 1% │\n" in capsys.readouterr().out
