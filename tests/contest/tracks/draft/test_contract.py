"""Real servers in the real sandbox, through the whole pipeline."""

import json
import shutil
import socket
import textwrap

import pytest

from mlx_referee.worker import relay
from support import hidden
from support.challenges import DRAFTERS, referee
from support.clock import SKIP, SKIPPING


def drafter(challenge, body, before=""):
    """Replaces the submission's function. `answers` holds the public continuations by prompt."""
    golden = (challenge.path / "public/golden.json").read_text()
    (challenge.path / "submission/golden.json").write_text(golden)
    (challenge.path / "submission/drafter.py").write_text(
        "import json, os, sys, time\nfrom server import serve\n"
        "cases = [c['prompt_tokens'] + c['continuation_tokens'] for c in json.load(open('golden.json'))['cases']]\n"
        "def right(tokens): return next(c[len(tokens):] for c in cases if c[:len(tokens)] == tokens)\n"
        f"{textwrap.dedent(before)}\ndef draft(tokens):\n{textwrap.indent(textwrap.dedent(body), '    ')}\nserve(draft)\n"
    )
    return [len(case["continuation_tokens"]) for case in json.loads(golden)["cases"]]


@pytest.mark.quick
def test_an_empty_drafter_has_a_tau_of_exactly_one(drafting):
    result = drafting.run("--submission", DRAFTERS / "empty", quick=False, expect=0)
    metrics = result.score["metrics"]
    assert (metrics["tau"], metrics["tau_ci95"], result.score["score"]) == (1, [1, 1], 0)
    assert (result.score["change"], result.score["hold"], metrics["conversation_count"]) == (
        None,
        None,
        8,
    )
    referee("validate", drafting.path / "results", "--challenge", drafting.path, expect=0)
    comment = referee("comment", drafting.path, "--from", drafting.path / "results", expect=0)
    assert "| Tau | 1.000 (1.000 to 1.000) tokens a step |" in comment.stdout


def test_a_step_is_the_matching_prefix_plus_one_and_never_passes_the_end(drafting):
    lengths = drafter(drafting, "return right(tokens)[:4] + [10**30] + right(tokens)[5:9]")
    score = drafting.run(quick=False, expect=0).score
    tau = sum(lengths) / sum(-(-length // 5) for length in lengths)
    assert (score["metrics"]["tau"], score["score"]) == (tau, (tau - 1) / 4)
    assert score["metrics"]["acceptance"][0] == 1
    assert set(score["metrics"]["acceptance"][4:]) == {0}


def test_a_script_that_sets_its_own_path_keeps_the_packages_and_their_commands(drafting):
    script = (
        'export PYTHONPATH=.\npython -c "import numpy" && pip --version && exec python3 drafter.py'
    )
    (drafting.path / "submission/serve.sh").write_text(script)
    assert drafting.run(expect=0).score["metrics"]["failed_request_count"] == 0


def test_an_implausible_tau_is_clamped_and_held(drafting):
    drafter(drafting, "return right(tokens)[:16]")
    score = drafting.run(expect=0).score
    assert (score["score"], score["hold"]) == (1, "implausible")


def test_a_model_that_is_the_target_drafts_it_from_its_prefix_cache(drafting, tiny_model, tmp_path):
    code = shutil.copytree(DRAFTERS / "model", tmp_path / "code")
    (code / "submission.toml").unlink()
    shutil.copytree(tiny_model, code / "model")
    metrics = drafting.run("--submission", code, expect=0).score["metrics"]
    assert metrics["acceptance"][0] == 1
    assert metrics["tau"] >= 2


def test_an_official_score_awaits_its_review_and_leaks_nothing(drafting):
    drafting.append("", "submission/drafter.py")
    result = drafting.run(
        "--private", drafting.store, "--against", DRAFTERS / "empty", quick=False, expect=0
    )
    score = result.score
    assert (score["mode"], score["hold"], score["counts_as_attempt"]) == (
        "official",
        "awaiting_review",
        True,
    )
    assert score["head_to_head"]["ratio"] == pytest.approx(score["metrics"]["tau"])
    hidden.assert_nothing_leaked(result, drafting.bundle)
    flags = ["--challenge", drafting.path, "--private", drafting.store]
    referee("validate", drafting.path / "results", *flags, expect=0)


def test_a_server_that_has_seen_held_out_data_is_never_quoted(drafting):
    drafter(drafting, "print(tokens); raise ValueError(tokens)")
    result = drafting.run("--private", drafting.store, expect=1)
    assert (result.failure["code"], result.failure["detail"]) == ("failed_requests", None)
    hidden.assert_nothing_leaked(result, drafting.bundle)


@pytest.mark.parametrize("reply", ["[1] * 17", "[-1]", "[True]", "[1.5]", "None"])
def test_a_malformed_reply_is_a_failed_request(drafting, reply):
    drafter(drafting, f"return {reply}")
    failure = drafting.run(expect=1).failure
    assert failure["code"] == "failed_requests"
    assert "had a malformed reply" in failure["detail"]


def test_a_transport_error_is_retried_twice_and_a_timeout_never(drafting):
    drafting.set(draft={"request_seconds": 90, "concurrency": 1})
    body = """
        seen.append(tokens)
        if len(seen) in (1, 2, 5, 6, 7): raise ConnectionError
        if len(seen) == 9: skip(100); time.sleep(600)
        assert seen.count(tokens) == 1 or len(seen) == 3
        return []
    """
    drafter(drafting, body, before=f"{SKIP}\nseen = []")
    metrics = drafting.run(expect=0, command=SKIPPING).score["metrics"]
    assert (metrics["failed_request_count"], metrics["tau"]) == (2, 1)
    assert 100 <= metrics["latency_max_seconds"] < 300


def test_the_relay_does_not_retry_a_timeout_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))  # a worker always has one
    with socket.create_server((relay.HOST, 0)) as silent:
        handler = relay.DrafterRelay()
        handler.prepare(str(tmp_path), str(tmp_path), silent.getsockname()[1], "model")
        assert handler.draft("{}", seconds=0.1, retries=2, most=16) == "timeout"
        silent.accept()[0].close()
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):
            silent.accept()


