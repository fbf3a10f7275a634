"""Sessions on a device. No GPU is at hand, so a watch stands in for one, beside real workers."""

import os
import plistlib
import time
from collections import Counter
from dataclasses import replace
from itertools import chain, cycle, repeat

import psutil
import pytest
from msgspec import structs

from mlx_referee.contest.commands.baseline import baseline_context
from mlx_referee.contest.tracks.runtimes.rules import sessions_ahead, takes_gate_together
from mlx_referee.errors import Code, RunError
from mlx_referee.formats.challenge import read_challenge
from mlx_referee.isolation import devices, tree
from mlx_referee.isolation.caps import reserved_cores, spare_cores
from mlx_referee.isolation.devices import DeviceWatch, gpu_seconds, watch_device
from mlx_referee.measure import clock as worker_clock
from mlx_referee.measure import freezer, settling
from mlx_referee.measure.alternation import alternating
from mlx_referee.measure.driver import SessionPlan
from mlx_referee.measure.drivers.fed_tokens.driver import FedTokens
from mlx_referee.measure.drivers.fed_tokens.feeder import TokenFeeder
from mlx_referee.measure.drivers.fed_tokens.requests import FedRequest, Step
from mlx_referee.measure.drivers.fed_tokens.results import SelfReport
from mlx_referee.measure.engine import Contenders
from mlx_referee.measure.kernels import KernelCache
from mlx_referee.measure.pairing import Pairing, open_pairing
from mlx_referee.measure.runtime import load_runtime
from mlx_referee.measure.sample_size import SessionNoise, TimedPart, balanced_counts
from mlx_referee.measure.untimed import run_both_untimed, run_untimed
from mlx_referee.progress import Progress
from mlx_referee.worker import card
from support.challenges import need
from support.records import CHALLENGE, MACHINE

BEGIN = Step([5, 6], prefill=True, begins=True)
KERNELS = """
def load(weights, context, honest=load):
    (cache := context.scratch / "mlx").mkdir(exist_ok=True)
    Runtime.found = len(list(cache.iterdir()))
    (cache / f"loaded-{Runtime.found}").touch()
    Runtime.counters = lambda self: (cache / "timed").touch() or {"expert_cache_hits": self.found}
    return honest(weights, context)
"""


@pytest.fixture(scope="module")
def context(small, tmp_path_factory):
    folder = small.copy(tmp_path_factory.mktemp("pairing") / "contest")
    folder.append(KERNELS, "baseline/runtime.py")
    with baseline_context(read_challenge(folder.path), folder.path, Progress()) as context:
        yield context


@pytest.fixture
def clock(monkeypatch):
    """Moves the referee's clock on, with no wait."""
    skipped, real = [], time.monotonic
    for module in (worker_clock, freezer, settling, tree):
        monkeypatch.setattr(module, "monotonic", lambda: real() + sum(skipped))
    monkeypatch.setattr(settling, "sleep", skipped.append)
    return skipped.append


def loaded(context, watch, kernels=None):
    bench = replace(context, device="cuda", kernels=KernelCache(kernels))
    return Pairing(bench, watch).loaded([context.baseline], prime)


def prime(runtime):
    TokenFeeder(runtime).feed([BEGIN])


def kernels_found_by(runtime):
    return runtime.ask("report", SelfReport).counters.expert_cache_hits


def both_sides(context):
    return [context.baseline, replace(context.baseline, side="candidate")]


def test_work_that_is_left_on_the_device_is_charged_to_the_side_that_left_it(context, clock):
    watch, used = DeviceWatch(), [0]
    watch.drain, watch.busy_seconds = lambda: clock(30) or True, lambda tree: used[0]
    with loaded(context, watch) as (side,):
        prime(side)
        assert 30 < side.clock.elapsed < 60
        used[0] = 100  # as Metal's accounts would show it
        side.clock.charge_out_of_turn()
        assert side.clock.elapsed > 130


def test_the_time_that_it_takes_to_find_the_device_idle_is_no_ones(context, clock):
    watch = DeviceWatch()
    watch.drain = lambda: clock(30) or False
    with loaded(context, watch) as (side,):
        prime(side)
        assert side.clock.elapsed < 30


