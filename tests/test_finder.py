import shutil

from mlx_referee.contest.jobs.folder import open_run_folder
from mlx_referee.contest.validation.validate import validate
from support.challenges import ROOT


def test_a_local_run_may_hold_finders_file_but_a_workflows_artifact_may_not(tmp_path, monkeypatch):
    sample = min((ROOT / "tests/formats/samples").glob("*/*/score.json")).parent
    (shutil.copytree(sample, run := tmp_path / "run") / ".DS_Store").write_bytes(b"Bud1")
    assert validate(run).faults == []
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    assert validate(run).faults != []


def test_a_folder_with_only_finders_file_counts_as_empty(tmp_path):
    (tmp_path / ".DS_Store").touch()
    with open_run_folder(tmp_path) as folder:
        assert folder.is_run
