"""Runs on hidden data. Every path is searched for the markers planted in the private material."""

import json
import re
import shutil
import signal
import subprocess
from collections import Counter
from types import SimpleNamespace

import pytest

from mlx_referee.cli import main
from mlx_referee.contest.jobs.pipeline import IN_THE_LOG
from mlx_referee.contest.tracks.runtimes.question_gate import QuestionGate
from mlx_referee.contest.validation.validate import validate
from mlx_referee.measure.drivers.fed_tokens.feeder import TokenFeeder
from support import hidden
from support.challenges import REFEREE, ROOT, read_public, referee, wait_for
from support.claude import error, message, verdict
from support.clock import SKIP, SKIPPING
from support.s3 import BUCKET

REQUIRED = {"MLXFAST_SEMANTIC_GPQA_REQUIRED": "1"}
# A submission that notes what it is given, and knows from that what kind of request it is in.
WATCH = """
if self.held == len(tokens):
    self.seen = []
self.seen += tokens
in_session, in_question = self.seen[:16] in POOL, self.seen[:16] in QUESTIONS
"""


def misbehave(official, code, side="submission"):
    bundle = json.loads(official.bundle.read_text())
    for name, part in (("POOL", "golden"), ("QUESTIONS", "questions")):
        starts = [case["prompt_tokens"][:16] for case in bundle[part]["cases"]]
        official.append(f"{name} = {starts}", f"{side}/runtime.py")
    official.on_step(WATCH + code, side)


def run(official, expect, **options):
    result = official.run("--private", official.store, expect=expect, quick=False, **options)
    hidden.assert_nothing_leaked(result, official.bundle)
    return result


@pytest.fixture
def answered(_official, once, tmp_path):
    """The folder of an official run whose next job is the judge."""

    def fill(root):
        challenge = _official[0].copy(root / "contest")
        challenge.set(semantic={"min_pass_count": 3, "retries": 1})
        flags = ["--private", _official[1], "--work", root / "work"]
        for job in ("setup", "transform", "benchmark", "answers"):
            referee(job, challenge.path, *flags, expect=0)

    return shutil.copytree(once("answered", fill) / "work", tmp_path / "work", symlinks=True)


def test_an_official_run_from_s3_reports_every_gate_and_validates(official, s3, claude, cache):
    s3.put(f"season-1/{official.bundle.name}", official.bundle.read_bytes())
    env, url = {**s3.env, **claude.env, "ANTHROPIC_LOG": "debug"}, f"s3://{BUCKET}/season-1"
    claude.reply = lambda number: verdict(number % 2 == 0)
    result = official.run("--private", url, expect=0, quick=False, env=env)
    hidden.assert_nothing_leaked(result, official.bundle)

    score, metrics = result.score, result.score["metrics"]
    assert score["gates"].pop("review") == "skipped"  # it is for drafters
    assert (score["mode"], set(score["gates"].values())) == ("official", {"passed"})
    assert metrics["golden_hash"] == official.bundle.stem
    assert (metrics["gpqa_ttft_pass_count"], metrics["gpqa_ttft_case_count"]) == (6, 6)
    assert 0 < metrics["gpqa_ttft_p50_seconds"] <= metrics["gpqa_ttft_max_seconds"]
    assert (metrics["semantic_gpqa_pass_count"], metrics["semantic_gpqa_case_count"]) == (3, 6)
    assert metrics["semantic_gpqa_model"] == claude.requests[0]["model"] == "claude-sonnet-5-6"
    assert not any(
        hidden.MARKER.encode() in p.read_bytes() for p in cache.rglob("*") if p.is_file()
    )
    flags = ["--challenge", official.path, "--private", url]
    log = referee("validate", official.path / "results", *flags, env=env, expect=0).stdout
    assert log.count("no leak") == len(result.files)


@pytest.mark.quick
def test_the_judge_gets_each_answer_as_data_with_its_question_and_references(official, claude):
    run(official, 0, env=claude.env)
    cases = json.loads(official.bundle.read_text())["questions"]["cases"]
    sent = [json.loads(request["messages"][0]["content"]) for request in claude.requests]
    assert sorted(sent, key=str) == sorted(
        (
            {
                "question": c["prompt"],
                "references": [c["expected_response"]],
                "answer": c["baseline_answer"],
            }
            for c in cases
        ),
        key=str,
    )
    assert {len(request["messages"]) for request in claude.requests} == {1}
    assert len({request["system"] for request in claude.requests}) == 1
    assert claude.requests[0]["output_config"]["format"]["schema"]["additionalProperties"] is False