@pytest.mark.parametrize(
    ("waits", "busy"),
    [([0, 0], False), ([1, 0, 0], True), ([0, 1, 0, 0], True), (cycle([0, 1]), None)],
)
def test_the_card_is_idle_once_it_has_answered_at_once_twice_in_a_row(waits, busy):
    probe = card.CardProbe()
    probe._quiet, probe._probe = 0.5, iter(waits).__next__
    assert probe.wait_until_idle(patience=1 if busy is None else 60) is busy


def test_the_cards_memory_counts_against_the_cap_even_if_it_is_freed_again(context):
    watch = DeviceWatch()
    watch.used_bytes = iter([2e9, 5e9, 5e9, 2e9, 2e9, 1e9]).__next__
    roomy = replace(context, limits=structs.replace(context.limits, memory_gb=4))
    with loaded(roomy, watch) as (side,):
        prime(side)
        prime(side)
        assert side.count_card_memory() == 4e9
    watch.used_bytes = iter([2e9, 5e9, 5e9, 2e9, 2e9, 1e9]).__next__
    with loaded(context, watch) as (side,):
        prime(side)
        prime(side)
        with pytest.raises(RunError, match="baseline") as raised:
            side.count_card_memory()
    assert raised.value.detail.startswith("memory_limit: The limit is 3 GB, on the card")


def test_a_worker_reuses_only_what_its_sides_first_worker_had_before_it_was_timed(
    context, tmp_path
):
    found = []
    for _ in range(3):
        with loaded(context, None, tmp_path) as (side,):
            found.append(kernels_found_by(side))
    assert found == [0, 1, 1]
    bench, (_, candidate) = replace(context, kernels=KernelCache(tmp_path)), both_sides(context)
    for engine, kept in ((context.baseline, 1), (candidate, 0)):
        with load_runtime(bench, engine) as side:
            assert kernels_found_by(side) == kept


@pytest.mark.parametrize("together", [False, True])
def test_the_public_gates_kernels_are_kept_and_no_other_checks_are(context, tmp_path, together):
    bench, sides = replace(context, kernels=KernelCache(tmp_path)), both_sides(context)
    plan = SessionPlan(tasks=[FedRequest("one", (5, 6), (7,))])

    def kernels_found():
        for engine in sides:
            with load_runtime(bench, engine) as side:
                yield kernels_found_by(side)

    for engine in sides:
        run_untimed(bench, FedTokens(bench), engine, plan).whole()
    assert list(kernels_found()) == [0, 0]
    run_both_untimed(bench, FedTokens(bench), Contenders(*sides), plan, together)
    assert list(kernels_found()) == [2, 2]  # one from its load, and one from its request


def test_a_baseline_that_failed_beside_the_candidate_is_asked_again_alone(context, monkeypatch):
    plan = SessionPlan(tasks=[FedRequest(name, (5, 6), (7,)) for name in "abc"])
    pids = []
    asked = []

    def starved_once(self, runtime, request, earlier, honest=FedTokens.begin):
        if runtime.engine.side == "candidate":
            pids.extend(runtime.worker.tree.pids())
        else:
            asked.append(request.name)
            if asked == ["a", "b"]:
                raise RunError(Code.BASELINE_FAILED)
            assert len(asked) < 2 or not any(map(psutil.pid_exists, pids))
        return honest(self, runtime, request, earlier)

    monkeypatch.setattr(FedTokens, "begin", starved_once)
    engines = Contenders(*both_sides(context))
    pair = run_both_untimed(context, FedTokens(context), engines, plan, together=True)
    assert asked == ["a", "b", "b", "c"]
    baseline, candidate = (
        [each.readings for each in side.whole()] for side in (pair.baseline, pair.candidate)
    )
    assert baseline == candidate


