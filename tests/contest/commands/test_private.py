import json
import shutil

import pytest

from mlx_referee.contest.commands import private
from mlx_referee.contest.tracks.speed.cases import data_faults
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import read_challenge
from mlx_referee.formats.corpus import Corpus
from mlx_referee.formats.golden import read_golden
from mlx_referee.formats.input_warnings import InputWarning
from mlx_referee.formats.private import Bundle
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import EXAMPLES
from support import hidden
from support.challenges import referee
from support.s3 import BUCKET


def build(official, *flags, expect, seed=1, words=300, location=None, env=None):
    texts, _ = hidden.write_material(official.path.parent / f"material-{seed}", seed, words)
    store = location or official.store
    return referee(
        "private",
        official.path,
        "--private",
        store,
        "--texts",
        texts,
        *flags,
        expect=expect,
        env=env,
    )


def test_one_command_rotates_the_bundle_and_keeps_the_old_one(official, s3):
    before, url = read_challenge(official.path).private.sha256, f"s3://{BUCKET}/rotation"
    s3.put(f"rotation/{before}.json", official.bundle.read_bytes())
    result = build(official, expect=0, location=url, env=s3.env)
    assert hidden.MARKER not in result.text
    assert "Without --questions" in result.stderr
    after = read_challenge(official.path).private.sha256
    stored = s3.client.list_objects_v2(Bucket=BUCKET, Prefix="rotation/")["Contents"]
    assert sorted(item["Key"] for item in stored) == sorted(
        f"rotation/{d}.json" for d in (before, after)
    )
    assert "# score = decode_speedup" in (official.path / "challenge.toml").read_text()
    result = referee("private", official.path, "--private", url, "--check", expect=0, env=s3.env)
    assert "4 full and 4 prefill-only cases" in result.stderr
    score = official.run("--private", url, expect=0, quick=False, env=s3.env).score
    assert (score["gates"]["first_token"], score["metrics"]["gpqa_ttft_passed"]) == (
        "skipped",
        None,
    )


def test_a_pool_too_small_for_the_sessions_is_refused(official):
    before = read_challenge(official.path)
    assert "and 4 are needed" in build(official, words=25, expect=2).stderr
    assert (read_challenge(official.path), list(official.store.iterdir())) == (
        before,
        [official.bundle],
    )


@pytest.mark.parametrize("track", ["official", "drafting"])
@pytest.mark.slow
def test_too_few_cases_are_refused_before_the_model_is_needed(track, request, tmp_path):
    challenge, (texts, _) = request.getfixturevalue(track), hidden.write_material(tmp_path / "new")
    if track == "drafting":
        texts = hidden.write_conversations(tmp_path / "held-out.jsonl")
    challenge.set(model={"path": "gone"})
    flags = ["--private", challenge.store, "--texts", texts, "--cases", 1]
    assert "--cases" in referee("private", challenge.path, *flags, expect=2).stderr


def test_what_is_public_cannot_be_hidden(official):
    assert (
        "inside the challenge"
        in build(official, expect=2, location=official.path / "hidden").stderr
    )
    flags = ["--private", official.store, "--texts", official.path / "public/texts/ferry.txt"]
    assert "overlaps public/texts" in referee("private", official.path, *flags, expect=2).stderr


def test_an_official_run_needs_a_pin(challenge, tmp_path):
    assert "private.sha256: is missing" in challenge.run("--private", tmp_path, expect=2).stderr


def test_the_bundle_is_readable_by_its_owner_alone(official):
    assert official.bundle.stat().st_mode & 0o077 == 0
    assert len(json.loads(official.bundle.read_text())["questions"]["cases"]) == hidden.QUESTIONS


def test_the_public_goldens_own_prompts_are_refused(official):
    texts, _ = hidden.write_material(official.path.parent / "material", seed=5)
    referee("golden", official.path, "--texts", texts, expect=0)
    assert "overlaps public/texts" in build(official, seed=5, expect=2).stderr
    public = read_golden(official.path / "public/golden.json")
    same = Bundle(golden=public, texts=(), questions=None)
    faults = data_faults(read_challenge(official.path), public, same)
    assert "cases: a hidden prompt is also in the public golden." in faults


def test_a_number_of_cases_is_refused_where_it_would_be_ignored(official):
    result = build(official, "--defer", "--cases", 9, expect=2)
    assert "--cases is for recording the bundle now" in result.text


def test_a_direct_rotation_forgets_deferred_texts(official):
    build(official, "--defer", seed=2, expect=0)
    assert read_challenge(official.path).private.sources is not None
    build(official, seed=3, expect=0)
    assert read_challenge(official.path).private.sources is None


@pytest.mark.parametrize("example", ["dense", "generate"])
def test_hidden_texts_are_read_in_their_encoding_and_lose_what_is_public(example, tmp_path):
    passage = " ".join((EXAMPLES / example / "public/texts/ferry.txt").read_text().split()[:40])
    own = f"Мост {hidden.sentence(0, 100)}"
    (text := tmp_path / "book.txt").write_bytes(f"{passage}\n{own}".encode("cp1251"))
    with pytest.warns(InputWarning, match="also in public/texts"):
        assert private.read_sources(EXAMPLES / example, [text], None, "cp1251").by_name == {
            "book": own
        }


@pytest.mark.parametrize("example", ["draft", "generate"])
def test_a_hidden_conversation_that_is_public_is_left_out(example, tmp_path):
    public = EXAMPLES / example / "public/conversations.jsonl"
    own = hidden.write_conversations(tmp_path / "own.jsonl", 3)
    with pytest.warns(InputWarning, match="The same as a public one"):
        assert len(private.read_sources(EXAMPLES / example, [public, own], None).texts) == 3
    with pytest.raises(UsageError, match="is also public"):
        private.read_sources(EXAMPLES / example, [public], None)


def test_deferred_conversations_stay_conversations(tmp_path):
    source, store = shutil.copytree(EXAMPLES / "generate", tmp_path / "c"), str(tmp_path / "store")
    own = hidden.write_conversations(tmp_path / "own.jsonl", count=100)  # enough for a session
    sources = private.read_sources(source, [own], None)
    private.defer(source, store, sources, Progress())
    stored = private.stored_sources(read_challenge(source), store)
    assert Corpus.of(stored.by_name).describe() == "0 texts and 100 conversations"
