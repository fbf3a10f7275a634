import json
import re

import pytest

from mlx_referee.contest.commands.profile import TRACE_START, self_seconds
from mlx_referee.protocol import Span
from support.challenges import SUBMISSIONS, commit_all, referee

SHORT_LAST_CHUNK = """
if len(tokens) == self.held: self.odd = False
if 1 < len(tokens) < 16 and self.held != 40: self.odd = True
if self.odd and len(tokens) == 1: logits = logits * 1.2
"""


def check(challenge, *flags, expect):
    return referee("check", challenge.path, *flags, expect=expect)


def test_what_a_failing_submission_printed_is_shown_once(challenge):
    challenge.append("print('last ' + 'words'); raise ValueError", "submission/transform.py")
    assert check(challenge, expect=1).text.count("last words") == 1


@pytest.mark.quick
def test_it_runs_the_gates_shows_what_was_printed_and_times_nothing(challenge):
    challenge.on_step("if self.held == 41: print('held', self.held, '##[error]')")
    challenge.append("print('transforming')", "submission/transform.py")
    result = check(challenge, expect=0)
    assert re.search(r"Fidelity .* mean logit error .* passed", result.stdout)
    assert re.search(r"Other lengths .* passed", result.stdout)
    assert re.search(r"First token .* skipped", result.stdout)
    assert "  | held 41 #?[error]" in result.stderr
    assert "  | transforming" in result.stderr
    assert "Timing" not in result.text
    assert not (challenge.path / "results").exists()


@pytest.mark.parametrize(
    ("fault", "shape"),
    [
        ("logits = logits.astype(mx.bfloat16)", "steady noise"),
        ("logits = logits * (1 + self.held / 5000)", "it grows with the position"),
        ("if self.held > 300: logits = logits * 1.2", "a jump at position 30"),
        ("self.n = (len(tokens) == 1) * (getattr(self, 'n', 0) + 1)\nif self.n > 3 and self.held > 40: logits = logits * 1.2", "a jump at decode step"),
        (SHORT_LAST_CHUNK, "only after prompts of some lengths"),
        ("if len(tokens) == 16: logits = logits * 0", "only prefill chunks"),
        ("logits = mx.maximum(logits, 0)", "only the rare tokens"),
        ("logits = -logits", "far off everywhere"),
    ],
)  # fmt: skip
def test_a_failure_names_the_shape_of_the_error_and_tabulates_it(challenge, fault, shape):
    challenge.set(workload={"question_tokens": 400})
    challenge.on_step(fault)
    text = check(challenge, "--full", expect=1).stdout
    assert f"Shape: {shape}" in text, text
    assert re.search(r"Position +Your error +Baseline", text)
    assert re.search(r"Prompt length\n(.*\n)*.* 40 +[\d.e-]+ +[\d.e-]+\n", text)


def test_right_tokens_with_drifting_logits_do_not_fail_correctness(challenge):
    challenge.on_step("logits = logits * 1.01")
    assert re.search(
        r"Correctness .* skipped.*\n.*Fidelity .* failed", check(challenge, expect=1).stdout
    )
    gates = challenge.run(expect=1).score["gates"]
    assert (gates["correctness"], gates["fidelity"]) == ("skipped", "failed")


def test_it_exits_as_run_does(challenge):
    assert (
        "NotImplementedError"
        in check(challenge, "--submission", SUBMISSIONS / "crash", expect=1).text
    )
    check(challenge, "--submission", challenge.path / "nowhere", expect=2)
    check(challenge, "--ref", commit_all(challenge.path), expect=0)
    challenge.on_step("1 / 0", "baseline")
    assert "baseline_failed" in check(challenge, expect=3).text


def test_it_applies_the_first_token_gate(challenge, tmp_path):
    (tmp_path / "asked.csv").write_text("question\nWhat makes the tides?\n")
    referee("golden", challenge.path, "--questions", tmp_path / "asked.csv", expect=0)
    assert re.search(r"First token .* passed", check(challenge, expect=0).stdout)

    (asked,) = json.loads((challenge.path / "public/questions.json").read_text())["cases"]
    challenge.on_step(f"if tokens == {asked['prompt_tokens'][:16]}: 1 / 0", "baseline")
    assert "baseline_failed" in check(challenge, expect=3).text


def test_a_drafter_is_checked_by_its_short_replay(drafting):
    assert "Tau" in check(drafting, expect=0).stdout


def test_profile_says_where_a_step_goes_and_writes_a_trace(challenge, tmp_path):
    challenge.append("""
        def burn():
            time.sleep(0.05)
    """)
    challenge.on_step("burn()")
    result = referee("profile", challenge.path, "--out", tmp_path / "trace.json", expect=0)
    assert (tmp_path / "trace.json").read_text().startswith(f"{TRACE_START}Prefill chunk")
    assert re.search(r"Decode step .* ms: Python .* evaluating .* handing over", result.stdout)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    burns = [event for event in events if event["name"] == "burn (runtime.py)"]
    assert [(event["ph"], event["dur"] >= 50_000) for event in burns] == [("X", True)] * 2
    assert any("Runtime._attend" in event["name"] for event in events)


def test_self_time_leaves_out_the_functions_that_were_called():
    spans = [("leaf", 1, 2), ("leaf", 3, 5), ("middle", 0.5, 6), ("leaf", 7, 8), ("top", 0, 10)]
    own = self_seconds([Span(*span) for span in spans])
    assert own == {"leaf": 4, "middle": 2.5, "top": 3.5}


def test_a_command_runs_with_the_workers_blas_threads_and_weights(challenge, tmp_path):
    (tmp_path / "mine.py").write_text("""
import ctypes, os, sys
from referee_worker import context, weights
import runtime
print(runtime.load(weights, context).begin([1, 2]).shape, os.environ["OPENBLAS_NUM_THREADS"])
print(sys.platform != "linux" or hasattr(ctypes.CDLL(None), "cblas_sgemm"))
sys.exit(7)
""")
    result = referee("profile", challenge.path, "--exec", f"python {tmp_path}/mine.py", expect=7)
    assert result.stdout.split("\n")[:2] == ["(512,) 1", "True"]
    assert "not in the sandbox" in result.stderr
