"""Sessions under Metal's watch, with real workers. Only the I/O Registry is made up."""

import time
from dataclasses import replace
from itertools import chain, count, repeat

import pytest
from msgspec import structs

from mlx_referee.contest.commands.baseline import baseline_context
from mlx_referee.contest.tracks.runtimes.rules import choose_schedule
from mlx_referee.errors import Code, RunError
from mlx_referee.formats.challenge import read_challenge
from mlx_referee.isolation import tree
from mlx_referee.isolation.devices import MetalWatch
from mlx_referee.measure import clock, freezer
from mlx_referee.measure.driver import SessionPlan
from mlx_referee.measure.drivers.fed_tokens.driver import FedTokens
from mlx_referee.measure.drivers.fed_tokens.feeder import TokenFeeder
from mlx_referee.measure.drivers.fed_tokens.requests import FedRequest, Step
from mlx_referee.measure.pairing import Pairing
from mlx_referee.measure.sessions import SessionRunner, SessionSettings
from mlx_referee.progress import Progress
from support.records import CHALLENGE, MACHINE

BEGIN = [Step([5, 6], prefill=True, begins=True)]
READING_SECONDS = 10


@pytest.fixture(scope="module")
def context(small):
    with baseline_context(read_challenge(small.path), small.path, Progress()) as context:
        yield context


@pytest.fixture
def feed(context, monkeypatch):
    """Feeds a step while the registry gives these counts, each of which takes long to read."""
    watch = MetalWatch()
    skipped = []
    for module in (clock, freezer, tree):
        monkeypatch.setattr(module, "monotonic", lambda: time.monotonic() + sum(skipped))

    with Pairing(context, watch).loaded([context.baseline], lambda runtime: None) as (side,):

        def feed(counts):
            counts = iter(counts)
            watch.busy_seconds = lambda tree: skipped.append(READING_SECONDS) or next(counts)
            TokenFeeder(side).feed(BEGIN)
            side.clock.charge_out_of_turn()
            return side.clock.elapsed // READING_SECONDS

        yield feed


def test_the_clock_runs_on_for_as_long_as_a_request_keeps_the_gpu_busy(feed):
    # The first count is read before the thaw, and the second after the freeze.
    assert feed(chain([0], repeat(1))) == 0
    assert feed(chain([1, 2, 3, 4], repeat(5))) == 4
    assert feed(repeat(0)) == 0  # a count that falls wins nothing back
    with pytest.raises(RunError) as raised:
        feed(count(5))
    assert raised.value.code is Code.BASELINE_FAILED
    assert "left on the GPU did not end" in raised.value.detail


def test_the_sides_take_turns_by_whole_requests_however_short_a_stint_is(context, monkeypatch):
    stints = []

    def noted(feeder, steps, honest=TokenFeeder.feed):
        stints.append((feeder.runtime.engine.side, len(steps)))
        return honest(feeder, steps)

    monkeypatch.setattr(TokenFeeder, "feed", noted)
    requests = [FedRequest(name, (5, 6), (7, 8, 9)) for name in "ab"]
    plan = SessionPlan(tasks=requests, warm_up=[FedRequest("warm-up", (6, 5), (7,))])
    settings = SessionSettings(schedule="interleaved", stint_seconds=0)
    runner = SessionRunner(Pairing(context, MetalWatch()), FedTokens(context), settings)
    session = runner.run([context.baseline, replace(context.baseline, side="candidate")], plan)
    order = ["baseline", "candidate", "candidate", "baseline"]
    assert stints[-4:] == [(side, 4) for side in order]
    for result in session.results["candidate"]:
        assert len(result.readings) == 4
        assert min(result.step_seconds) > 0


def test_two_sides_must_fit_in_the_working_set_but_one_may_take_more():
    mac = structs.replace(MACHINE, device="metal", memory_gb=8.6, card_memory_gb=5.7)
    assert choose_schedule(CHALLENGE, mac) == "exclusive"
    assert choose_schedule(CHALLENGE, structs.replace(mac, card_memory_gb=None)) == "interleaved"
    assert mac.memory_cap_gb > 5.7 > structs.replace(mac, device="cuda").memory_cap_gb
