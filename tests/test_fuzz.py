"""No input to a parser of ours may end in a traceback, a hang or a pass. FUZZ=long tries far more."""

import hashlib
import json
import math
import shutil
from contextlib import suppress
from time import monotonic

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from mlx_referee import protocol
from mlx_referee.contest.jobs.folder import open_run_folder
from mlx_referee.contest.validation.artifact import unpack
from mlx_referee.contest.validation.validate import validate
from mlx_referee.errors import Exit, RunError, UsageError
from mlx_referee.formats.conversations import read_conversations
from mlx_referee.formats.documents import document_digest
from mlx_referee.isolation.git import Repository
from mlx_referee.isolation.launcher import Launcher
from mlx_referee.isolation.overlay import lay_over
from mlx_referee.isolation.selftest import choose_sandbox
from mlx_referee.measure.drivers.fed_tokens.feeder import _TYPE_AND_SIZE
from mlx_referee.measure.drivers.fed_tokens.logits import read_logits
from support.challenges import commit_all, git
from support.github import zipped
from support.records import CHALLENGE, run_with

SCALARS = (
    st.sampled_from([None, True, 0, 1, -1, 2**70, 1e-9, 1e9, 1e308, "", "x", "\ud800"])
    | st.floats()
    | st.integers(0, 9)
)
KEYS = st.sampled_from(
    [
        "nonce",
        "result",
        "error",
        "kind",
        "ids",
        "logits",
        "messages",
        "role",
        "content",
        "prompt",
        "id",
    ]
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=9) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=20,
)
VECTORS = st.tuples(st.sampled_from(["float32", "bfloat16", "int8"]) | SCALARS, SCALARS)


@pytest.fixture(scope="module")
def worker():
    with Launcher(choose_sandbox(official=False)).trusted("escapes") as started:
        yield started


@given(
    st.binary(max_size=40)
    | (VALUES | VECTORS.map(lambda r: {"nonce": "", "result": r})).map(
        lambda v: json.dumps(v).encode()
    ),
    st.integers(-2, 2),
)
def test_a_workers_message(worker, body, misstated):
    worker._buffer[:] = protocol.HEADER.pack(max(len(body) + misstated, 0)) + body
    try:
        kind, size = worker.receive(_TYPE_AND_SIZE, monotonic())
    except RunError as error:
        sound = error.exit is Exit.FAILED
    else:
        sound = kind in ("float32", "bfloat16") and 0 < 4 * size <= protocol.LOGITS_BYTES
    assert sound