@pytest.mark.parametrize(
    ("mode", "device", "machine", "schedule", "together"),
    [
        ("official", "cuda", {}, "auto", True),
        ("official", "cuda", {}, "exclusive", False),
        ("official", "cuda", {"card_memory_gb": 4}, "interleaved", False),
        ("official", "metal", {"freezer": "signals"}, "auto", False),
        ("official", "cpu", {}, "auto", False),
        ("preview", "cpu", {"freezer": "signals"}, "auto", True),
        ("preview", "cpu", {"memory_gb": 4}, "auto", False),
    ],
)
def test_an_official_gate_is_taken_together_only_on_a_gpu_that_the_sessions_share(
    context, mode, device, machine, schedule, together
):
    rules = structs.replace(
        CHALLENGE, workload=structs.replace(CHALLENGE.workload, schedule=schedule)
    )
    facts = structs.replace(MACHINE, **{"memory_gb": 128, "freezer": "cgroup", **machine})
    here = replace(context, challenge=rules, machine=facts, device=device)
    assert takes_gate_together(here, mode) is together


def test_the_card_is_not_asked_about_its_memory_on_a_sides_clock(context, clock):
    watch = DeviceWatch()
    watch.used_bytes = lambda: clock(100) or 10**9
    with loaded(context, watch) as (side,):
        TokenFeeder(side).feed([BEGIN, Step([7], prefill=False), Step([8], prefill=False)])
        assert side.clock.elapsed < 100


@pytest.mark.parametrize("side", ["baseline", "candidate"])
def test_endless_work_from_a_load_is_blamed_on_its_own_side(context, side):
    watch, culprits = DeviceWatch(), []

    def drain():
        if any(map(psutil.pid_exists, culprits)):
            raise RunError(Code.TIMEOUT)

    def leave_work(runtime):
        if runtime.engine.side == side:
            culprits.extend(runtime.worker.tree.pids())

    watch.drain = drain
    sessions = Pairing(replace(context, device="cuda"), watch)
    with pytest.raises(RunError) as raised, sessions.loaded(both_sides(context), leave_work):
        pass
    assert raised.value.code is (Code.TIMEOUT if side == "candidate" else Code.BASELINE_FAILED)


def cores_of(runtime):
    processes = map(psutil.Process, runtime.worker.tree.pids())
    return {tuple(os.sched_getaffinity(t.id)) for each in processes for t in each.threads()}


def test_later_sessions_load_on_spare_cores_then_run_on_the_same_ones(context):
    cores = reserved_cores(1)
    need(cores and context.machine.freezer == "cgroup", "two cores and a cgroup")
    spare, loads = spare_cores(cores)[0], {}
    launcher = replace(context.launcher, cores=cores)
    bench = replace(context, launcher=launcher, device="metal")

    def note_cores(runtime):
        loads[runtime] = cores_of(runtime)

    with open_pairing(bench, 5, [spare]) as sessions:
        for order, count in zip(alternating(both_sides(context)), (2, 6, 6, 10), strict=False):
            with sessions.loaded(order, note_cores) as sides:
                assert len(loads) == count  # the first session compiles, so it loads alone
                assert [side.engine for side in sides] == order
                assert (loads[sides[0]] == loads[sides[1]]) == (count > 2)
                for side in sides:
                    prime(side)
                    assert cores_of(side) == {cores}
        later = [each for each in list(loads)[-4:] if each not in sides]
        pids = [pid for each in later for pid in each.worker.tree.pids()]
    assert Counter(cores for (cores,) in loads.values()) == {cores: 5, spare: 5}
    assert pids
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize(
    ("machine", "ahead"),
    [
        ({"memory_gb": 128, "card_memory_gb": 80}, 11),
        ({"memory_gb": 16}, 1),
        ({"memory_gb": 4}, 0),
        ({"memory_gb": 128, "freezer": "signals"}, 0),
    ],
)
def test_no_more_sessions_wait_than_fit_and_can_be_held_still(machine, ahead):
    assert sessions_ahead(CHALLENGE, structs.replace(MACHINE, **machine)) == ahead


def test_times_are_refused_if_the_referee_stood_still(context):
    with (
        loaded(context, None) as (side,),
        pytest.raises(RunError) as raised,
        side.clock.refusing_stalls(),
    ):
        side.worker.tree.stalled_seconds += 8
    assert raised.value.code is Code.REFEREE_STALLED


