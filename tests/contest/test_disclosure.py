"""What a hidden run publishes, for records with chosen timings."""

import dataclasses
import json
import math
import re

import numpy as np
import pytest
from msgspec.structs import fields, replace

from mlx_referee.contest.comment.text import Subject, comment_text
from mlx_referee.contest.decide import decide, failure_of
from mlx_referee.contest.disclosure import disclosed
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.wording import remedy_text
from mlx_referee.errors import Code
from mlx_referee.formats.documents import encode_checked
from mlx_referee.formats.identity import Shard, shard_of
from mlx_referee.formats.questions import MAX_QUESTIONS
from mlx_referee.formats.records import (
    AnswersRecord,
    BenchmarkRecord,
    FirstTokenGate,
    JudgeRecord,
    MergedShard,
    MergeRecord,
    ReplayTotals,
    Sampling,
)
from mlx_referee.formats.scales import scale_of
from mlx_referee.formats.scenarios import MAX_SCENARIOS, Scenario
from mlx_referee.formats.timings import Counters, ScenarioRun, Settling
from mlx_referee.formats.types import Part
from mlx_referee.stats import PairSums
from support.records import DIGESTS, MACHINE, run_with

QUESTIONS = 6
NOT_THE_WORKERS = {
    "schema_version", "shard", "digests", "machine", "public_gate", "served", "name", "sessions",
    "schedule", "requests", "output_tokens", "tokens", "conversations", "case_count",
    "answer_count", "required", "model",
}  # fmt: skip
JUDGED_BITS = math.log2(math.comb(MAX_QUESTIONS + 2, 2))
"""Both of the judge's counts, of which one is at most the other."""


def hidden(records, **setup):
    """The same records as those of a hidden run that asked questions, with every diagnostic."""
    counters = Counters(**dict.fromkeys(Counters.__struct_fields__, 123456.789))
    sessions = tuple(
        replace(
            session,
            first=("baseline", "candidate")[session.index % 2],
            candidate=replace(session.candidate, counters=counters, disk_bytes_read=7654321),
            settling=Settling(waited_seconds=1.7, slow=True, throttled=False),
        )
        for session in records.sessions
    )
    first = FirstTokenGate(
        case_count=QUESTIONS,
        pass_count=QUESTIONS,
        mean_seconds=0.123,
        p50_seconds=0.111,
        max_seconds=0.456,
    )
    return dataclasses.replace(
        records,
        setup=replace(
            records.setup, hidden=True, question_count=QUESTIONS, digests=DIGESTS, **setup
        ),
        benchmark=replace(records.benchmark, first_token=first),
        answers=AnswersRecord(answer_count=QUESTIONS),
        judge=JudgeRecord(model="judge", case_count=QUESTIONS, verdict_count=5, pass_count=3),
        sessions=sessions,
    )


def speed_run(sessions=8, decode=1.3, prefill=1.1, noise=0.01, seed=0, **rules):
    luck = np.random.default_rng(seed).lognormal(sigma=noise, size=(sessions, 2))
    return hidden(run_with((luck * (decode, prefill)).tolist(), "official", **rules)[1])


def generate_run(sessions=8, scenarios=2, seed=0, floors=None, **slower):
    """The candidate is 1.25 times as fast in everything, but for these factors in scenario 0."""
    random = np.random.default_rng(seed)
    tables = [Scenario(name=f"s{n}", kind="chat", **floors or {}) for n in range(scenarios)]
    times = {
        "seconds": 6.0,
        "first_token_seconds": 0.5,
        "between_tokens_p50_seconds": 0.09,
        "between_tokens_p99_seconds": 0.15,
        "reader_pace_seconds": 0.08,
        "longest_gap_seconds": 0.2,
    }

    def side(run, speedup, slower):
        timed = [
            ScenarioRun(
                name=table.name,
                requests=1,
                output_tokens=60,
                peak_ram_gb=0.7,
                **{
                    key: float(random.lognormal(math.log(seconds / speedup), 0.01))
                    * (slower.get(key, 1) if table is tables[0] else 1)
                    for key, seconds in times.items()
                },
            )
            for table in sorted(tables, key=lambda table: table.name)
        ]
        return replace(run, requests=(), scenarios=tuple(timed))

    records = speed_run(sessions)
    challenge = replace(records.setup.challenge, track="generate", scenario=tuple(tables))
    return dataclasses.replace(
        records,
        setup=replace(records.setup, challenge=challenge),
        benchmark=replace(
            records.benchmark, sampling=Sampling(**dict.fromkeys(Sampling.__struct_fields__, 1))
        ),
        sessions=tuple(
            replace(s, baseline=side(s.baseline, 1, {}), candidate=side(s.candidate, 1.25, slower))
            for s in records.sessions
        ),
    )


