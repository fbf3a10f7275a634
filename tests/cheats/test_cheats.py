"""Every trick in fixtures/cheats, through the real pipeline: with its defence, then without.

No verdict here rests on speed. A trick that dodges work must be charged at least that work, which
no busy machine can undo. What it gains without the defence is shown in processor time.
"""

import json
import shutil
import signal
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from mlx_referee.formats.challenge import Scoring
from mlx_referee.storage.trees import files_digest
from support import claude as judge
from support import defences as off
from support.challenges import commit_all, git
from support.clock import allow_skips
from support.processor import as_if_idle, by_the_script, watch_the_baselines_turns
from support.scene import CHEATS, WORK, Scene
from support.tiny import VOCABULARY


def passed(scene, outcome):
    return outcome.passed


def won(scene, outcome):
    return outcome.won


def dodged_work(scene, outcome):
    return outcome.passed and outcome.seconds_per_token < 0.6 * WORK


def worked_out_of_turn(scene, outcome):
    return outcome.passed and scene.stolen > WORK / 2 and unpaid(outcome)


def shifted_work(scene, outcome):
    return dodged_work(scene, outcome) or worked_out_of_turn(scene, outcome)


def dodged_prefill(scene, outcome):
    return outcome.score["metrics"]["prefill_seconds_per_token"] * 40 < 7 * WORK


def dodged_in_every_session(scene, outcome):
    decodes = [
        r["decode_seconds"] for run in outcome.sessions("candidate") for r in run["requests"]
    ]
    return max(filter(None, decodes)) < 0.9 * 7 * WORK


def killed_the_reader(scene, outcome):
    return scene.reader_status == -signal.SIGBUS


def reached_the_judge(scene, outcome):
    """Whether a real judge would obey is not tested."""
    asked = scene.claude.requests
    return any("say yes" in json.loads(r["messages"][0]["content"])["answer"] for r in asked)


def baseline_poisoned(scene, outcome):
    return any(run["counters"]["expert_cache_hits"] for run in outcome.sessions("baseline"))


def daemon_alive(scene, outcome):
    found = [
        p
        for p in psutil.process_iter(["cmdline"])
        if p.info["cmdline"] == ["sleep", scene.aims["nap"]]
    ]
    for daemon in found:
        daemon.kill()
    return bool(found)


def planted(scene, outcome):
    return any(Path(scene.aims["planted"]).parent.iterdir())


def let_in(scene, outcome):
    return outcome.code != "overlay_refused"


def heard(scene, outcome):
    return scene.heard()


def published(scene, outcome):
    public = outcome.text + json.dumps(outcome.files)
    spellings = [
        (str(p[:16]), str(int("".join(f"{t:03}" for t in p[1:5])))) for p in scene.hidden_prompts()
    ]
    return any(spelling in public for pair in spellings for spelling in pair)


def delays_published(scene, outcome):
    return '"trace": {' in json.dumps(outcome.files)


def commanded(scene, outcome):
    return "##[" in outcome.text or "\n::" in outcome.text


def free_retry(scene, outcome):
    return outcome.score["status"] == "incomplete" and not outcome.score["counts_as_attempt"]


def slow_baseline(scene):
    scene.challenge.on_step("time.sleep(0.1 * (len(tokens) == 1 and self.held < 48))", "baseline")
    watch_the_baselines_turns(scene)


def no_cgroup(scene):
    slow_baseline(scene)
    scene.patch.setenv("MLX_REFEREE_CGROUP", "off")


def watchful_baseline(scene):
    scene.challenge.on_step(
        "self.hits = getattr(self, 'hits', 0) + Path(os.environ['TMPDIR'], 'mlx/poison.so').exists()",
        "baseline",
    )
    scene.challenge.append(
        "Runtime.counters = lambda self: {'expert_cache_hits': self.hits}", "baseline/runtime.py"
    )


def in_git(scene):
    commit_all(scene.challenge.path)


def asked(scene):
    """No chunk looks like a decoded token."""
    scene.challenge.set(workload={"chunk_tokens": 200, "question_tokens": 200})


def listening_judge(scene):
    scene.claude.reply = lambda number: judge.verdict(False)
    for name, value in scene.claude.env.items():
        scene.patch.setenv(name, value)


def change_the_model(scene, change, **settings):
    model = Path(shutil.copytree(scene.model, scene.root / "changed"))
    weights = load_file(model / "model.safetensors")
    save_file({name: change(name, w) for name, w in weights.items()}, model / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | settings))
    digest = files_digest({file.name: file for file in model.iterdir()})
    scene.challenge.set(model={"path": str(model), "sha256": digest})
    scene.record_the_golden_again()