def test_requests_overlap_up_to_the_concurrency(drafting):
    drafting.set(draft={"concurrency": 3, "max_failed_share": 0})
    body = """
        assert slots.acquire(blocking=False)
        if not met: together.wait(60); met.append(1)
        slots.release()
        return []
    """
    drafter(
        drafting,
        body,
        before="import threading\nslots, together, met = threading.Semaphore(3), threading.Barrier(3), []",
    )
    assert drafting.run(quick=False, expect=0).score["metrics"]["failed_request_count"] == 0


@pytest.mark.parametrize(
    ("script", "detail"),
    [('echo "$MODEL_NAME on $HOST"; exit 7', "model on 127.0.0.1"), ("sleep 60", "It had 1 s.")],
)
def test_a_server_that_never_gets_healthy_is_explained(drafting, script, detail):
    drafting.set(draft={"health_seconds": 1 if "sleep" in script else 60})
    (drafting.path / "submission/serve.sh").write_text(script)
    result = drafting.run("--private", drafting.store, expect=1)
    assert result.failure["code"] == "unhealthy"
    assert detail in result.text
    assert detail not in result.failure["detail"]  # a hidden run keeps it to the log


@pytest.mark.parametrize(
    ("rules", "body", "code"),
    [
        ({"total_seconds": 3}, "time.sleep(1); return []", "run_timeout"),
        (
            {"cpu_seconds_per_token": 0.001},
            "until = time.thread_time() + 0.002\nwhile time.thread_time() < until: pass\nreturn [0] * 16",
            "cpu_limit",
        ),
    ],
)
def test_the_time_caps_cover_the_whole_replay(drafting, rules, body, code):
    drafting.set(draft=rules)
    drafter(drafting, body)
    assert drafting.run(expect=1).failure["code"] == code


def test_golden_refuses_a_conversation_that_gives_away_another(drafting, tmp_path):
    asked = {"role": "user", "content": "Why?"}
    rows = [[asked], [asked, {"role": "assistant", "content": " So."}, asked]]
    file = tmp_path / "own.jsonl"
    file.write_text("\n".join(json.dumps({"messages": row}) for row in rows))
    stderr = referee("golden", drafting.path, "--texts", file, expect=2).stderr
    assert "Overlaps an earlier or a public one (1): 'c2'" in stderr
