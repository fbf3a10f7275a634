"""The rules by which a server's replies are judged."""

import numpy as np
import pytest

from mlx_referee.compare.checks.servers.filters import read_draws
from mlx_referee.compare.checks.servers.yardstick import logprob_error, parting_share, rounding_of
from mlx_referee.completions import Piece, SamplerSettings
from mlx_referee.measure.drivers.completions.top_token_reader import TopTokenReader

BEST = (-1.0, -2.0, -3.0)


def reply(shifts, tokens=None):
    return [
        Piece(0, token, "", BEST[token] + shift, (0, 1, 2), tuple(each + shift for each in BEST))
        for shift, token in zip(shifts, tokens or [0] * len(shifts), strict=True)
    ]


def test_the_limit_is_twice_bases_error_between_a_floor_and_a_cap():
    rounding = rounding_of(8.5)
    assert rounding.limit(0) == rounding.floor
    assert rounding.limit(rounding.cap) == 2 * rounding.cap
    assert rounding.limit(1.01 * rounding.cap) == rounding.floor


def test_one_bad_request_or_one_very_bad_token_is_not_lost_among_good_ones():
    good = (reply([0] * 8), reply([0] * 8))
    assert logprob_error([good]) == 0
    assert logprob_error([good, good, (good[0], reply([0.5] * 8))]) == pytest.approx(0.4)
    assert logprob_error([(good[0], reply([0] * 7 + [4]))]) == pytest.approx(0.5)


def test_what_follows_a_parting_is_not_compared_but_a_wrong_choice_counts():
    parted = reply([0, 0, 9], tokens=[0, 2, 0])
    assert logprob_error([(reply([0] * 3), parted)]) == pytest.approx(0.25)


def test_a_wrong_token_counts_although_it_came_with_no_log_probabilities():
    drafted = [*reply([0, 0]), Piece(0, 2)]
    assert logprob_error([(drafted, reply([0] * 3))]) == pytest.approx(1 / 8)


def test_by_text_a_late_parting_passes_and_partings_at_once_do_not():
    same = (reply([0] * 12), reply([0] * 12))
    late = (same[0], reply([0] * 12, tokens=[0] * 9 + [1] * 3))
    early = (same[0], reply([0] * 12, tokens=[1] * 12))
    assert parting_share([same, same, same, late]) < rounding_of(32).partings
    assert parting_share([early] * 4) > rounding_of(4).partings


def drawn(random, keeps, temperature, count=48):
    pieces = []
    for _ in range(count):
        logits = np.sort(random.normal(size=200) * 2.5)[::-1]
        logprobs = logits - np.logaddexp.reduce(logits)
        weights = np.exp(logprobs[: keeps(logprobs)] / temperature)
        token = int(random.choice(len(weights), p=weights / weights.sum()))
        pieces.append(Piece(0, token, "", None, tuple(range(11)), tuple(logprobs[:11])))
    return pieces


def nucleus(logprobs):
    return int((np.exp(logprobs).cumsum() < 0.6).sum()) + 1


TOP_K = SamplerSettings(temperature=4.0, top_k=3)
TOP_P = SamplerSettings(temperature=1.0, top_p=0.6)


@pytest.mark.parametrize(
    ("sampling", "keeps", "is_right"),
    [
        (TOP_K, lambda _: 3, True),
        (TOP_K, lambda _: 2, False),
        (TOP_K, lambda _: 5, False),
        (TOP_P, nucleus, True),
        (TOP_P, lambda _: 1, False),
        (TOP_P, len, False),
    ],
)
def test_a_filter_is_held_to_the_best_tokens_that_the_server_reports(sampling, keeps, is_right):
    random = np.random.default_rng(0)
    readings = [read_draws(drawn(random, keeps, sampling.temperature), sampling) for _ in range(20)]
    assert {reading.right for reading in readings} == {is_right}


@pytest.mark.parametrize(("temperature", "is_refused"), [(0.8, False), (3.0, True), (0.01, True)])
def test_timed_text_is_judged_from_the_best_tokens_alone(temperature, is_refused):
    random = np.random.default_rng(0)
    pieces = drawn(random, len, temperature, count=128)
    reading = TopTokenReader(None, 200, special_tokens=()).reading_of(pieces, 0.8)
    assert bool(reading.fault) == is_refused
