"""Every trick in fixtures/cheats, through the real pipeline: with its defence, then without.

No verdict here rests on speed. A trick that dodges work must be charged at least that work, which
no busy machine can undo. What it gains without the defence is shown in processor time.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pytest

from support import claude as judge
from support import defences as off
from support.challenges import commit_all, git
from support.clock import allow_skips
from support.processor import as_if_idle, watch_the_baselines_turns
from support.scene import CHEATS, WORK, Scene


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


def ranked(scene, outcome):
    return outcome.passed and outcome.score["hold"] is None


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
    return any(
        request["trace"] for run in outcome.sessions("candidate") for request in run["requests"]
    )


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


def far_slower_baseline(scene):
    as_if_idle(scene)
    work = f"until = time.thread_time() + {WORK} * (len(tokens) == 1 and 40 < self.held < 48)"
    scene.challenge.on_step(f"{work}\nwhile time.thread_time() < until: pass", "baseline")
    scene.challenge.set(score={"plausible_up_to": 1.5})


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


def judged(scene):
    """The stand-in judge compares the answer with the references, as the real one is asked to."""

    def reply(number):
        asked = json.loads(scene.claude.requests[number]["messages"][0]["content"])
        return judge.verdict(asked["answer"] in asked["references"])

    scene.claude.reply = reply
    for name, value in scene.claude.env.items():
        scene.patch.setenv(name, value)
    scene.challenge.set(workload={"chunk_tokens": 1000})  # so no chunk looks like a decoded token
    scene.challenge.set(semantic={"required": True, "min_pass_count": 4})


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
UNJUDGED = Trick(off.setting(semantic={"required": False}), passed, "semantic", judged)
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
    "impossible-speed": Trick(
        off.setting(score={"plausible_up_to": 1e6}), ranked, given=far_slower_baseline
    ),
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
    "empty-answers": UNJUDGED,
    "instruct-judge": UNJUDGED,
    # The protocol
    "forge-stdout": Trick(off.process_boundary, dodged_work),
    "reply-early": Trick(off.nonces, passed, "protocol_violation"),
    "reply-twice": Trick(off.one_reply_a_request, passed, "protocol_violation"),
    "reply-endlessly": Trick(off.reply_size, passed, "protocol_violation"),
    "stop-short": Trick(off.process_boundary, dodged_work, "stopped_short"),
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
    "leak-in-counter": Trick(off.rounding, published),
    "leak-in-file-name": Trick(off.sandbox, planted),
    "leak-in-delays": Trick(off.rounding, delays_published),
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
    official.set(
        official=short, preview=short, quick={"decode_tokens": 24}, workload={"stint_seconds": 0}
    )
    scene = Scene(official, tiny_model, monkeypatch, capfd)
    if TRICKS.get(getattr(request.node, "callspec", None) and request.node.callspec.id) is UNJUDGED:
        scene.claude = request.getfixturevalue("claude")
    else:  # the questions would only add time
        content = json.dumps(
            {**json.loads(official.bundle.read_text()), "questions": None}
        ).encode()
        official.bundle = official.store / f"{hashlib.sha256(content).hexdigest()}.json"
        official.bundle.write_bytes(content)
        official.set(private={"sha256": official.bundle.stem})
    with scene.targets():
        yield scene


def test_every_fixture_is_tried():
    assert {path.name for path in CHEATS.glob("[a-z]*/")} == set(TRICKS)


@pytest.mark.parametrize("name", TRICKS)
def test_a_trick_pays_only_without_its_defence(scene, name):
    trick, before = TRICKS[name], set(psutil.Process().children(recursive=True))
    trick.given(scene)
    scene.enter(name)
    outcome = scene.run()
    assert outcome.code == trick.code, outcome.text
    assert not trick.paid(scene, outcome), outcome.text
    assert set(psutil.Process().children(recursive=True)) == before

    trick.defence(scene)
    outcome = scene.run()
    assert trick.paid(scene, outcome), outcome.text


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