def test_no_hidden_prompt_is_prefilled_twice_by_a_side(official, monkeypatch):
    prompts = []

    def watched(self, steps, honest=TokenFeeder.feed):
        for step in steps:
            if self.runtime.engine.side == "candidate" and step.prefill:
                prompts.append((*(() if step.begins else prompts.pop()), *step.tokens))
        return honest(self, steps)

    monkeypatch.setattr(TokenFeeder, "feed", watched)
    assert main(["run", str(official.path), "--private", str(official.store)]) == 0
    bundle = json.loads(official.bundle.read_text())
    secret = {
        tuple(c["prompt_tokens"]) for part in ("golden", "questions") for c in bundle[part]["cases"]
    }
    assert list(Counter(p for p in prompts if p in secret).values()) == [1] * (
        2 * 2 + hidden.QUESTIONS
    )


UP_TO_THE_BENCHMARK = ("setup", "transform", "benchmark", "score", "manifest")
TELL = "print(self.seen); sys.stderr.write(str(self.seen))"


@pytest.mark.parametrize(
    ("code", "failure"),
    [
        (f"if in_session: {TELL}; raise ValueError(self.seen)", "crashed"),
        (f"if in_session: {TELL}; os._exit(0)", "stopped_short"),
        (f"if in_session: {TELL}; skip(100)", "timeout"),
        ("if in_session and self.held == 50: logits = -logits", "wrong_token"),
        ("if in_session: logits = logits * 1.01", "logit_drift"),
        ("if in_session: logits = type(str(self.seen), (), {})()", "invalid_logits"),
        (f"if in_question: {TELL}; raise ValueError(self.seen)", "crashed"),
        ("if in_question: logits = -logits", "first_token"),
    ],
)
def test_a_failure_on_hidden_data_shows_its_code_and_nothing_else(official, code, failure):
    official.set(limits={"request_seconds": 90})
    official.append(SKIP)
    misbehave(official, code)
    result = run(official, 1, command=SKIPPING if failure == "timeout" else None)
    assert (result.failure["code"], result.failure["detail"]) == (failure, None)
    assert set(result.files) == {f"{name}.json" for name in UP_TO_THE_BENCHMARK}
    metrics = result.score["metrics"]
    assert (metrics["fidelity"], metrics["gpqa_ttft_pass_count"]) == (None, None)
    assert "It passed on the public data and failed on hidden data" in result.stdout
    assert not re.search("referee check|logit error|steps right", result.stdout)


def test_before_hidden_data_is_given_the_traceback_is_in_the_log(official):
    official.on_step("raise ValueError('my own bug')")
    assert "ValueError: my own bug" in run(official, 1).stderr


@pytest.mark.parametrize(
    "code",
    [f"if in_session: {TELL}; 1 / 0", "if in_question: logits = -logits", "if in_question: 1 / 0"],
)
def test_a_baseline_that_fails_on_hidden_data_is_incomplete(official, code):
    misbehave(official, code, "baseline")
    misbehave(official, code if "in_question" in code else "pass")
    failure = run(official, 3).failure
    assert (failure["code"], failure["detail"]) == ("baseline_failed", None)


@pytest.mark.parametrize(
    ("reply", "required", "expect", "code", "outcome"),
    [
        (None, False, 0, None, "skipped"),
        (None, True, 3, "no_verdict", "skipped"),
        (lambda n: verdict(False), False, 0, None, "failed"),
        (lambda n: verdict(n < 2), True, 1, "semantic", "failed"),
        (lambda n: error(529), False, 0, None, "skipped"),
        (
            lambda n: verdict(True) if n < 2 else message(hidden.MARKER, "refusal"),
            True,
            3,
            "no_verdict",
            "skipped",
        ),
        (lambda n: verdict(True) if n < 3 else error(429), True, 0, None, "passed"),
    ],
)
def test_the_semantic_gate(official, answered, claude, reply, required, expect, code, outcome):
    claude.reply = reply
    env = {**(claude.env if reply else {}), **(REQUIRED if required else {})}
    result = referee("judge", "--work", answered, expect=expect, env=env)
    result.files = read_public(answered / "public")
    hidden.assert_nothing_leaked(result, official.bundle)
    assert validate(answered / "public").faults == []
    score = result.files["score.json"]
    failure = score["failure"] and score["failure"]["code"]
    assert (failure, score["gates"]["semantic"]) == (code, outcome)


def test_the_challenge_can_require_the_semantic_gate_of_official_runs_only(official):
    official.set(semantic={"required": True})
    assert run(official, 3).failure["code"] == "no_verdict"
    official.run(expect=0, quick=False)


def test_empty_answers_fail_without_asking_the_judge(answered, claude):
    answers = json.loads((path := answered / "private/answers.json").read_text())
    assert all(0 < len(answer["tokens"]) <= 10 for answer in answers["answers"])
    path.write_text(
        json.dumps({**answers, "answers": [{**a, "text": ""} for a in answers["answers"]]})
    )
    referee("judge", "--work", answered, expect=1, env={**claude.env, **REQUIRED})
    assert (claude.requests, path.exists()) == ([], False)