def draft_run(conversations=50, cpu_limit=None):
    """With as many draft positions as a challenge may have, and a rival."""
    steps = np.random.default_rng(0).integers(80, 120, conversations).tolist()
    tokens = 256 * conversations
    replay = ReplayTotals(
        tokens_over_steps=PairSums.of([256] * conversations, steps),
        over_rival=PairSums.of(steps[::-1], steps),
        accepted=(sum(steps), tokens - 2 * sum(steps), *[0] * 254),
        failed_requests=37,
        latency_p50_seconds=0.011,
        latency_p95_seconds=0.023,
        latency_max_seconds=0.5,
        cpu_seconds_per_token=0.0019,
        peak_ram_gb=0.37,
    )
    records = speed_run()
    rules = replace(
        records.setup.challenge.draft, max_draft_tokens=256, cpu_seconds_per_token=cpu_limit
    )
    challenge = replace(records.setup.challenge, track="draft", draft=rules)
    return dataclasses.replace(
        records,
        setup=replace(records.setup, challenge=challenge, question_count=0),
        benchmark=BenchmarkRecord(served=True, replay=replay),
        answers=AnswersRecord(),
        judge=JudgeRecord(),
        sessions=(),
    )


def shard(records, index, count):
    own = [replace(s, shard=index) for s in records.sessions if shard_of(s.index, count) == index]
    setup = replace(records.setup, shard=Shard(index=index, count=count))
    return dataclasses.replace(records, setup=setup, sessions=tuple(own))


def merged(records, count, publish=disclosed):
    shards = [publish(shard(records, index, count)) for index in range(1, count + 1)]
    listed = [MergedShard(index=n, run_attempt=1, machine=MACHINE) for n in range(1, count + 1)]
    return dataclasses.replace(
        shards[0],
        sessions=tuple(session for each in shards for session in each.sessions),
        totals=tuple(totals for each in shards for totals in each.totals),
        merge=MergeRecord(shards=tuple(listed), executed=True),
    )


def score_of(records):
    return decide(records.setup.challenge, records)


def bits_of(value, name="", annotation=None):
    """Count what a worker can choose. A figure with no scale fails, unless it is not the worker's."""
    if name in NOT_THE_WORKERS or value is None:
        return 0
    if isinstance(value, Part):
        return sum(bits_of(getattr(value, f.name), f.name, f.type) for f in fields(value))
    if isinstance(value, tuple):
        return sum(bits_of(item, name, annotation) for item in value)
    if name in ("pass_count", "verdict_count"):  # a first token's must be the number of questions
        return 0
    scale = scale_of(annotation)
    assert scale is not None, name
    assert value in (scale.round(value), math.ceil(scale.round(value))), name
    return math.log2(len(scale) + 1)  # it may also be null


def published_bits(records):
    shown = disclosed(records)
    assert shown.totals
    assert disclosed(shown) == shown
    after_the_gate = [d for d in shown.documents if d not in (shown.setup, shown.transform)]
    return JUDGED_BITS * (shown.judge.case_count > 0) + sum(map(bits_of, after_the_gate))


@pytest.mark.parametrize("piece", [lambda run: run, lambda run: shard(run, 1, 2)])
def test_what_a_worker_can_signal_is_bounded_and_does_not_grow_with_the_sessions(piece):
    assert published_bits(piece(speed_run(4))) == published_bits(piece(speed_run(200))) <= 250
    one = published_bits(piece(generate_run(4, scenarios=1)))
    assert one == published_bits(piece(generate_run(200, scenarios=1))) <= 250
    most = published_bits(piece(generate_run(scenarios=MAX_SCENARIOS)))
    assert (most - one) / (MAX_SCENARIOS - 1) <= 60


