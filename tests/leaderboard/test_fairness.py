"""Seasons follow the rules, and nobody pays for another's trouble."""

import math

import msgspec
import pytest
from msgspec.structs import replace

from mlx_referee.contest.decide import decide, failure_of
from mlx_referee.errors import Code
from mlx_referee.formats.board import Origin
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.score import Noise
from mlx_referee.leaderboard.ledger import FREE_NOISY_RUNS, replay
from mlx_referee.leaderboard.seasons import rules_digest
from mlx_referee.leaderboard.standings import Standing
from mlx_referee.leaderboard.update import admit_ruling
from support.board import SEASON, Log
from support.records import CHALLENGE, HASH, run_with

AUTHOR = Origin(author="author-1")
RULED = replace(SEASON, rules=HASH)


def digest_with(table, **keys):
    changed = replace(CHALLENGE, **{table: replace(getattr(CHALLENGE, table), **keys)})
    return rules_digest(changed, HASH, 2)


@pytest.mark.parametrize(
    ("table", "keys", "same"),
    [
        ("score", {"decode_weight": 0.25, "prefill_weight": 0.75}, False),
        ("score", {"prefill_floor": 0.5}, False),
        ("workload", {"prompt_tokens": 64}, False),
        ("official", {"decode_tokens": 64}, False),
        ("fidelity", {"budget": 2.0}, False),
        ("limits", {"memory_gb": 1.0}, False),
        ("draft", {"ceiling": 9.0}, False),
        ("review", {"rules": ("No requantising.",)}, False),
        ("official", {"sessions": 24}, True),
        ("workload", {"gpu_repeats": 2}, True),
        ("preview", {"decode_tokens": 64}, True),
        ("board", {"attempts": 5, "season": "Next"}, True),
        ("limits", {"load_seconds": 999.0}, True),
        ("model", {"id": "mirror/model"}, True),
        ("review", {"turns": 99}, True),
    ],
)
def test_only_what_changes_a_scores_meaning_starts_a_season(table, keys, same):
    assert (digest_with(table, **keys) == rules_digest(CHALLENGE, HASH, 2)) is same


def test_so_do_the_model_the_scoring_version_and_any_key_of_a_later_referee():
    class Later(Challenge, frozen=True, kw_only=True):
        scenario: tuple[int, ...] = ()

    later, usual = Later(**msgspec.structs.asdict(CHALLENGE)), rules_digest(CHALLENGE, HASH, 2)
    assert rules_digest(later, HASH, 2) == usual
    others = [(replace(later, scenario=(1,)), HASH, 2), (later, "b" * 64, 2), (later, HASH, 1)]
    assert usual not in [rules_digest(*other) for other in others]


def test_an_old_season_goes_on_only_under_the_very_same_rules():
    log = Log()
    log.run("a", 1.2)
    log.run("b", 1.1, conditions=RULED)
    assert len(replay(log).seasons) == 1
    log.run("c", 1.1, conditions=replace(SEASON, rules="b" * 64))
    log[-1] = replace(log[-1], score=replace(log[-1].score, scoring_version=1))
    assert [len(season.listings) for season in replay(log).seasons] == [2, 1]


JITTER = (1.3, 0.8, 1.1, 0.7, 1.2, 0.9, 1.25, 0.75)


@pytest.mark.parametrize(
    ("baseline", "candidate", "source", "counts"),
    [
        (JITTER, [1] * 8, "baseline", False),
        (JITTER, JITTER[::-1], "machine", False),
        ([1] * 8, JITTER, "candidate", True),
        ([1, 1.05] * 4, JITTER, "candidate", True),  # it hides its jitter in a little of theirs
        (JITTER[:2], [1, 1], "unknown", True),
    ],
)
def test_too_noisy_says_how_wide_and_whose(baseline, candidate, source, counts):
    speedups = [(1.5 * b / c,) * 2 for b, c in zip(baseline, candidate, strict=True)]
    challenge, records = run_with(speedups, "official", drifts=baseline)
    score = decide(challenge, records)
    assert score.failure.code is Code.TOO_NOISY
    assert (score.noise.source, score.counts_as_attempt) == (source, counts)
    assert f"±{100 * score.noise.half_width:.3g}%, and the limit is ±5%" in score.failure.detail
    old = decide(
        challenge,
        type(records)(**vars(records) | {"setup": replace(records.setup, scoring_version=1)}),
    )
    assert (old.noise, old.failure.detail, old.counts_as_attempt) == (None, None, True)


def test_a_rivals_failure_is_no_attempt():
    challenge, records = run_with([(1, 1)] * 2, "official")
    failed = replace(records.benchmark, failure=failure_of(Code.RIVAL_FAILED, "benchmark"))
    score = decide(challenge, type(records)(**vars(records) | {"benchmark": failed}))
    assert (score.status, score.counts_as_attempt) == ("incomplete", False)


def free_run(log, code, source=None, rival=None):
    run = log.run(code, rival=rival, fault=Code.TOO_NOISY if source else Code.RIVAL_FAILED)
    noise = source and Noise(half_width=0.1, max_half_width=0.05, source=source)
    log[-1] = replace(log[-1], score=replace(log[-1].score, counts_as_attempt=False, noise=noise))
    return run


def test_provoking_noise_buys_only_a_few_runs():
    log = Log(origin=AUTHOR)
    runs = [free_run(log, "a", "machine") for _ in range(FREE_NOISY_RUNS + 2)]
    assert [log(run).attempt for run in runs] == [None] * FREE_NOISY_RUNS + [1, 2]


@pytest.mark.parametrize(("source", "tries"), [(None, 1), ("baseline", 1), ("machine", 2)])
def test_a_holders_crash_or_jitter_costs_its_challenger_nothing(source, tries):
    log = Log()
    log.record("held", 1.2)
    log.run("a", 1.3)
    spoilt, match = free_run(log, "a", source, "held"), log.run("a", 1.1, rival="held")
    assert (log(spoilt).attempt, log(match).attempt) == (None, 2)
    assert log(match).widening == math.sqrt(tries)


def test_a_holder_that_fails_twice_loses_the_record_unless_it_is_excused():
    log = Log()
    holder, challenger = log.record("held", 1.2), log.run("a", 1.3)
    for _ in range(2):
        free_run(log, "stranger", rival="held")  # no confirmation, so it does not count
    free_run(log, "a", rival="held")
    assert log.holder == holder
    second = free_run(log, "a", rival="held")
    assert (log(holder).standing, log(challenger).standing) == (
        Standing.DISQUALIFIED,
        Standing.CHALLENGER,
    )
    log.append(admit_ruling(log, ruling := log.ruling("excuse", second)))
    assert (log.holder, admit_ruling(log, ruling)) == (holder, None)


def test_a_run_that_is_turned_away_costs_nothing_and_a_confirmation_is_let_in():
    log = Log(attempts=1, origin=AUTHOR, conditions=RULED)
    log.run("a", 1.2)
    away, confirmation = (log.lost(code, conditions=RULED) for code in "ba")
    assert (log(away).standing, log(away).attempt) == (Standing.OVER_LIMIT, None)
    assert log(confirmation).standing is Standing.LOST