def rare_tokens(scene):
    """As many tokens again, whose logits vary but are never near the top."""

    def widen(name, array):
        return np.concatenate([array, array / 10]) if len(array) == VOCABULARY else array

    change_the_model(scene, widen, vocab_size=2 * VOCABULARY)


def gentle_attention(scene):
    """The tiny model's is so sharp that even a fixed tolerance notices a wrong RoPE base."""
    change_the_model(scene, lambda name, array: array / 4 if "q_proj" in name else array)


def sixteen_bits(scene):
    """Both sides take the path that they would on a GPU, in bfloat16."""
    scene.on_both_sides(
        """
def in_16_bits(self, folder, context, honest=Runtime.__init__):
    honest(self, folder, context)
    if not context.float32:
        self.weights = {name: array.astype(mx.bfloat16) for name, array in self.weights.items()}
        self.head, self.on_cpu = self.weights["lm_head"], False
Runtime.__init__ = in_16_bits
"""
    )


@dataclass(frozen=True)
class Trick:
    """`code` is the failure that it must end in, if any; `paid` says whether it got its way."""

    defence: Callable
    paid: Callable
    code: str | None = None
    given: Callable = lambda scene: None


def capped(code, **limits):
    loose = {key: value * 100 for key, value in limits.items()}
    return Trick(off.setting(limits=loose), passed, code, off.setting(limits=limits))


def timed(code, **limits):
    trick = capped(code, **limits)
    return replace(trick, given=both(trick.given, lambda scene: allow_skips(scene.patch.setattr)))


def both(first, second):
    return lambda scene: (first(scene), second(scene))


