"""The expert-streaming example, from `referee init` to the comment, on a tiny model."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from mlx_referee.contest.commands.baseline import baseline_context
from mlx_referee.contest.comment.text import Subject, comment_text
from mlx_referee.contest.decide import decide
from mlx_referee.contest.tracks.runtimes.gate import run_public_gate
from mlx_referee.contest.tracks.speed.cases import data_faults
from mlx_referee.contest.tracks.speed.work import SpeedWork
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, read_challenge
from mlx_referee.formats.golden import read_golden
from mlx_referee.formats.public import read_records
from mlx_referee.formats.timings import Counters
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import EXAMPLES
from support import tiny_moe
from support.challenges import SUBMISSIONS, ChallengeFolder, referee
from support.tiny_moe import EXPERT_BYTES, EXPERTS, LAYERS, PER_TOKEN

pytestmark = pytest.mark.xdist_group("moe")
EXAMPLE, IMPROVED = EXAMPLES / "moe", SUBMISSIONS / "moe-prefetch"
CAP_GB, STEPS = 0.26, 8

# Fetches each list of experts from a file of eight, through a cache with room for three.
FETCH = """
import json, sys
from pathlib import Path
import mlx.core as mx
from cache import ExpertCache
from disk import ExpertFile

path, size = Path(sys.argv[1]), 1 << 16
path.write_bytes(b"".join(bytes([expert]) * size for expert in range(8)))
file = ExpertFile(path, 8, mx.uint8)
cache = ExpertCache(file, 3 * size + 100)
for wanted in json.loads(sys.argv[2]):
    got = {expert: set(weights.tolist()) for expert, weights in cache.fetch(wanted)}
    assert got == {expert: {expert} for expert in wanted}
    assert mx.get_active_memory() < 4 * size