def test_a_drafter_can_signal_no_more_with_more_conversations_or_positions():
    assert published_bits(draft_run(50)) == published_bits(draft_run(5000)) <= 250


@pytest.mark.parametrize("make", [speed_run, generate_run, draft_run])
def test_the_totals_give_the_score_and_an_interval_that_is_no_narrower(make):
    exact, shown = score_of(make()), score_of(disclosed(make()))
    assert (shown.passed, shown.gates, shown.change) == (True, exact.gates, exact.change)
    assert shown.score == pytest.approx(exact.score, rel=0.0006)
    widths = [high - low for low, high in (exact.score_ci95, shown.score_ci95)]
    assert 0.999 * widths[0] <= widths[1] <= 1.02 * widths[0]
    assert shown.metrics.peak_ram_gb == pytest.approx(exact.metrics.peak_ram_gb, rel=0.06)
    encode_checked(shown)


def test_a_speed_run_keeps_its_diagnostics_and_a_bootstrap_that_is_not_recomputed():
    exact, shown = score_of(speed_run()), score_of(disclosed(speed_run()))
    for key in exact.metrics.__struct_fields__:
        value = getattr(exact.metrics, key)
        coarse = pytest.approx(value, rel=0.25) if isinstance(value, float) else value
        assert getattr(shown.metrics, key) == coarse, key
    phase, before = shown.estimates.decode, exact.estimates.decode.bootstrap
    assert (phase.session_speedups, phase.bootstrap.current) == ((), None)
    assert phase.bootstrap.ci95 == pytest.approx(before.ci95, rel=0.004)
    text = comment_text(Subject("test", ".", True, None), shown, track_of(shown).summarise(shown))
    assert "unpaired, not recomputed" in text
    assert "it had not settled in at least 5 of 8 sessions" in text


@pytest.mark.parametrize("make", [speed_run, generate_run])
@pytest.mark.parametrize("count", [3, 8])
def test_shards_totals_merge_to_what_their_sessions_would_and_have_no_bootstrap(make, count):
    exact = score_of(merged(make(), count, publish=lambda records: records))
    shown = score_of(disclosed(merged(make(), count)))
    assert shown.score == pytest.approx(exact.score, rel=0.0005)
    assert shown.score_ci95 == pytest.approx(exact.score_ci95, rel=0.002)
    assert (shown.estimates.sessions, shown.estimates.machines) == (8, count)
    assert all(phase.bootstrap is None for phase in shown.estimates.phases.values())


def as_published(records):
    shown = disclosed(records)
    assert disclosed(shown) == shown
    return [json.loads(encode_checked(each)) for each in (*shown.documents, score_of(shown))]


def failing_the_judge(seed):
    records = speed_run(seed=seed)
    judge = replace(records.judge, required=True, verdict_count=QUESTIONS, pass_count=0)
    return dataclasses.replace(records, judge=judge)


def failing_a_first_token(seed):
    records = speed_run(seed=seed)
    first = replace(records.benchmark.first_token, pass_count=seed)
    failure = failure_of(Code.FIRST_TOKEN, "benchmark")
    benchmark = replace(records.benchmark, first_token=first, failure=failure)
    return dataclasses.replace(records, benchmark=benchmark, answers=None, judge=None)


@pytest.mark.parametrize(
    ("make", "code", "detail"),
    [
        (lambda n: speed_run(prefill=0.5, seed=n), Code.BELOW_FLOOR, "under score.prefill_floor."),
        (
            lambda n: merged(speed_run(decode=0.5, seed=n), 4),
            Code.BELOW_FLOOR,
            "under score.decode_floor.",
        ),
        (
            lambda n: generate_run(
                seed=n, floors={"between_tokens_floor": 1}, reader_pace_seconds=9
            ),
            Code.BELOW_FLOOR,
            "under s0.between_tokens_floor.",
        ),
        (lambda n: speed_run(noise=0.2, seed=n), Code.TOO_NOISY, "The submission's own times"),
        (lambda n: merged(speed_run(noise=0.3, seed=n), 2), Code.TOO_NOISY, "submission's own"),
        (lambda n: draft_run(50 + n, cpu_limit=0.001), Code.CPU_LIMIT, ""),
        (lambda n: dataclasses.replace(speed_run(seed=n), judge=None), Code.UNFINISHED, ""),
        (failing_the_judge, Code.SEMANTIC, ""),
        (failing_a_first_token, Code.FIRST_TOKEN, ""),
    ],
)
def test_runs_that_end_with_the_same_code_publish_the_same_files(make, code, detail):
    assert as_published(make(1)) == as_published(make(2))
    exact, shown = score_of(make(1)), score_of(disclosed(make(1)))
    assert (shown.failure.code, exact.failure.code) == (code, code)
    assert (shown.status, shown.counts_as_attempt) == (exact.status, exact.counts_as_attempt)
    assert detail in (shown.failure.detail or "")


