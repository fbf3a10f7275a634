import subprocess

from mlx_referee.isolation.checkout import committed_digest, copy_as_committed
from mlx_referee.storage.trees import folder_digest
from support.challenges import commit_all, git

FILES = {"serve.sh": b"set -e\ntrue\n", "dos.txt": b"kept\r\n", "table.bin": b"\0\r\n\n"}


def test_a_commit_has_one_digest_and_its_script_runs_whatever_autocrlf_says(tmp_path):
    code = tmp_path / "origin/submission"
    code.mkdir(parents=True)
    for name, content in FILES.items():
        (code / name).write_bytes(content)
    commit_all(code.parent)
    git(tmp_path, "clone", "--quiet", "--config", "core.autocrlf=true", "origin", "clone")
    clone = tmp_path / "clone/submission"
    copy = tmp_path / "copy"
    assert folder_digest(clone) != folder_digest(code)

    copy_as_committed(clone, FILES, copy)
    assert committed_digest(clone) == folder_digest(copy) == folder_digest(code)
    subprocess.run(["bash", copy / "serve.sh"], check=True)


def test_outside_a_repository_no_byte_changes(tmp_path):
    (tmp_path / "table.csv").write_bytes(b"a\r\nb\r\n")
    assert committed_digest(tmp_path) == folder_digest(tmp_path)
