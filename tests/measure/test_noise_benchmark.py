"""The noise benchmark stores its sessions as it goes, and reports on them an hour later."""

import msgspec
import pytest
from benchmarks import ledger, noise
from benchmarks.short_cases import PAIR

from mlx_referee.measure.sessions import Session
from support.records import worker_run


@pytest.fixture(autouse=True)
def _empty_ledgers(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "FOLDER", tmp_path)


def test_stored_sessions_are_read_back_as_whole_runs():
    sides = worker_run(PAIR), worker_run(PAIR, decode_speedup=2, prefill_speedup=2)
    sessions = [Session(n, "baseline", "interleaved", *sides) for n in (0, 1)]
    piece = {"seconds": 1, "sessions": msgspec.to_builtins(sessions)}
    for _ in range(noise.SCENARIOS["same"].sessions // 2 + 1):
        ledger.Ledger("same").add(lambda: piece)
    assert [run.score.ratio for run in noise.runs_of("same")] == [pytest.approx(2)]


def test_no_target_is_met_before_anything_is_measured(capsys):
    assert not noise.report()
    verdicts = {line.split()[-1] for line in capsys.readouterr().out.splitlines() if line}
    assert verdicts == {"MISSED", "skipped"}