@given(st.binary(min_size=4, max_size=200), st.sampled_from(["float32", "float16", "bfloat16"]))
def test_a_workers_logits(content, kind):
    try:
        reading = read_logits(memoryview(content[: len(content) // 4 * 4]), kind, "")
    except RunError as error:
        sound = error.exit is Exit.FAILED
    else:
        sound = all(map(math.isfinite, (*reading.logits, *reading.sketch)))
    assert sound


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    """Of a run that failed its floor."""
    challenge, records = run_with([(0.5, 1), (0.51, 1.01), (0.5, 1)])
    digests = replace(records.setup.digests, challenge=document_digest(challenge), bundle=None)
    jobs = {**records.jobs, "setup": replace(records.setup, digests=digests)}
    with open_run_folder(tmp_path_factory.mktemp("run")) as folder:
        folder.reset()
        folder.checkpoint(
            *jobs.values(), *(replace(session, digests=digests) for session in records.sessions)
        )
    assert validate(folder.public).score.status == "failed"
    return folder.public


@given(data=st.data())
def test_an_artifact_with_one_value_changed_and_its_checksum_mended(
    artifact, tmp_path_factory, data
):
    folder = shutil.copytree(artifact, tmp_path_factory.mktemp("copy") / "public")
    file = folder / data.draw(st.sampled_from(sorted(path.name for path in artifact.iterdir())))
    before = hashlib.sha256(file.read_bytes()).hexdigest()
    content = json.loads(file.read_text())
    holder = content
    while True:
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        key = data.draw(st.sampled_from(keys))
        holds_more = holder[key] and isinstance(holder[key], dict | list)
        if not holds_more or data.draw(st.integers(0, 9)) == 9:
            break
        holder = holder[key]
    holder[key] = data.draw(SCALARS | VALUES)
    file.write_text(json.dumps(content))
    manifest = folder / "manifest.json"
    after = hashlib.sha256(file.read_bytes()).hexdigest()
    manifest.write_text(manifest.read_text().replace(before, after))
    score = validate(folder).score
    assert score is None or not score.passed
    shutil.rmtree(folder)


@given(st.lists(st.tuples(st.integers(-700, 300), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_archive(artifact, tmp_path_factory, changes):
    archive = bytearray(zipped(artifact))
    folder = tmp_path_factory.mktemp("unpacked")
    for place, value in changes:
        archive[place] = value
    if unpack(bytes(archive), folder) is None:
        assert all(
            path.read_bytes() == (artifact / path.name).read_bytes() for path in folder.iterdir()
        )


def test_a_file_that_falsely_claims_to_be_empty_is_refused(artifact, tmp_path):
    archive = bytearray(zipped(artifact))
    size = archive.rindex(b"PK\x01\x02") + 24  # in the last entry of the zip's directory
    archive[size : size + 4] = bytes(4)
    assert unpack(bytes(archive), tmp_path) == "The archive is not a sound zip file."


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repo")
    (folder / "notes").write_text("x")
    commit_all(folder)
    return folder


NAMES = st.lists(
    st.sampled_from(
        [
            b"a",
            b"A",
            b".",
            b"..",
            b"/",
            b"\\",
            b" ",
            b"\n",
            b".git",
            b"\xff",
            b"\xc3\xa9",
            b"e\xcc\x81",
            b"x" * 200,
        ]
    ),
    max_size=3,
).map(b"".join)
MODES = st.sampled_from(
    [b"100644", b"100644", b"100755", b"120000", b"160000", b"40000", b"040000", b"100664", b""]
)


@given(st.lists(st.tuples(MODES, NAMES, st.booleans()), max_size=4))
def test_a_commits_paths(repo, tmp_path_factory, entries):
    def tree(items):
        content = b"".join(
            b"%b %b\0%b" % (mode, name, bytes.fromhex(id_)) for mode, name, id_ in items
        )
        return git(repo, "hash-object", "-w", "--literally", "-t", "tree", "--stdin", input=content)

    blob, subtree = git(repo, "rev-parse", "HEAD:notes", "HEAD^{tree}").split()
    root = tmp_path_factory.mktemp("overlay")
    items = []
    for mode, name, belies_its_mode in entries:
        is_a_tree = (mode == b"40000") != belies_its_mode
        items.append((mode, name, subtree if is_a_tree else blob))
    submission = tree(items)
    commit = git(repo, "commit-tree", tree([(b"40000", b"submission", submission)]), "-m", "x")
    try:
        lay_over(Repository.holding(repo), CHALLENGE, commit, root / "inside/target")
    except RunError as error:
        assert error.exit is Exit.FAILED  # noqa: PT017
    written = [path for path in root.rglob("*") if not path.is_dir() or path.is_symlink()]
    assert all(
        path.is_relative_to(root / "inside/target") and not path.is_symlink() for path in written
    )


@given(st.lists(VALUES, min_size=1, max_size=3))
def test_a_conversation_file(tmp_path_factory, rows):
    file = tmp_path_factory.mktemp("talk") / "talk.jsonl"
    file.write_text("\n".join(map(json.dumps, rows)))
    with suppress(UsageError):
        assert all(
            json.loads(text)[-1]["role"] == "user" for text in read_conversations([file]).values()
        )