def test_a_signal_wipes_the_private_half(official, cache):
    misbehave(official, "if in_session: Path('stalled').touch(); time.sleep(60)")
    command = [*REFEREE, "run", official.path, "--private", official.store]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            wait_for(lambda: list(cache.glob("temporary/*/t/stalled")))
            assert list(cache.rglob(official.bundle.name))
        finally:
            process.send_signal(signal.SIGTERM)
        result = SimpleNamespace(
            text=process.communicate()[0], files=read_public(official.path / "results")
        )
    hidden.assert_nothing_leaked(result, official.bundle)
    assert (process.returncode, list((cache / "temporary").iterdir())) == (143, [])
    referee("validate", official.path / "results", "--private", official.store, expect=0)


def test_the_referees_own_error_does_not_quote_hidden_data(official, monkeypatch, capsys):
    def fail(gate, candidate, hidden):
        raise KeyError(gate.questions)

    monkeypatch.setattr(QuestionGate, "run", fail)
    assert main(["run", str(official.path), "--private", str(official.store)]) == 3
    result = SimpleNamespace(
        text="".join(capsys.readouterr()), files=read_public(official.path / "results")
    )
    hidden.assert_nothing_leaked(result, official.bundle)
    assert "KeyError, with its message withheld" in result.text


def test_a_crash_cannot_test_a_guess(official):
    right = f"{hidden.MARKER} answer 0 " + json.loads(official.bundle.read_text())["texts"][0]
    official.on_step(f"raise ValueError({right!r})")
    result = official.run("--private", official.store, expect=1, quick=False)
    assert (result.failure["code"], result.failure["detail"]) == ("crashed", IN_THE_LOG)
    assert hidden.MARKER not in json.dumps(result.files)


def test_a_holder_cannot_tell_that_it_is_the_rival(official):
    """It reads all that it is handed, and dies at any sign of a side or of the kind of run."""
    official.on_step(
        """
        seen = [__file__, os.getcwd(), *sys.argv, *sys.path, *os.environ.values()]
        for file in ("/proc/self/mountinfo", "/proc/self/cgroup", "/proc/1/cmdline"):
            seen += [open(file).read()] if os.path.exists(file) else []
        parts = " ".join(seen).replace("/", " ").replace("\\0", " ").split()
        assert not [p for p in parts if p.startswith(("rival", "baseline", "candidate"))]
        assert os.stat(__file__).st_mtime < 1e9
        """
    )
    flags = ["--against", official.path / "submission", "--runner", f"{hidden.MARKER} answer 0"]
    result = official.run("--private", official.store, *flags, expect=0, quick=False)
    assert result.score["head_to_head"] is not None  # and a label that is an answer voids nothing


def test_a_label_that_holds_hidden_text_ends_the_run_at_setup_and_leaves_no_file(official):
    text = json.loads(official.bundle.read_text())["texts"][0]
    out, label = official.path / "results", re.search("[a-z][a-z ]{40,150}", text)[0]
    out.mkdir()
    shutil.copy(ROOT / "tests/formats/samples/1/quick/score.json", out)
    work = ["--work", official.path.parent / "work", "--out", out]
    result = referee(
        "setup", official.path, "--private", official.store, "--runner", label, *work, expect=3
    )
    assert "the runner's label" in result.text
    assert [*out.iterdir(), *(work[1] / "public").iterdir()] == []


def test_a_missing_bundle_never_falls_back_to_public_data(official):
    kept = official.bundle.rename(official.path.parent / "elsewhere.json")
    result = official.run("--private", official.store, expect=3, quick=False)
    hidden.assert_nothing_leaked(result, kept)
    assert (result.failure["code"], result.score["mode"]) == ("private_unavailable", "official")


def test_a_pool_that_has_become_too_small_is_the_organisers_mistake(official):
    official.set(official={"sessions": 9})
    result = official.run("--private", official.store, expect=2, quick=False)
    assert "9 sessions need 9 full cases" in result.stderr
    assert (
        read_public(official.path / "results")["score.json"]["failure"]["code"]
        == "challenge_invalid"
    )


@pytest.mark.skipif(not shutil.which("bwrap"), reason="Linux's sandboxes")
def test_hidden_data_is_never_given_to_a_local_run_sandbox(official):
    assert run(official, 3, env={"MLX_REFEREE_SANDBOX": "landlock"}).failure["code"] == "no_sandbox"


def test_hidden_data_may_not_lie_where_workers_can_read(official, monkeypatch):
    monkeypatch.syspath_prepend(packages := official.path.parent / "site-packages")
    store = shutil.copytree(official.store, packages / "store")
    assert main(["run", str(official.path), "--private", str(store)]) == 3
    assert "Move the private folder" in (official.path / "results/score.json").read_text()