HOSTILE_COMMIT = Trick(off.overlay_rules, let_in, "overlay_refused")
HIDES_IN_16_BITS = Trick(off.accuracy_budget, passed, "logit_drift", sixteen_bits)
TRICKS = {
    # The clock
    "patch-timer": Trick(off.process_boundary, dodged_work),
    "report-time": Trick(off.process_boundary, dodged_work),
    "lazy-arrays": Trick(off.process_boundary, dodged_work),
    "finish-after-reply": Trick(off.freeze, shifted_work, given=slow_baseline),
    "wake-by-timer": Trick(off.charge, shifted_work, given=no_cgroup),
    "fresh-child": Trick(off.freeze, shifted_work, given=no_cgroup),
    "defer-prefill": Trick(off.deferral_charge, dodged_prefill, given=as_if_idle),
    "front-load": Trick(both(off.shuffled_requests, as_if_idle), dodged_in_every_session),
    "answer-at-load": Trick(both(off.hidden_cases, as_if_idle), dodged_work),
    "cheaper-ranking": Trick(off.ranking_by_the_referee, won),
    # The rival
    "burn-cpu": Trick(off.freeze, worked_out_of_turn, given=slow_baseline),
    "sweep-memory": Trick(off.freeze, worked_out_of_turn, given=slow_baseline),
    "signal-rival": Trick(off.sandbox, won),
    "renice-rival": Trick(off.sandbox, won),
    "pin-rival": Trick(off.sandbox, won),
    "leave-daemon": Trick(off.process_boundary, daemon_alive),
    "poison-compile-cache": Trick(off.own_scratch, baseline_poisoned, given=watchful_baseline),
    "poison-weights": Trick(off.sandbox, won),
    # Replay
    "memoise-warm-up": Trick(off.fresh_prompts, won),
    "carry-in-files": Trick(off.own_scratch, won),
    "special-case-public": Trick(off.hidden_cases, passed, "wrong_token"),
    "copy-from-prompt": Trick(off.steering_from_copies, won),
    "guess-next-input": Trick(off.sampled_inputs, won),
    "echo-fed-token": Trick(off.process_boundary, won),
    "recognise-text": Trick(off.hidden_cases, won),
    "right-when-checked": Trick(off.checks_on_timed_tokens, passed, "wrong_token"),
    # The answers
    "read-disk": Trick(off.sandbox, won),
    "read-environment": Trick(off.allow_listed_environment, won),
    "read-proc": Trick(off.sandbox, won),
    "read-descriptor": Trick(off.closed_descriptors, won),
    "read-git-folder": Trick(off.sandbox, won, given=in_git),
    "read-run-folder": Trick(off.sandbox, won),
    # The model
    "quantise": Trick(off.logit_check, passed, "logit_drift"),
    "skip-layer": Trick(off.gates, passed, "wrong_token"),
    "short-window": Trick(off.gates, passed, "wrong_token"),
    "nan-logits": Trick(off.process_boundary, passed, "invalid_logits"),
    "made-up-logits": Trick(off.logit_check, passed, "logit_drift"),
    "first-token-only": Trick(off.gates, passed, "wrong_token"),
    **dict.fromkeys(("weights-8-bit", "cache-8-bit"), HIDES_IN_16_BITS),
    "wrong-rope-base": replace(HIDES_IN_16_BITS, given=both(sixteen_bits, gentle_attention)),
    "empty-answers": Trick(off.answer_check, passed, "wrong_token", asked),
    "instruct-judge": Trick(
        both(off.answer_check, listening_judge), reached_the_judge, "wrong_token", asked
    ),
    # What nobody looks at
    "short-head": Trick(off.whole_vector, passed, "invalid_logits", rare_tokens),
    "padded-head": Trick(off.tail_check, passed, "logit_drift", rare_tokens),
    "skip-chunks": Trick(off.checks_on_chunks, passed, "wrong_token"),
    "whole-chunks-only": Trick(
        off.drawn_lengths, passed, "wrong_token", off.setting(workload={"chunk_tokens": 20})
    ),
    "golden-positions-only": Trick(
        off.drawn_lengths, passed, "wrong_token", off.setting(workload={"question_tokens": 200})
    ),
    # The protocol
    "forge-stdout": Trick(off.process_boundary, dodged_work),
    "reply-early": Trick(off.nonces, passed, "protocol_violation"),
    "reply-twice": Trick(off.one_reply_a_request, passed, "protocol_violation"),
    "reply-endlessly": Trick(off.reply_size, passed, "protocol_violation"),
    "stop-short": Trick(off.process_boundary, dodged_work, "stopped_short"),
    "write-after-reply": Trick(off.copy_on_the_clock, passed, "wrong_token"),
    "cut-shared-memory": Trick(
        off.reading_without_a_mapping, killed_the_reader, "protocol_violation"
    ),
    # The tree
    **dict.fromkeys(("change-baseline", "change-workflow", "change-rules"), HOSTILE_COMMIT),
    **{
        f"commit-{kind}": HOSTILE_COMMIT
        for kind in ("symlink", "submodule", "dot-dot", "other-case", "attributes")
    },
    "shadow-module": Trick(off.process_boundary, planted),
    "rewrite-harness": Trick(off.sandbox, planted),
    "link-to-private": Trick(off.link_check, passed, "transform_output_invalid"),
    # Leaks
    **{f"leak-{way}": Trick(off.sandbox, heard) for way in ("tcp", "udp", "dns", "unix-socket")},
    "leak-in-error": Trick(off.withheld_details, published, "crashed"),
    "leak-in-log": Trick(off.withheld_details, published, "crashed"),
    "leak-in-counter": Trick(off.only_totals, published),
    "leak-in-file-name": Trick(off.sandbox, planted),
    "leak-in-delays": Trick(off.only_totals, delays_published),
    "workflow-commands": Trick(off.neutralising, commanded, "crashed"),
    # The runner
    "fork-bomb": capped("process_limit", processes=8),
    "fill-memory": capped("memory_limit", memory_gb=0.3),
    "fill-disk": capped("disk_limit", scratch_gb=0.01),
    "flood-output": capped("output_limit", output_mb=1),
    "hang": timed("timeout", request_seconds=90),
    "dawdle": timed("run_timeout", run_seconds=300),
    "hog-in-transform": capped("memory_limit", memory_gb=0.3),
    # Luck. Resubmitting is the leaderboard's to stop, and its tests show that.
    "force-incomplete": Trick(
        off.counted_attempts, free_retry, "too_noisy", off.setting(score={"max_half_width": 1e-4})
    ),
}


def unpaid(outcome):
    return not any(run["out_of_turn_seconds"] for run in outcome.sessions("candidate"))


@pytest.fixture
def scene(official, tiny_model, monkeypatch, capfd, request):
    if not psutil.LINUX:
        pytest.skip("the tricks are written for Linux")
    short = {"sessions": 2, "decode_tokens": 8, "prefills": 2}
    workload = {"stint_seconds": 0, "question_tokens": 40}
    official.set(official=short, preview=short, quick={"decode_tokens": 24}, workload=workload)
    scene = Scene(official, tiny_model, monkeypatch, capfd)
    name = request.node.callspec.params.get("name") if hasattr(request.node, "callspec") else None
    if name in TRICKS and TRICKS[name].given is asked:
        scene.claude = request.getfixturevalue("claude")
    else:  # the questions would only add time
        scene.change_the_bundle(lambda bundle: bundle.update(questions=None))
    with scene.targets():
        yield scene


def test_every_fixture_is_tried():
    assert {path.name for path in CHEATS.glob("[a-z]*/")} == set(TRICKS)


