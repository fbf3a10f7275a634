from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from mlx_referee.contest.tracks.speed.cases import public_sessions
from mlx_referee.contest.tracks.speed.rules import choose_schedule
from mlx_referee.formats.challenge import Plan
from mlx_referee.formats.golden import read_golden
from mlx_referee.measure.runtime import turns_of
from mlx_referee.measure.sessions import Pace, deferred_seconds, stints, warm_up_turns
from mlx_referee.storage.bundled import EXAMPLES
from support.records import CHALLENGE, MACHINE


@pytest.mark.parametrize(
    ("machine", "schedule"),
    [({}, "interleaved"), ({"device": "metal"}, "exclusive"), ({"memory_gb": 6}, "exclusive")],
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
    warm_up = [
        t
        for turn in warm_up_turns(SimpleNamespace(chunk_tokens=128), golden.cases[0])
        for t in turn.tokens
    ][:512]
    requests = public_sessions(golden, Plan(prefills=9))[index]
    assert [len(case.steps) for case in requests] == [256, 1, 1, 1]
    assert len({tuple(warm_up), *(case.prompt_tokens for case in requests)}) == 5


def test_a_stint_is_as_many_turns_as_fit_in_its_seconds_and_at_least_one():
    turns = turns_of(range(20), range(7), 8)
    assert stints(turns, Pace(prefill=0.01, decode=0.02), 0.07) == [1, 1, 2, 3, 3]
    assert stints(turns, Pace(prefill=0.01, decode=0.02), 0.03) == [1] * 10
    assert stints(turns, Pace(prefill=0.01, decode=0.02), 0) == [1] * 10


def test_only_the_first_steps_excess_counts_as_deferred_prefill():
    assert deferred_seconds([10, 13, 14, 15, 16]) == 1.5
    assert deferred_seconds([10, 11, 12, 19, 20]) == deferred_seconds([10, 13]) == 0