assert file.bytes_read == cache.misses * size and file.read_seconds > 0
print(json.dumps([cache.hits, cache.misses, cache.evictions]))
"""


@pytest.fixture(scope="module")
def contest(tmp_path_factory, tiny_model):
    """No floors, so that no verdict depends on how busy the machine is."""
    root = tmp_path_factory.mktemp("moe")
    model = tiny_moe.write_model(root / "model", tokenizer_from=tiny_model)
    folder = ChallengeFolder(root / "contest")
    referee("init", folder.path, "--example", "moe", "--model", model, "--defer", expect=0)
    plan = {"decode_tokens": STEPS, "prefills": 1}
    folder.set(
        worker={"device": "cpu"},
        workload={"prompt_tokens": 24, "chunk_tokens": 16, "question_tokens": 40},
        official=plan,
        preview=plan,
        quick=plan,
        score={"decode_floor": 0, "prefill_floor": 0},
        limits={"memory_gb": CAP_GB},
    )
    referee("golden", folder.path, expect=0)
    return folder


@pytest.fixture(scope="module")
def records(contest):
    """Of a run that the improved submission passed, and that validates."""
    contest.run("--submission", IMPROVED, expect=0)
    return read_records(contest.path / "results")


@pytest.fixture(scope="module")
def workers(records):
    return [side for session in records.sessions for side in (session.baseline, session.candidate)]


def fetch(code, tmp_path, *calls):
    command = [sys.executable, "-B", "-c", FETCH, tmp_path / "experts.bin", json.dumps(calls)]
    return json.loads(subprocess.check_output(command, cwd=code))


def file_system(path):
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    return max(mounts, key=lambda mount: len(Path(mount.mountpoint).parts)).fstype


def test_the_example_ships_a_fitting_golden_and_an_unchanged_submission():
    challenge, golden = read_challenge(EXAMPLE), read_golden(EXAMPLE / PUBLIC_GOLDEN)
    assert golden.model_sha256 == challenge.model.sha256
    assert data_faults(challenge, golden, None) == []
    baseline, submission = (
        {file.name: file.read_text() for file in (EXAMPLE / side).glob("*.py")}
        for side in ("baseline", "submission")
    )
    assert baseline == submission


def test_the_baseline_agrees_with_stock_mlx_lm(contest, tmp_path):
    stock = contest.copy(tmp_path / "contest")
    stock.use(EXAMPLES / "dense/baseline", "baseline")
    stock.set(limits={"memory_gb": 4})
    challenge, golden = read_challenge(stock.path), read_golden(contest.path / PUBLIC_GOLDEN)
    with baseline_context(challenge, stock.path, Progress()) as context:
        result = run_public_gate(context, SpeedWork(context, golden), context.baseline, "official")
        gate, failure = result.record.public_gate, result.failure
    assert failure is None
    assert gate.checked_steps == 2 * STEPS
    assert gate.max_logit_error < 1e-3


def test_both_sides_run_a_model_larger_than_the_cap_by_evicting(workers):
    assert LAYERS * EXPERTS * EXPERT_BYTES > CAP_GB * 1e9
    for worker in workers:
        counters = worker.counters
        assert worker.peak_ram_gb < CAP_GB
        assert counters.expert_cache_hits > 0
        # The warm-up filled the cache, so every miss since has pushed an expert out.
        assert counters.expert_cache_evictions == counters.expert_cache_misses > 0
        read = counters.expert_cache_misses * EXPERT_BYTES
        assert counters.expert_bytes_read == pytest.approx(read, rel=0.1)  # two figures each
        fetched = counters.expert_cache_hits + counters.expert_cache_misses
        assert 0 < fetched / LAYERS - (STEPS - 1) * PER_TOKEN <= 2 * EXPERTS


def test_each_side_of_each_session_reads_from_the_disk_itself(records, workers, tmp_path):
    if file_system(tmp_path) == "tmpfs":
        pytest.skip("the temporary folder is in memory")
    assert {session.schedule for session in records.sessions} == {"exclusive"}
    assert min(worker.disk_bytes_read for worker in workers) > 10 * EXPERT_BYTES


def test_the_counters_are_shown_as_self_reported_beside_the_systems_count(contest, records):
    metrics = json.loads((contest.path / "results/score.json").read_text())["metrics"]
    subject = Subject("contest", ".", official=False, commit="a" * 40)
    comment = comment_text(subject, decide(read_challenge(contest.path), records), [])
    for key in (*Counters.__struct_fields__, "expert_hit_rate", "bandwidth_gb_per_token"):
        assert metrics[key] > 0
        assert f"{key} (self-reported): {metrics[key]:,.15g}" in comment
    (line,) = (line for line in comment.splitlines() if line.startswith("disk_bytes_read"))
    assert line.endswith(f": {metrics['disk_bytes_read']:,.0f}")
    assert "self-reported" not in line


def test_the_counters_never_move_the_score(contest, records):
    boast = Counters(**dict.fromkeys(Counters.__struct_fields__, 0.0) | {"expert_cache_hits": 1e9})
    sessions = [
        replace(s, candidate=replace(s.candidate, counters=boast)) for s in records.sessions
    ]
    challenge = read_challenge(contest.path)
    honest = decide(challenge, records)
    boasted = decide(challenge, dataclasses.replace(records, sessions=tuple(sessions)))
    assert boasted.metrics.expert_hit_rate == 1 > honest.metrics.expert_hit_rate
    assert (boasted.score, boasted.score_ci95) == (honest.score, honest.score_ci95)
    assert honest.score > 0


def test_the_cap_refuses_a_runtime_that_holds_every_expert(contest, tmp_path):
    greedy = contest.copy(tmp_path / "contest")
    greedy.append("""
        def load(weights, context, streaming=load):
            runtime = streaming(weights, context)
            runtime.cache.capacity = runtime.file.count
            list(runtime.cache.fetch(range(runtime.file.count)))
            return runtime
    """)
    assert greedy.run(expect=1).failure["code"] == "memory_limit"


def test_the_gate_refuses_a_runtime_that_skips_each_tokens_last_expert(contest, tmp_path):
    thrifty = contest.copy(tmp_path / "contest")
    thrifty.append("""
        def load(weights, context, streaming=load):
            runtime = streaming(weights, context)
            runtime.model.mixture.per_token -= 1
            return runtime
    """)
    assert thrifty.run(expect=1).failure["code"] in ("logit_drift", "wrong_token")


def test_the_baseline_evicts_the_expert_that_was_used_longest_ago(tmp_path):
    calls = [[0, 1, 2], [0], [3], [0, 2], [1]]
    assert fetch(EXAMPLE / "baseline", tmp_path, *calls) == [3, 5, 2]


@pytest.mark.parametrize("code", [EXAMPLE / "baseline", IMPROVED], ids=lambda code: code.name)
def test_a_miss_never_evicts_an_expert_that_the_same_layer_still_needs(code, tmp_path):
    assert fetch(code, tmp_path, [5, 6, 7], list(range(8))) == [3, 8, 5]


def test_only_the_improved_cache_keeps_popular_experts_through_a_sweep(tmp_path):
    calls = [[0, 1], [0, 1], [2, 3, 4, 5, 6, 7], [0, 1]]
    assert fetch(EXAMPLE / "baseline", tmp_path, *calls) == [2, 10, 7]
    assert fetch(IMPROVED, tmp_path, *calls) == [4, 8, 5]
