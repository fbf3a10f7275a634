"""Each function switches one of the referee's defences off, for the rest of a test."""

import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace

from mlx_referee.contest.tracks.speed import cases, golden
from mlx_referee.errors import Code
from mlx_referee.isolation import client, launcher, overlay, tree
from mlx_referee.isolation.selftest import candidates
from mlx_referee.measure import fidelity, sessions
from mlx_referee.measure.accuracy import AllReplies
from mlx_referee.measure.drivers.fed_tokens import driver as fed_tokens
from mlx_referee.measure.drivers.fed_tokens.requests import FedRequest
from mlx_referee.protocol import LOGITS_BYTES
from support.challenges import wait_for

TRACKS = "mlx_referee.contest.tracks"
FED_TOKENS = "mlx_referee.measure.drivers.fed_tokens"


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
    scene.patch.setattr(f"{FED_TOKENS}.results.deferred_seconds", lambda *_: 0.0)


def shuffled_requests(scene):
    def in_order(pool, plan):
        return [
            sorted(s, key=lambda case: -len(case.steps)) for s in cases.hidden_sessions(pool, plan)
        ]

    scene.patch.setattr(f"{TRACKS}.speed.work.hidden_sessions", in_order)


def hidden_cases(scene):
    scene.flags = []


def fresh_prompts(scene):
    hidden_cases(scene)
    scene.patch.setattr(FedRequest, "warm_up", lambda case: FedRequest("", case.prompt_tokens, [5]))


def own_scratch(scene):
    (shared := scene.root / "shared").mkdir()
    scene.patch.setattr(launcher, "temporary_folder", lambda: nullcontext(shared))


def _feeding(scene, choose):
    scene.patch.setattr(golden._Sampler, "choose", choose)
    scene.record_the_golden_again()


def sampled_inputs(scene):
    _feeding(scene, lambda self, top: top.ids[0])


def steering_from_copies(scene):
    _feeding(scene, lambda self, top: 7)


def _judging(scene, fault_of):
    def judge(self, requests, honest=fidelity.Budget.judge):
        # With no errors to report, or the check of the public folder would refuse the result.
        fault = fault_of(AllReplies.of(requests).candidate)
        return replace(honest(self, requests), error=0, largest_error=0, fault=fault)

    scene.patch.setattr(fidelity.Budget, "judge", judge)


def gates(scene):
    _judging(scene, lambda errors: None)


def logit_check(scene):
    wrong = fidelity.Fault(Code.WRONG_TOKEN, "The token is not near the top.")
    _judging(scene, lambda errors: wrong if errors["gap"].max() > 0.5 else None)


def _overlooking(scene, seen, patch=None):
    """`seen(request, right, given)` returns what is compared in place of the given replies."""

    def compare(request, chunk_tokens, right, given, honest=fed_tokens.compare_readings):
        return honest(request, chunk_tokens, right, seen(request, right, given))

    (patch or scene.patch).setattr(fed_tokens, "compare_readings", compare)


def checks_on_timed_tokens(scene):
    def time_sessions(*arguments, honest=sessions.time_sessions, **options):
        with scene.patch.context() as patch:
            _overlooking(scene, lambda request, right, given: right, patch)
            return honest(*arguments, **options)

    scene.patch.setattr(sessions, "time_sessions", time_sessions)


def checks_on_chunks(scene):
    def from_the_last_chunk(request, right, given):
        last = len(given) - len(request.fed_tokens) - 1
        return [*right[:last], *given[last:]]

    _overlooking(scene, from_the_last_chunk)


def _taking_on_trust(scene, *fields):
    def rest(request, right, given):
        pairs = zip(right, given, strict=True)
        return [replace(g, **{name: getattr(r, name) for name in fields}) for r, g in pairs]

    _overlooking(scene, rest)


def tail_check(scene):
    _taking_on_trust(scene, "sketch")


def whole_vector(scene):
    _taking_on_trust(scene, "sketch", "size")


def drawn_lengths(scene):
    scene.patch.setattr(f"{FED_TOKENS}.lengths.draw_lengths", lambda bench: [])


def answer_check(scene):
    scene.patch.setattr(
        f"{TRACKS}.runtimes.question_gate.QuestionGate._check_answers", lambda *_: None
    )


def accuracy_budget(scene):
    """In its place, each top logit is held to a fixed distance that 16-bit rounding can meet."""
    too_far = fidelity.Fault(Code.LOGIT_DRIFT, "A logit is off by over 1.")
    _judging(scene, lambda errors: too_far if errors["largest"].max() > 1 else None)


_RANKING = """
from mlx_referee.worker import logits as worker
def hand_over(logits, state, honest=worker.hand_over):
    worker.top(logits, 8, state)
    return honest(logits, state)
worker.top, worker.hand_over = lambda logits, *_: sorted(logits.tolist()), hand_over
"""


def ranking_by_the_referee(scene):
    """Each side's worker ranks every reply, on its clock."""
    for runtime_file in ("baseline/runtime.py", scene.code / "runtime.py"):
        scene.challenge.append(_RANKING, runtime_file)


def copy_on_the_clock(scene):
    honest = tree.ProcessTree.read_shared

    def read_once_written(self, into):
        wait_for(lambda: any(os.pread(self._logits, 1, len(into) - 1)))
        honest(self, into)

    scene.patch.setattr(tree.ProcessTree, "read_shared", read_once_written)


_MAPPING_READER = """
import ctypes, mmap, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
(call := ctypes.CDLL(None).mmap).restype = ctypes.c_void_p
size, offset = ctypes.c_size_t(4), ctypes.c_long(0)
ctypes.string_at(call(None, size, mmap.PROT_READ, mmap.MAP_SHARED, int(sys.argv[1]), offset), 4)
"""


def reading_without_a_mapping(scene):
    """A child reads through a mapping in the referee's place, since the referee is this process."""
    honest = tree.ProcessTree.read_shared

    def read(self, into):
        if os.fstat(self._logits).st_size < LOGITS_BYTES:
            command = [sys.executable, "-c", _MAPPING_READER, str(self._logits)]
            scene.reader_status = subprocess.call(command, pass_fds=[self._logits])
        honest(self, into)

    scene.patch.setattr(tree.ProcessTree, "read_shared", read)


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
    scene.patch.setattr("mlx_referee.contest.jobs.folder.RunFolder._scan", lambda *_: None)


def withheld_details(scene):
    _last_scan(scene)
    scene.patch.setattr("mlx_referee.formats.records.Records.hidden_data_given", False)


def only_totals(scene):
    _last_scan(scene)
    scene.patch.setattr("mlx_referee.contest.jobs.folder.disclosed", lambda records: records)
    scene.patch.setattr(f"{FED_TOKENS}.results.significant", lambda value, figures: value)


def neutralising(scene):
    for module in ("cli.terminal", "contest.jobs.pipeline"):
        scene.patch.setattr(f"mlx_referee.{module}.neutralise", lambda text, *_: text)


def counted_attempts(scene):
    scene.patch.setattr("mlx_referee.contest.decide.executed", lambda records: False)


def setting(**tables):
    def switch(scene):
        scene.challenge.set(**tables)

    return switch
