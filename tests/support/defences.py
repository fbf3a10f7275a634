"""Each function switches one of the referee's defences off, for the rest of a test."""

import os
import subprocess
from contextlib import nullcontext

from mlx_referee.cli import main
from mlx_referee.contest.tracks.speed import cases, golden
from mlx_referee.isolation import client, launcher, overlay, tree
from mlx_referee.isolation.selftest import candidates
from mlx_referee.measure import fidelity, runtime

SPEED = "mlx_referee.contest.tracks.speed"


def process_boundary(scene):
    scene.run = scene.run_naively


def sandbox(scene):
    chosen = candidates()[0]
    (scene.code / "again").touch()  # or the transform would come from the cache
    scene.patch.setattr(type(chosen), "confine", lambda self, argv, mounts: list(argv))
    scene.patch.setattr("mlx_referee.contest.jobs.context.choose_sandbox", lambda *_, **__: chosen)


def charge(scene):
    scene.patch.setattr(tree.ProcessTree, "cpu_seconds", lambda self: 0.0)


def freeze(scene):
    charge(scene)
    for name in ("freeze", "thaw", "check_while_frozen"):
        scene.patch.setattr(tree.ProcessTree, name, lambda self: None)


def deferral_charge(scene):
    scene.patch.setattr("mlx_referee.measure.sessions.deferred_seconds", lambda times: 0.0)


def shuffled_requests(scene):
    def in_order(pool, plan):
        return [
            sorted(s, key=lambda case: -len(case.steps)) for s in cases.hidden_sessions(pool, plan)
        ]

    scene.patch.setattr(f"{SPEED}.measure.hidden_sessions", in_order)


def hidden_cases(scene):
    scene.flags = []


def fresh_prompts(scene):
    hidden_cases(scene)
    scene.patch.setattr(
        "mlx_referee.measure.sessions.warm_up_turns",
        lambda _, case: runtime.turns_of(case.prompt_tokens, [5], 16),
    )


def own_scratch(scene):
    (shared := scene.root / "shared").mkdir()
    scene.patch.setattr(launcher, "temporary_folder", lambda: nullcontext(shared))


def _feeding(scene, choose):
    hidden_cases(scene)
    scene.patch.setattr(golden._Sampler, "choose", choose)
    assert main(["golden", str(scene.challenge.path)]) == 0


def sampled_inputs(scene):
    _feeding(scene, lambda self, top: top.ids[0])


def steering_from_copies(scene):
    _feeding(scene, lambda self, top: 7)


def _comparing(scene, compare):
    scene.patch.setattr(fidelity.FidelityRule, "compare", compare)


def gates(scene):
    _comparing(scene, lambda *_: fidelity.Comparison(None, 0, 0))


def logit_check(scene):
    def tokens_only(rule, step, answer):
        right = answer.ids[0] in fidelity.FidelityRule(0.25).near_ties(step)
        return fidelity.Comparison(None if right else fidelity.Code.WRONG_TOKEN, 0, 0)

    _comparing(scene, tokens_only)


def checks_on_timed_tokens(scene):
    scene.patch.setattr("mlx_referee.measure.sessions.TimedRequest.mismatch", lambda *_: None)


def allow_listed_environment(scene):
    own = launcher.Launcher._environment
    scene.patch.setattr(
        launcher.Launcher, "_environment", lambda *arguments: {**os.environ, **own(*arguments)}
    )


def closed_descriptors(scene):
    class Popen(subprocess.Popen):
        def __init__(self, *arguments, pass_fds=(), **options):
            super().__init__(*arguments, pass_fds=(*pass_fds, scene.aims["descriptor"]), **options)

    scene.patch.setattr(subprocess, "Popen", Popen)


def nonces(scene):
    class Anything:
        def __contains__(self, nonce):
            return True

    scene.patch.setattr(
        client.Worker,
        "receive",
        lambda self, kind, deadline: self.receive_any(kind, deadline, Anything())[1],
    )


def one_reply_a_request(scene):
    honest = client.Worker.send

    def send(self, *arguments, **options):
        self._buffer.clear()
        return honest(self, *arguments, **options)

    scene.patch.setattr(client.Worker, "send", send)


def reply_size(scene):
    scene.patch.setattr("mlx_referee.protocol.MAX_REPLY_BYTES", 1 << 30)


def link_check(scene):
    scene.patch.setattr("mlx_referee.storage.trees._fault", lambda *_: None)


def overlay_rules(scene):
    scene.patch.setattr(overlay, "_refuse", lambda faults: None)
    extract = overlay._extract
    scene.patch.setattr(
        overlay, "_extract", lambda o, e, *rest: e.mode != b"160000" and extract(o, e, *rest)
    )


def _last_scan(scene):
    scene.patch.setattr("mlx_referee.contest.jobs.pipeline._validate_or_withdraw", lambda *_: None)


def withheld_details(scene):
    _last_scan(scene)
    scene.patch.setattr("mlx_referee.formats.records.Records.hidden_data_given", False)


def rounding(scene):
    _last_scan(scene)
    scene.patch.setattr("mlx_referee.formats.timings.WorkerRun.rounded", lambda record: record)
    scene.patch.setattr("mlx_referee.measure.sessions.significant", lambda value, figures: value)


def neutralising(scene):
    for module in ("cli.terminal", "contest.jobs.pipeline"):
        scene.patch.setattr(f"mlx_referee.{module}.neutralise", lambda text, *_: text)


def counted_attempts(scene):
    scene.patch.setattr("mlx_referee.contest.decide.executed", lambda records: False)


def setting(**tables):
    def switch(scene):
        scene.challenge.set(**tables)

    return switch
