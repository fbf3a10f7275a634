import json
import re

import pytest

from mlx_referee.cli import main
from mlx_referee.formats.records import SessionRecord
from support.challenges import IN_A_SESSION, SUBMISSIONS, read_public
from support.clock import SKIP, SKIPPING

PIPE = 'int(os.environ["MLX_REFEREE_PIPE"].split(",")[1])'


def test_the_honest_optimisation_agrees_with_the_mlx_lm_baseline(initialised, tmp_path):
    challenge = initialised.copy(tmp_path / "contest")
    challenge.set(quick={"sessions": 2}, score={"decode_floor": 0, "prefill_floor": 0})
    result = challenge.run("--submission", SUBMISSIONS / "faster", expect=0)
    assert result.score["gates"]["correctness"] == result.score["gates"]["fidelity"] == "passed"


def test_a_wrong_token_is_shown_with_its_step_its_text_and_the_gap(challenge):
    result = challenge.run("--submission", SUBMISSIONS / "wrong", expect=1)
    assert (result.failure["code"], result.failure["gate"]) == ("wrong_token", "correctness")
    assert result.score["metrics"]["passed_correctness"] is False
    expected = json.loads((challenge.path / "public/golden.json").read_text())["cases"][0]["steps"][
        1
    ]
    assert "step 1 of 8, after " in result.stdout
    assert re.search(rf"expected ['\"].+ \(token {expected['expected']}\)", result.stdout)
    assert re.search(r"actual +['\"].+ \(token \d+\)", result.stdout)
    assert re.search(r"logit gap: .* \d+\.\d{4}", result.stdout)


def test_a_slow_submission_fails_its_floor(challenge):
    challenge.set(quick={"sessions": 4}, score={"decode_floor": 0.95})
    challenge.set(limits={"request_seconds": 1e5, "run_seconds": 1e6})
    challenge.use("slow")
    challenge.append(f"{SKIP}\ntime.sleep = lambda seconds: skip(1000 * seconds)")  # beyond noise
    result = challenge.run(expect=1, command=SKIPPING)
    assert (result.failure["code"], result.failure["gate"]) == ("below_floor", "floor")
    assert result.score["metrics"]["passed_decode_speedup_floor"] is False
    assert result.score["metrics"]["decode_seconds_per_token"] >= 100  # it sleeps that long


def test_a_crash_shows_the_contestants_own_traceback(challenge):
    result = challenge.run("--submission", SUBMISSIONS / "crash", expect=1)
    assert result.failure["code"] == "crashed"
    assert re.search(r'File "submission/runtime.py", line \d+, in step', result.stdout)
    assert "NotImplementedError: decode is not written yet" in result.stdout
    assert "mlx_referee" not in result.failure["detail"]


@pytest.mark.parametrize(("fixture", "code"), [("hang", "timeout"), ("short", "stopped_short")])
def test_a_submission_that_stops_answering_fails(challenge, fixture, code):
    challenge.set(limits={"request_seconds": 90})
    challenge.use(fixture)
    if fixture == "hang":
        challenge.append(f"{SKIP}\nthreading.Event.wait = lambda self: skip(100)")
    result = challenge.run(expect=1, command=SKIPPING)
    assert (result.failure["code"], result.score["score"]) == (code, None)
    assert result.score["gates"]["correctness"] == "skipped"


@pytest.mark.parametrize(
    ("code", "failure", "detail"),
    [
        ("logits = logits * 1.01", "logit_drift", "the limit is 0.015"),
        ("logits = logits[None]", "invalid_logits", "shape (1, 512)"),
        ("logits = dict(best=1)", "invalid_logits", "returned dict"),
        ("logits = logits[:4]", "invalid_logits", "too few"),
        ("import ctypes; ctypes.string_at(0)", "crashed", "SIGSEGV"),
        (f"os.write({PIPE}, b'\\0\\0\\0\\2[]')", "protocol_violation", "malformed"),
        (f"""os.write({PIPE}, b'\\0\\0\\0\\14{{"nonce":""}}')""", "protocol_violation", "belong"),
    ],
)
def test_each_kind_of_bad_answer_has_its_code(challenge, code, failure, detail):
    challenge.on_step(f"if self.held == 40: {code}")
    found = challenge.run(expect=1).failure
    assert found["code"] == failure
    assert detail in found["detail"]


@pytest.mark.quick
def test_being_right_only_in_the_gate_fails_in_the_timed_sessions(challenge):
    challenge.on_step(f"{IN_A_SESSION} and self.held == 47: logits = -logits")
    result = challenge.run(expect=1)
    assert result.files["benchmark.json"]["public_gate"]["passed"]
    assert result.failure["code"] == "wrong_token"
    assert "step 7 of 8" in result.failure["detail"]
    assert result.score["metrics"]["fidelity"] is None  # the gate's figures passed


def test_what_a_worker_prints_is_never_a_log_line(challenge):
    challenge.on_step("print('::error::planted \\x1b[2J ##[error]x [bold]'); os._exit(3)")
    text = challenge.run(expect=1).text
    assert "planted" in text
    assert "[bold]" in text
    assert not re.search(r"(?m)^\s*::|##\[|\x1b", text)


def test_counters_are_filtered_rounded_and_cover_only_timed_requests(challenge):
    challenge.on_step("self.read = getattr(self, 'read', 0) + 1001 * len(tokens)")
    challenge.append(
        "Runtime.counters = lambda self: {'expert_bytes_read': self.read, 'planted': 1}"
    )
    result = challenge.run(expect=0)
    assert result.score["metrics"]["expert_bytes_read"] == 47_000
    assert "planted" not in json.dumps(result.files)


@pytest.mark.parametrize("fault", ["logits = -logits", "1 / 0"])
def test_a_fault_that_the_baseline_shares_is_not_the_contestants(challenge, fault):
    challenge.on_step(fault, "baseline")
    assert challenge.run(expect=3).failure["code"] == "baseline_failed"
    challenge.on_step(fault)
    result = challenge.run(expect=3)
    assert (result.failure["code"], result.score["status"]) == ("baseline_failed", "incomplete")


def test_a_run_too_long_for_its_traces_leaves_them_out(challenge, monkeypatch):
    monkeypatch.setattr(SessionRecord, "MAX_BYTES", 3000)  # its two traces alone take 1,900
    assert main(["run", str(challenge.path), "--quick"]) == 0
    session = read_public(challenge.path / "results")["session-000.json"]
    assert session["candidate"]["requests"][0]["trace"] is None