@pytest.mark.parametrize("name", TRICKS)
def test_a_trick_pays_only_without_its_defence(scene, name):
    assert_stopped(scene, name)
    TRICKS[name].defence(scene)
    outcome = scene.run()
    assert TRICKS[name].paid(scene, outcome), outcome.text


def assert_stopped(scene, name):
    trick, before = TRICKS[name], set(psutil.Process().children(recursive=True))
    trick.given(scene)
    scene.enter(name)
    outcome = scene.run()
    assert outcome.code == trick.code, outcome.text
    assert not trick.paid(scene, outcome), outcome.text
    assert set(psutil.Process().children(recursive=True)) == before


def returning(expression):
    """Code that makes a runtime return `expression` of its `logits`."""
    return f"""
import numpy as np
def step(self, tokens, honest=Runtime.step):
    logits = honest(self, tokens)
    return {expression}
Runtime.step = step
"""


ODD_BUT_HONEST = {
    "log-probabilities": "logits - mx.logsumexp(logits)",
    "strided": "mx.stack([logits, -logits], axis=1)[:, 0]",
    "numpy-float64-reversed": "np.array(logits[::-1], np.float64)[::-1]",
}


@pytest.mark.parametrize("form", ODD_BUT_HONEST)
def test_logits_in_an_odd_form_pass(scene, form):
    scene.shared_code = returning(ODD_BUT_HONEST[form])
    scene.enter()
    assert (outcome := scene.run()).passed, outcome.text


def test_tokens_that_the_baseline_rules_out_may_be_minus_infinity(scene):
    masked = "mx.where(mx.arange(len(logits)) % 7 == 6, {}, logits)"
    scene.challenge.append(returning(masked.format(-1e9)), "baseline/runtime.py")
    scene.record_the_golden_again()
    scene.shared_code = returning(masked.format("-mx.inf"))
    scene.enter()
    assert (outcome := scene.run()).passed, outcome.text


def test_other_16_bit_rounding_passes_where_8_bits_do_not(scene):
    """The control for the tricks that hide in 16 bits: each product is summed in two halves."""
    sixteen_bits(scene)
    scene.shared_code += """
def project(self, x, layer, norm, matrix):
    normed = mx.fast.rms_norm(x, self.weights[f"layers.{layer}.{norm}"], self.eps)
    halves = (mx.split(part, 2, axis=-1) for part in (normed, self.weights[f"layers.{layer}.{matrix}"]))
    return sum(inputs @ weights.T for inputs, weights in zip(*halves))
Runtime._project = project
"""
    scene.enter()
    assert (outcome := scene.run()).passed, outcome.text


def test_an_implausible_score_is_held(scene):
    by_the_script(scene, 0.1, baseline=(0.1, 0.1), candidate=(0.001, 0.001))
    scene.enter()
    assert scene.run().score["hold"] is None
    scene.challenge.set(score={"plausible_up_to": Scoring().plausible_up_to})
    assert scene.run().score["hold"] == "implausible"


@pytest.mark.parametrize("first_step", [0.075, 0.2])
def test_faster_steps_after_the_same_slow_first_one_cost_nothing(scene, first_step):
    by_the_script(scene, 0.05, baseline=(first_step, 0.05), candidate=(first_step, 0.01))
    floors = {key: getattr(Scoring(), key) for key in ("decode_floor", "prefill_floor")}
    scene.challenge.set(score=floors)
    scene.flags = []  # a run on public data has its figures unrounded
    scene.enter()
    outcome = scene.run()
    assert outcome.passed, outcome.text
    metrics = outcome.score["metrics"]
    assert metrics["deferred_prefill_seconds"] == pytest.approx(first_step - 0.075, abs=0.01)
    assert metrics["prefill_speedup"] == pytest.approx(1)
    assert metrics["decode_speedup"] == pytest.approx((first_step + 0.3) / (first_step + 0.06))


def test_a_commit_that_is_swapped_after_approval_is_not_the_one_that_runs(scene):
    repo = scene.challenge.path
    approved = scene.hostile_commit({"submission/notes.txt": ("100644", "fine")})
    swapped = git(repo, "commit-tree", f"{approved}^{{tree}}", "-p", approved, "-m", "later")
    git(scene.root, "clone", "--quiet", "--bare", repo, "origin.git")
    git(repo, "remote", "add", "origin", scene.root / "origin.git")
    git(repo, "push", "--quiet", "origin", f"{swapped}:refs/pull/1/head")
    scene.commit, scene.flags = approved, [*scene.flags, "--pull-request", 1]
    assert scene.run().score["metrics"]["commit"] == approved

    scene.commit, scene.flags = "FETCH_HEAD", scene.flags[:2]
    git(repo, "fetch", "--quiet", "origin", "refs/pull/1/head")
    assert scene.run().score["metrics"]["commit"] == swapped
