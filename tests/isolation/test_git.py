import pytest

from mlx_referee.isolation.git import GitError, Repository, run_git
from support.challenges import git


def test_the_users_own_settings_in_the_environment_are_kept(tmp_path, monkeypatch):
    for name, value in {"COUNT": "1", "KEY_0": "user.key", "VALUE_0": "kept"}.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    read = [
        run_git(tmp_path, "config", key, settings=[("referee.key", "added")])
        for key in ("user.key", "referee.key")
    ]
    assert read == ["kept", "added"]


def test_inside_a_hook_git_still_reads_the_challenges_repository(tmp_path, monkeypatch):
    for name in ("challenge", "other"):
        git(tmp_path, "init", "--quiet", name)
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "other/.git"))
    monkeypatch.setenv("GIT_WORK_TREE", str(tmp_path / "other"))
    assert Repository.holding(tmp_path / "challenge").root == (tmp_path / "challenge").resolve()


def test_a_failure_says_what_git_said_but_no_password(tmp_path):
    with pytest.raises(GitError, match="git rev-parse failed") as caught:
        run_git(tmp_path, "rev-parse", "--resolve-git-dir", "x://name:password@place")
    assert "x://place" in str(caught.value)
