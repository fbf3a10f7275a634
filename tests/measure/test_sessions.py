import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from mlx_referee.contest.tracks.runtimes.rules import choose_schedule
from mlx_referee.contest.tracks.speed.cases import public_sessions
from mlx_referee.contest.tracks.speed.totals import weights_of
from mlx_referee.formats.challenge import Plan
from mlx_referee.formats.golden import read_golden
from mlx_referee.formats.timings import Session
from mlx_referee.measure.driver import Pace, Stint
from mlx_referee.measure.drivers.fed_tokens.driver import steps_in_stint
from mlx_referee.measure.drivers.fed_tokens.requests import FedRequest
from mlx_referee.measure.drivers.fed_tokens.results import deferred_seconds
from mlx_referee.measure.speedups import estimate_speedups
from mlx_referee.storage.bundled import EXAMPLES
from support.records import CHALLENGE, MACHINE, worker_run


@pytest.mark.parametrize(
    ("machine", "schedule"),
    [
        ({}, "interleaved"),
        ({"device": "metal"}, "interleaved"),
        ({"memory_gb": 6}, "exclusive"),
        ({"device": "cuda", "card_memory_gb": 6}, "exclusive"),
    ],
)
def test_the_schedule_suits_the_machine(machine, schedule):
    assert choose_schedule(CHALLENGE, replace(MACHINE, **machine)) == schedule


def test_an_official_run_interleaves_only_under_a_freezer():
    stopped = replace(MACHINE, freezer="signals")
    assert [choose_schedule(CHALLENGE, stopped, official) for official in (False, True)] == [
        "interleaved",
        "exclusive",
    ]


@pytest.mark.parametrize("index", range(5))
def test_no_worker_sees_a_prompt_twice(index):
    golden = read_golden(EXAMPLES / "dense/public/golden.json")
    warm_up = FedRequest.warm_up(golden.cases[0]).prompt_tokens
    requests = public_sessions(golden, Plan(prefills=9))[index]
    assert [len(case.steps) for case in requests] == [256, 1, 1, 1]
    assert len({tuple(warm_up), *(case.prompt_tokens for case in requests)}) == 5


def stints(seconds):
    steps = FedRequest("", range(20), range(7)).steps(chunk_tokens=8)
    counts = []
    while waiting := steps[sum(counts) :]:
        counts.append(steps_in_stint(waiting, Stint(seconds, Pace(prefill=0.01, decode=0.02))))
    return counts


def test_a_stint_is_as_many_steps_as_fit_in_its_seconds_and_at_least_one():
    assert stints(0.07) == [1, 1, 2, 3, 3]
    assert stints(0.03) == stints(0) == [1] * 10


def test_only_the_first_steps_excess_over_the_baselines_steps_counts_as_deferred_prefill():
    assert deferred_seconds([3, 1, 1, 1], [1, 1, 1, 1]) == 1.5
    assert deferred_seconds([1, 1, 7, 1], [1, 1, 1, 1]) == deferred_seconds([3], [1]) == 0
    assert deferred_seconds([0.075, 0.01, 0.01], [0.075, 0.05, 0.05]) == 0


def score_of(baseline, candidate):
    """Each side is the seconds of a prefill, and then of each decode step."""

    def run(seconds):
        prefill, *steps = seconds
        whole = worker_run(Plan(prefills=2))
        first, second = (replace(r, prefill_seconds=prefill) for r in whole.requests)
        charge = deferred_seconds(steps, baseline[1:])
        first = replace(first, decode_seconds=sum(steps), deferred_seconds=charge)
        return replace(whole, requests=(first, second))

    session = Session(
        first="baseline", schedule="exclusive", baseline=run(baseline), candidate=run(candidate)
    )
    found = estimate_speedups([session] * 2, weights_of(CHALLENGE))
    return [each.estimate.ratio for each in (found.overall, *found.parts.values())]


TIMES = st.lists(st.floats(0.001, 1), min_size=6, max_size=6)


@given(TIMES, TIMES, st.lists(st.sampled_from([1, 0.9, 0.1]), min_size=6, max_size=6))
def test_a_runtime_that_is_nowhere_slower_never_scores_lower(baseline, slower, shares):
    faster = [seconds * share for seconds, share in zip(slower, shares, strict=True)]
    for better, worse in zip(score_of(baseline, faster), score_of(baseline, slower), strict=True):
        assert better >= worse * (1 - 1e-12)
