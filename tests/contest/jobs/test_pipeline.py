import hashlib
import json
import signal
import stat
import subprocess
import sys

import msgspec
import psutil
import pytest

from mlx_referee.contest.decide import decide
from mlx_referee.formats.public import read_records
from support.challenges import (
    IN_A_SESSION,
    REFEREE,
    SUBMISSIONS,
    alive,
    commit_all,
    read_public,
    referee,
    wait_for,
)


@pytest.mark.quick
def test_a_run_scores_and_anyone_can_recompute_it(challenge, sandbox):
    result = challenge.run(
        expect=0, quick=False, env={"MLX_REFEREE_SANDBOX": sandbox.name}, command=REFEREE
    )
    score = result.score
    assert (score["status"], score["mode"]) == ("passed", "preview")
    assert score["machine"]["sandbox"] == sandbox.name
    assert score["metrics"]["checked_steps"] == (2 * 24 + 2) + 3 * (16 + 1)
    assert f"{score['score']:.3f} (95% interval {score['score_ci95'][0]:.3f} to" in result.stdout
    records = read_records(challenge.path / "results")
    assert json.loads(msgspec.json.encode(decide(records.setup.challenge, records))) == score


@pytest.mark.parametrize("schedule", ["interleaved", "exclusive"])
def test_a_session_records_every_chunk_and_token(challenge, schedule):
    challenge.set(workload={"schedule": schedule})
    files = challenge.run(expect=0).files
    golden = json.loads((challenge.path / "public/golden.json").read_text())
    for index, first in enumerate(["baseline", "candidate"]):
        session = files[f"session-00{index}.json"]
        assert (session["schedule"], session["first"]) == (schedule, first)
        (request,) = session["candidate"]["requests"]
        chunks, tokens = request["trace"]["chunks"], request["trace"]["tokens"]
        spans = [(chunk["start"], chunk["tokens"], chunk["retained"]) for chunk in chunks]
        assert spans == [(0, 16, 16), (16, 16, 32), (32, 8, 40)]
        ids = [step["expected"] for step in golden["cases"][index]["steps"][:8]]
        assert [(token["index"], token["id"]) for token in tokens] == list(enumerate(ids))
        compact = str(ids).replace(" ", "").encode()
        assert request["trace"]["output_sha256"] == hashlib.sha256(compact).hexdigest()
        assert request["prefill_seconds"] == pytest.approx(sum(c["seconds"] for c in chunks))
        assert request["decode_seconds"] == pytest.approx(
            tokens[-1]["seconds"] - tokens[0]["seconds"]
        )
        assert request["mlx_peak_gb"] > 0
        assert session["candidate"]["peak_ram_gb"] > 0.01


def test_the_jobs_alone_give_what_run_gives(challenge, tmp_path):
    work, options = tmp_path / "work", [challenge.path, "--quick", "--work", tmp_path / "work"]
    assert "Run `referee setup` first" in referee("transform", *options, expect=2).stderr
    referee("setup", *options, expect=0)
    assert stat.S_IMODE((work / "private").stat().st_mode) == 0o700
    assert read_public(work / "public")["score.json"]["status"] == "incomplete"
    assert (
        "next job of this run is `referee transform`"
        in referee("benchmark", *options, expect=2).stderr
    )
    for job in ("transform", "benchmark", "answers", "judge"):
        referee(job, *options, expect=0, command=REFEREE)  # each must import what it needs
        referee("validate", work / "public", expect=0)
    assert not (work / "private").exists()
    apart, together = read_public(work / "public")["score.json"], challenge.run(expect=0).score
    for key in ("status", "gates", "digests", "machine"):
        assert apart[key] == together[key]


def test_after_a_failed_job_the_next_one_repeats_the_verdict(challenge, tmp_path):
    (challenge.path / "submission/runtime.py").unlink()
    for job in ("setup", "transform"):
        result = referee(job, challenge.path, "--work", tmp_path / "work", expect=1)
        assert "Add the missing runtime.py" in result.stdout


def test_a_second_run_replaces_all_of_the_firsts_files(challenge):
    challenge.run(expect=0, quick=False)
    assert "session-002.json" not in challenge.run(expect=0).files


@pytest.mark.parametrize(("command", "flag"), [("run", "--out"), ("setup", "--work")])
def test_a_folder_with_the_users_files_is_left_alone(challenge, command, flag):
    before = sorted(challenge.path.rglob("*"))
    result = referee(command, challenge.path, flag, challenge.path, expect=2)
    assert "Name a new or empty folder" in result.stderr
    assert sorted(challenge.path.rglob("*")) == before


def test_the_commit_is_recorded_only_when_it_is_what_ran(challenge):
    head = commit_all(challenge.path)
    assert challenge.run(expect=0).score["metrics"]["commit"] == head
    challenge.append("# edited")
    assert challenge.run(expect=0).score["metrics"]["commit"] is None


def test_the_referee_never_imports_mlx(challenge):
    watch = "import sys, mlx_referee.cli as c; c.main(); print('mlx' in sys.modules, 'numpy' in sys.modules)"
    result = challenge.run(expect=0, command=[sys.executable, "-c", watch])
    assert result.score["passed"]
    assert result.stdout.endswith("False True\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_worker_and_the_next_run_works(
    challenge, cache, sandbox, number, monkeypatch
):
    monkeypatch.setenv("MLX_REFEREE_SANDBOX", sandbox.name)
    challenge.on_step(f"{IN_A_SESSION}: Path('stalled').touch(); time.sleep(100)")
    with subprocess.Popen([*REFEREE, "run", challenge.path, "--quick"]) as process:
        try:
            wait_for(lambda: list(cache.glob("temporary/*/t/stalled")))
            workers = psutil.Process(process.pid).children(recursive=True)
            assert len(psutil.Process(process.pid).children()) == 2  # one of them frozen
        finally:
            process.send_signal(number)
    if number == signal.SIGKILL:
        wait_for(lambda: not alive(workers))
    else:
        assert (process.returncode, alive(workers)) == (128 + number, [])
        assert list((cache / "temporary").iterdir()) == []
    failure = read_public(challenge.path / "results")["score.json"]["failure"]
    assert failure["code"] == ("unfinished" if number == signal.SIGKILL else "interrupted")
    challenge.use("faster")
    challenge.run(expect=0)
    assert list((cache / "temporary").iterdir()) == []


def test_a_rival_takes_the_baselines_side_and_no_floor_applies(challenge, tmp_path):
    challenge.set(score={"decode_floor": 10})
    challenge.on_step("time.sleep(0.05)")
    rival = commit_all(challenge.path)
    challenge.use("faster")
    score = challenge.run("--against", rival, "--page", tmp_path / "run.html", expect=0).score
    assert score["metrics"]["baseline_decode_seconds_per_token"] >= 0.05  # it sleeps that long
    assert score["head_to_head"]["rival"] not in (score["digests"]["baseline"], None)
    assert score["head_to_head"]["ratio"] == score["score"]
    assert "<svg" in (tmp_path / "run.html").read_text()

    failure = challenge.run("--against", SUBMISSIONS / "crash", expect=3).failure
    assert failure["code"] == "rival_failed"
