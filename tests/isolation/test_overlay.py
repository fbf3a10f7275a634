import pytest
from msgspec.structs import replace

from mlx_referee.contest.jobs.folder import RunFolder
from mlx_referee.errors import Code, RunError
from mlx_referee.formats.settings import Limits
from mlx_referee.isolation.git import Repository
from mlx_referee.isolation.overlay import lay_over, refuse_other_changes
from support.challenges import commit_all, git, referee
from support.records import CHALLENGE


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


@pytest.fixture
def repo(tmp_path):
    files = {
        "submission/runtime.py": "old",
        "submission/transform.py": "old",
        "challenge.toml": "rules",
    }
    write(tmp_path / "repo/contest", files)
    commit_all(tmp_path / "repo")
    return tmp_path / "repo"


def branch(repo, files, delete=()):
    git(repo, "checkout", "--quiet", "--detach")
    write(repo, files)
    for name in delete:
        (repo / name).unlink()
    commit = commit_all(repo)
    git(repo, "checkout", "--quiet", "main")
    return commit


def crafted(repo, *entries):
    """A commit whose submission/ has these raw entries, which git's own tools would not make."""

    def store(kind, content):
        return git(repo, "hash-object", "-w", "--literally", "-t", kind, "--stdin", input=content)

    def tree(items):
        return store(
            "tree",
            b"".join(b"%b %b\0%b" % (mode, name, bytes.fromhex(id_)) for mode, name, id_ in items),
        )

    blob = store("blob", b"x")
    rules = git(repo, "rev-parse", "HEAD:contest/challenge.toml")
    submission = tree(
        [(mode, name, tree([]) if mode == b"40000" else blob) for mode, name in entries]
    )
    contest = tree([(b"100644", b"challenge.toml", rules), (b"40000", b"submission", submission)])
    return git(
        repo, "commit-tree", tree([(b"40000", b"contest", contest)]), "-p", "HEAD", "-m", "crafted"
    )


def overlay(repo, commit, **rules):
    repository = Repository.holding(repo / "contest")
    challenge = replace(CHALLENGE, **rules)
    target = repo.parent / "target"
    refuse_other_changes(repository, challenge, commit)
    lay_over(repository, challenge, commit, target)
    return {
        path.relative_to(target).as_posix(): path.read_text()
        for path in target.rglob("*")
        if path.is_file()
    }


def refusal(repo, commit, **rules):
    with pytest.raises(RunError) as raised:
        overlay(repo, commit, **rules)
    assert raised.value.code is Code.OVERLAY_REFUSED
    return raised.value.detail


def test_a_commit_that_is_merely_behind_main_is_laid_over_it(repo):
    commit = branch(
        repo,
        {"contest/submission/kernels/a.metal": "new"},
        delete=["contest/submission/transform.py"],
    )
    write(
        repo,
        {"contest/challenge.toml": "newer rules", "contest/submission/runtime.py": "a winner's"},
    )
    commit_all(repo)
    assert overlay(repo, commit) == {"runtime.py": "old", "kernels/a.metal": "new"}


def test_what_is_not_editable_comes_from_the_trusted_tree(repo):
    commit = branch(repo, {"contest/submission/runtime.py": "new"})
    write(repo, {"contest/submission/transform.py": "trusted"})
    commit_all(repo)
    assert overlay(repo, commit, editable=("submission/runtime.py",)) == {
        "runtime.py": "new",
        "transform.py": "trusted",
    }


def test_every_change_elsewhere_is_refused_by_name(repo):
    names = [
        ".github/workflows/x.yml",
        "contest/submission2/a",
        "contest/Submission/a",
        "submission/a",
    ]
    detail = refusal(
        repo, branch(repo, dict.fromkeys(names, "x"), delete=["contest/challenge.toml"])
    )
    assert all(f"'{name}' is changed" in detail for name in [*names, "contest/challenge.toml"])


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([(b"120000", b"link")], "'contest/submission/link' is a symbolic link"),
        ([(b"160000", b"module")], "'contest/submission/module' is a submodule"),
        ([(b"100664", b"a.py")], "'contest/submission/a.py' has the odd mode '100664'"),
        ([(b"100644", b"A.py"), (b"100644", b"a.py")], "collides with 'contest/submission/A.py'"),
        ([(b"40000", b"Lib"), (b"40000", b"lib")], "collides with"),
        ([(b"100644", b"a"), (b"100644", b"a")], "collides with"),
        ([(b"100644", "e\u0301".encode()), (b"100644", "\xe9".encode())], "collides with"),
        ([(b"40000", b"..")], "not safe to write"),
        ([(b"100644", b"../../escape")], "not safe to write"),
        ([(b"100644", b"a\n::error::b")], "a\\n::error::b' has a name that is not safe"),
        ([(b"100644", b"\xff")], "not safe to write"),
        ([(b"40000", b".GIT")], "how git treats"),
        ([(b"100644", b".gitattributes")], "how git treats"),
    ],
)
def test_an_odd_entry_is_refused_by_name_before_anything_is_written(repo, entries, message):
    assert message in refusal(repo, crafted(repo, *entries))
    assert list(repo.parent.iterdir()) == [repo]


def test_an_oversized_file_is_refused_by_name(repo):
    commit = branch(repo, {"contest/submission/big.bin": "x" * 2000})
    assert "'contest/submission/big.bin' takes" in refusal(
        repo, commit, limits=Limits(submission_mb=0.001)
    )


def test_a_commit_from_another_history_is_refused(repo):
    assert "shares no history" in refusal(
        repo, git(repo, "commit-tree", "HEAD^{tree}", "-m", "orphan")
    )


def test_a_reviewed_commit_must_belong_to_its_pull_request(challenge, tmp_path):
    commit_all(challenge.path)
    git(tmp_path, "clone", "--quiet", challenge.path.as_uri(), "clone")
    reviewed = branch(challenge.path, {"submission/notes.md": "reviewed"})
    other = branch(challenge.path, {"submission/notes.md": "another"})
    git(challenge.path, "update-ref", "refs/pull/7/head", reviewed)
    git(challenge.path, "update-ref", "refs/pull/8/head", other)

    def set_up(number, ref, expect):
        flags = ["--pull-request", number, "--ref", ref, "--work", tmp_path / "work"]
        return referee("setup", tmp_path / "clone", *flags, expect=expect).stderr

    set_up(7, reviewed, 0)
    assert (
        RunFolder(tmp_path / "work").engine("candidate").code / "notes.md"
    ).read_text() == "reviewed"
    assert Repository.holding(tmp_path / "clone").resolve(reviewed) is None
    assert "is not in pull request 8" in set_up(8, reviewed, 2)
    assert "the full SHA" in set_up(7, reviewed[:10], 2)
    assert "could not fetch pull request 9" in set_up(9, reviewed, 3)


def test_a_change_elsewhere_cannot_hide_past_the_end_of_the_listing(repo, monkeypatch):
    litter = "contest/submission/__pycache__/" + "a" * 200
    commit = branch(repo, {litter: "x", "later/elsewhere.py": "x"})
    monkeypatch.setattr("mlx_referee.isolation.git.MAX_LISTING_BYTES", 200)
    monkeypatch.setattr("mlx_referee.isolation.overlay.MAX_LISTING_BYTES", 200)
    assert "too many files" in refusal(repo, commit)
