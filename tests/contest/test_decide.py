import dataclasses

import pytest
from msgspec.structs import replace

from mlx_referee.contest.decide import decide, failure_of
from mlx_referee.errors import Code, Exit
from mlx_referee.formats.timings import Counters
from support.records import DIGESTS, run_with


def verdict(*arguments, **options):
    return decide(*run_with(*arguments, **options))


def test_the_score_weighs_decode_three_times_as_much_as_prefill():
    score = verdict([(2, 1.5)] * 3)
    assert score.score == pytest.approx(2**0.75 * 1.5**0.25)
    assert (score.passed, score.status, score.change, score.failure) == (
        True,
        "passed",
        "faster",
        None,
    )
    assert score.metrics.baseline_decode_seconds_per_token == pytest.approx(0.1)
    assert score.metrics.decode_seconds_per_token == pytest.approx(0.05)
    assert score.metrics.prefill_seconds_per_token == pytest.approx(0.005 / 1.5)
    assert score.estimates.decode.bootstrap.current.mean == pytest.approx(20)


def test_the_weights_are_the_challenges():
    assert verdict([(4, 1)] * 2, decode_weight=0.5, prefill_weight=0.5).score == pytest.approx(2)


def test_pairing_removes_a_drift_that_swamps_the_published_bootstrap():
    score = verdict([(1.02, 1.02), (1.021, 1.02), (1.019, 1.02)], drifts=[1, 1.4, 0.7])
    assert score.change == "faster"
    assert score.estimates.decode.bootstrap.ci95[0] < 1
    metrics = score.metrics
    ratio = metrics.baseline_decode_seconds_per_token / metrics.decode_seconds_per_token
    assert ratio == pytest.approx(metrics.decode_speedup)
    assert (score.score_ci95[0] * score.score_ci95[1]) ** 0.5 == pytest.approx(score.score)


@pytest.mark.parametrize(
    ("decodes", "change"), [((0.99, 1.05, 1.02), "unclear"), ((0.97, 0.971, 0.972), "slower")]
)
def test_a_change_is_named_only_when_the_interval_excludes_one(decodes, change):
    assert verdict([(decode, 1) for decode in decodes]).change == change


@pytest.mark.parametrize(
    ("mode", "prefills", "status", "code"),
    [
        ("preview", (0.92, 0.94, 0.96), "passed", None),
        ("official", (0.92, 0.94, 0.96), "failed", Code.BELOW_FLOOR),
        ("preview", (0.90, 0.901, 0.902), "failed", Code.BELOW_FLOOR),
        ("official", (0.5, 0.94, 1.5), "incomplete", Code.TOO_NOISY),
        ("official", (0.1, 0.2, 0.15), "failed", Code.BELOW_FLOOR),
        ("preview", (0.5, 0.94, 1.5), "passed", None),
    ],
)
def test_floors_and_noise(mode, prefills, status, code):
    score = verdict([(2, prefill) for prefill in prefills], mode)
    assert (score.status, score.failure and score.failure.code) == (status, code)
    assert (score.score is None) == (score.score_ci95 is None) == (status != "passed")
    assert score.metrics.passed_decode_speedup_floor is True


def test_an_implausible_score_is_held():
    assert verdict([(50, 50)] * 2).hold == "implausible"
    assert verdict([(5, 5)] * 2).hold is None


def _cut_short(session):
    first, *rest = session.candidate.requests
    requests = (replace(first, output_tokens=first.output_tokens - 1), *rest)
    return replace(session, candidate=replace(session.candidate, requests=requests))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda sessions: sessions[:2],
        lambda sessions: (*sessions[:2], sessions[0]),
        lambda sessions: (*sessions[:2], _cut_short(sessions[2])),
        lambda s: (*s[:2], replace(s[2], digests=replace(DIGESTS, submission="b" * 64))),
    ],
    ids=["missing", "repeated", "cut short", "of another submission"],
)
def test_no_estimate_is_made_from_incomplete_evidence(spoil):
    challenge, records = run_with([(2, 2)] * 3)
    score = decide(challenge, dataclasses.replace(records, sessions=spoil(records.sessions)))
    assert (score.status, score.failure.code) == ("incomplete", Code.INSUFFICIENT_EVIDENCE)
    assert score.estimates is score.metrics.decode_speedup is None


def test_a_job_that_never_ran_is_incomplete_and_its_gates_are_skipped():
    challenge, records = run_with([(2, 2)] * 2)
    score = decide(challenge, dataclasses.replace(records, benchmark=None, sessions=()))
    assert (score.status, score.failure.job) == ("incomplete", "benchmark")
    assert (score.gates.correctness, score.metrics.passed_correctness) == ("skipped", None)


@pytest.mark.parametrize("code", Code)
def test_no_failure_leaves_a_score(code):
    challenge, records = run_with([(2, 2)] * 2)
    failed = replace(records.benchmark, failure=failure_of(code, "benchmark"))
    score = decide(challenge, dataclasses.replace(records, benchmark=failed))
    assert (score.passed, score.score) == (False, None)
    assert score.status == ("failed" if code.exit is Exit.FAILED else "incomplete")


def test_counters_become_diagnostics_and_leave_the_score_alone():
    challenge, records = run_with([(2, 2)] * 2)
    counters = Counters(expert_bytes_read=129e9, expert_cache_hits=30, expert_cache_misses=10)
    sessions = [
        replace(s, candidate=replace(s.candidate, counters=counters)) for s in records.sessions
    ]
    score = decide(challenge, dataclasses.replace(records, sessions=tuple(sessions)))
    assert (score.metrics.expert_hit_rate, score.metrics.bandwidth_gb_per_token) == (0.75, 1.0)
    assert score.metrics.expert_read_seconds is None
    assert score.score == decide(challenge, records).score