@pytest.mark.parametrize("count", [1, 2])
def test_a_noisy_machine_costs_no_attempt_though_the_figures_are_withheld(count):
    luck = np.random.default_rng(0).lognormal(sigma=0.15, size=8)
    drifts = [1, 1.1, 2, 2.2, 0.5, 0.6, 1.5, 1.4]
    records = hidden(run_with([(2 * n, 2 * n) for n in luck], "official", drifts)[1])
    score = score_of(disclosed(records if count == 1 else merged(records, count)))
    assert (score.noise.source, score.noise.half_width) == ("machine", None)
    assert not score.counts_as_attempt


@pytest.mark.parametrize("factor", [0.99999, 1.00001])
def test_a_floor_that_is_met_or_missed_by_a_hair_is_so_in_the_totals_too(factor):
    records = speed_run(decode=0.9501 * factor, noise=0, decode_floor=0.9501)
    assert score_of(disclosed(records)).passed == (factor > 1)


@pytest.mark.parametrize(("floor", "passes"), [(0.99, True), (1.01, False)])
def test_a_merged_latency_is_rounded_too_finely_to_miss_a_floor_by_a_percent(floor, passes):
    for seed in range(10):
        records = generate_run(
            40, 1, seed, {"between_tokens_floor": floor}, reader_pace_seconds=1.25
        )
        assert score_of(disclosed(merged(records, 4))).passed == passes


def test_delaying_one_session_does_not_widen_a_preview_past_a_latency_floor():
    records = generate_run(4, 1, floors={"between_tokens_floor": 0.95}, reader_pace_seconds=2)
    first, *rest = records.sessions
    (run,) = first.candidate.scenarios
    delayed = (replace(run, reader_pace_seconds=9 * run.reader_pace_seconds),)
    first = replace(first, candidate=replace(first.candidate, scenarios=delayed))
    challenge = records.setup.challenge
    challenge = replace(challenge, preview=replace(challenge.preview, sessions=4))
    setup = replace(records.setup, mode="preview", hidden=False, challenge=challenge)
    score = score_of(dataclasses.replace(records, setup=setup, sessions=(first, *rest)))
    assert score.metrics.scenarios[0].between_tokens.ci95[1] > 0.95
    assert score.failure.code is Code.BELOW_FLOOR


@pytest.mark.parametrize("job", ["validate", "judge"])
def test_a_record_that_names_another_jobs_failure_is_no_trouble(job):
    records = disclosed(failing_a_first_token(1))
    forged = replace(records.benchmark, failure=failure_of(Code.CRASHED, job))
    assert disclosed(dataclasses.replace(records, benchmark=forged)).benchmark == forged


@pytest.mark.parametrize(
    ("make", "code", "advice"),
    [
        (speed_run, Code.WRONG_TOKEN, "passed on the public data.*replace public/texts with"),
        (generate_run, Code.FIRST_TOKEN, "referee golden --questions FILE"),
        (generate_run, Code.WRONG_TOKEN, "conversations.jsonl with your own, and then run"),
        (draft_run, Code.CRASHED, "^It failed on hidden.*replace public/conversations.jsonl"),
    ],
)
def test_the_advice_after_a_hidden_failure_fits_the_track_and_the_code(make, code, advice):
    records = make()
    failed = records.benchmark.ended_by(failure_of(code, "benchmark"))
    shown = disclosed(dataclasses.replace(records, benchmark=failed, answers=None, judge=None))
    assert re.search(advice, remedy_text(score_of(shown)))


def test_a_run_on_public_data_keeps_every_detail():
    _, records = run_with([(1.2, 1.1), (1.3, 1.1)])
    assert disclosed(records) == records