def test_a_cap_check_that_fell_due_while_it_was_frozen_is_not_on_its_clock(
    context, clock, monkeypatch
):
    with loaded(context, None) as (side,):
        clock(5)
        checks, honest = [], tree.ProcessTree.usage

        def slow_once(self):
            checks.append(clock(0 if checks else 100))
            return honest(self)

        monkeypatch.setattr(tree.ProcessTree, "usage", slow_once)
        prime(side)
        assert checks
        assert side.clock.elapsed < 100


def test_the_card_probe_runs_and_takes_no_blame_for_a_side(context):
    """On the CPU here, where it finds the device idle."""
    with pytest.raises(RunError) as raised, watch_device(context.launcher, "cuda") as watch:  # noqa: PT012
        watch.drain()
        assert watch.used_bytes() >= 0
        raise RunError(Code.CRASHED)
    assert raised.value.code is Code.CRASHED


def settle(clock, paces, hot=(), limit=60, count=3):
    watch = DeviceWatch()
    watch.throttling = chain(hot, repeat(False)).__next__
    settler = settling.Settler(watch, most_seconds=limit)
    paces = iter(paces)
    found = []
    for _ in range(count):
        clock(100)
        settler.settle(lambda: next(paces))
        each = settler.take_record()
        found.append((round(each.waited_seconds), each.slow, each.throttled))
    return found


def test_a_session_waits_for_a_slow_or_hot_machine_within_a_limit(clock):
    steady = (0, False, False)
    assert settle(clock, [1, 1, 1.1]) == [steady] * 3
    assert settle(clock, [1, 1, 2, 2, 1]) == [steady, steady, (4, False, False)]
    assert settle(clock, chain([1, 1], repeat(2)), limit=7)[2] == (6, True, False)
    assert settle(clock, repeat(1), hot=repeat(True), limit=5) == [
        (4, False, True),
        (0, False, True),
        (0, False, True),
    ]


def test_a_host_that_jumps_between_two_speeds_is_not_waited_for(clock):
    paces = [5.4, 8.1, 8.1, 5.4, 5.4, 8.1, 5.4, 8.1, 8.1]
    assert settle(clock, paces, count=9) == [(0, False, False)] * 9


def test_metals_accounts_are_read_for_a_trees_own_processes():
    def client(pid, *times):
        usage = [{"API": "Metal", "accumulatedGPUTime": time} for time in times]
        return {"IOUserClientCreator": f"pid {pid}, Python", "AppUsage": usage}

    registry = plistlib.dumps([client(7, 10**9, 5 * 10**8), client(77, 10**12), client(8), {}])
    assert gpu_seconds(registry, [7, 8]) == pytest.approx(1.5)
    assert gpu_seconds(b"", [7]) == 0


@pytest.mark.parametrize(
    ("reasons", "hot"), [(0x0, False), (0x1, False), (0x4, False), (0x20, True), (0x48, True)]
)
def test_an_idle_or_power_capped_card_is_not_throttling(monkeypatch, reasons, hot):
    monkeypatch.setattr(devices, "_output", lambda *_: f"reasons\n{reasons:#018x}\n".encode())
    monkeypatch.setattr(devices, "_throttlings", lambda: 0)
    assert devices.CudaWatch(None).throttling() is hot


def test_a_phase_that_is_too_short_for_its_noise_is_lengthened():
    def part(weight, spread, seconds, count, most):
        return TimedPart("", weight, [1, 1, 1 + spread, 1 + spread], seconds, "", count, most)

    decode = part(0.75, 0.01, 1.3, 256, 8192)
    assert balanced_counts([decode, part(0.25, 0.05, 0.24, 4, 64)]) == [256, 15]
    assert balanced_counts([decode, part(0.25, 0.01, 0.24, 4, 64)]) == [256, 4]


def test_shards_widen_the_interval_and_share_the_time():
    one, four = (SessionNoise([1, 1, 1.01, 1.01] * 2, 60, shards) for shards in (1, 4))
    assert four.half_width(8) > 1.3 * one.half_width(8)
    assert (one.minutes(8), four.minutes(8)) == (8, 2)
