"""How the work is sized, and how the time is shared out."""

import math

import pytest

from mlx_referee.compare.pacing import Outlook, goes_within
from mlx_referee.compare.plan import Sizing, Work, make_plan
from mlx_referee.compare.stopping import StopRule
from mlx_referee.compare.workloads import DEPTHS, SidePace, deep_prompt_tokens, paces_to_size_by

DEFAULT = StopRule(precision=0.01, seconds=300)


def pace(prefill_rate, decode_rate):
    lengths = [48, 256, 2048, *map(deep_prompt_tokens, DEPTHS)]
    return SidePace({length: length / prefill_rate for length in lengths}, 1 / decode_rate)


def plan(side, kinds=(), seconds=20, context=131_072, **work):
    sizing = Sizing(paces=[side, side], lacks={}, session_seconds=seconds, context=context)
    return make_plan(Work(kinds, (), DEFAULT, quick=False, **work), sizing)


def by_name(made):
    return {each.name: each for each in made.workloads}


@pytest.mark.parametrize("rates", [(200, 12), (600, 30), (5000, 100), (50_000, 250)])
def test_a_slower_model_gets_fewer_tokens_and_still_fits_its_session(rates):
    side = pace(*rates)
    made = plan(side)
    quicker = by_name(plan(pace(rates[0] * 4, rates[1] * 4)))
    assert sum(each.seconds([side, side]) for each in made.workloads) <= 20
    assert sum(each.tokens for each in made.workloads) < sum(
        each.tokens for each in quicker.values()
    )


@pytest.mark.parametrize(
    ("rate", "seconds", "context", "depth"),
    [
        (50_000, 20, 131_072, 32_768),
        (50_000, 20, 8192, 8192),
        (5000, 20, 131_072, 4096),
        (5000, 100, 131_072, 32_768),
    ],
)
def test_deep_goes_as_far_as_the_time_and_the_context_allow(rate, seconds, context, depth):
    deep = by_name(plan(pace(rate, 100), seconds=seconds, context=context))["deep"]
    assert depth - 256 < deep.turns[0][0].prompt < deep.max_tokens <= depth


@pytest.mark.parametrize("stops_at", [256, 2048])
def test_a_side_that_is_slow_only_on_long_prompts_does_not_shrink_them(stops_at):
    quick = pace(50_000, 100)
    slow = SidePace({48: quick.prefill(48), stops_at: 6.0}, quick.step_seconds)
    assert paces_to_size_by([quick, slow]) == paces_to_size_by([slow, quick]) == [quick, quick]
    assert paces_to_size_by([quick, pace(5000, 10)])[1].prefill(2048) == pytest.approx(2048 / 5000)


def test_deep_is_skipped_with_its_reason_unless_it_is_named():
    slow = pace(200, 12)
    assert "--scenario deep" in plan(slow).asked[-1].skipped
    assert "holds 2,048" in plan(pace(50_000, 100), context=2048).asked[-1].skipped
    assert list(by_name(plan(slow, kinds=["deep"]))) == ["deep"]


@pytest.mark.parametrize("rates", [(200, 12), (5000, 100), (50_000, 250)])
def test_turns_takes_far_longer_for_a_side_that_loses_its_cache(rates):
    side = pace(*rates)
    turns = by_name(plan(side))["turns"]
    prefilled_again = side.prefill(turns.turns[0][0].prompt) * (len(turns.turns) - 1)
    assert prefilled_again > 0.3 * turns.seconds([side])


def test_a_bisection_gets_the_sizes_that_showed_the_fault():
    first = by_name(plan(pace(50_000, 250)))["deep"]
    again = plan(pace(200, 12), only=["deep"], sizes={"deep": first.turns})
    assert again.workloads == [first]


@pytest.mark.parametrize("overhead", [0.3, 2, 5.4, 12, 30])
@pytest.mark.parametrize("seconds", [200, 240, 1500])
def test_sessions_fill_the_time_with_an_even_count_of_six_or_more(overhead, seconds):
    done = 0
    left = seconds
    while True:
        outlook = Outlook(stop=DEFAULT, done=done, seconds_left=left, overhead_seconds=overhead)
        if outlook.sessions_left == 0:
            break
        left -= outlook.timed_seconds + overhead
        done += 1
    assert (done % 2, done >= 6, left) == (0, True, pytest.approx(0, abs=1e-6))


@pytest.mark.parametrize(("overhead", "sessions"), [(2.5, 16), (3.2, 12), (4, 10)])
def test_there_are_as_many_sessions_as_leave_most_of_the_time_on_the_clock(overhead, sessions):
    done = 0
    timed = 0
    while True:
        left = 259 - timed - done * overhead
        times = {"seconds_left": left, "overhead_seconds": overhead, "timed_so_far": timed}
        outlook = Outlook(stop=DEFAULT, done=done, **times)
        if outlook.sessions_left == 0:
            break
        timed += outlook.timed_seconds
        done += 1
    assert (done, timed / DEFAULT.seconds) == (sessions, pytest.approx(0.73, abs=0.01))


def test_a_fixed_count_has_no_time_limit():
    outlook = Outlook(stop=StopRule(sessions=40), done=1, seconds_left=math.inf, overhead_seconds=3)
    assert (outlook.sessions_left, outlook.timed_seconds) == (39, 21)


def test_each_scenario_gets_a_go_and_then_an_equal_share():
    assert goes_within(0, {"quick": 1, "slow": 4}) == {"quick": 1, "slow": 1}
    assert goes_within(16, {"quick": 1, "slow": 4}) == {"quick": 8, "slow": 2}
