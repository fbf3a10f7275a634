import dataclasses
from statistics import geometric_mean

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from mlx_referee.contest.decide import decide
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.tracks.generate.totals import figure_ratios
from mlx_referee.errors import Code, DocumentError
from mlx_referee.formats.challenge import read_challenge
from mlx_referee.formats.documents import encode_checked
from mlx_referee.formats.public import read_records
from mlx_referee.formats.timings import Settling
from mlx_referee.measure.speedups import estimate_speedups
from mlx_referee.storage.bundled import EXAMPLES
from support.challenges import ROOT, SUBMISSIONS

SAMPLE = ROOT / "tests/formats/samples/3/generate"
EXAMPLE = EXAMPLES / "generate"


def scored(rules=None, **slower):
    """Decide the sample run, with a candidate that is the baseline but for these factors in chat."""
    records = read_records(SAMPLE)
    challenge = records.setup.challenge
    scenarios = [replace(each, first_token_floor=0) for each in challenge.scenario]
    challenge = replace(challenge, scenario=(replace(scenarios[0], **rules or {}), *scenarios[1:]))

    def changed(run):
        scaled = {
            key: type(getattr(run, key))(getattr(run, key) * by) for key, by in slower.items()
        }
        return replace(run, **scaled) if run.name == "chat" else run

    sessions = tuple(
        replace(
            s, candidate=replace(s.baseline, scenarios=tuple(map(changed, s.baseline.scenarios)))
        )
        for s in records.sessions
    )
    return decide(challenge, dataclasses.replace(records, sessions=sessions))


def test_the_score_is_the_weighted_geometric_mean():
    assert scored().score == pytest.approx(1)
    assert scored(seconds=0.5).score == pytest.approx(2**0.3)


@pytest.mark.parametrize(
    ("floor", "figure"),
    [
        ("floor", "seconds"),
        ("first_token_floor", "first_token_seconds"),
        ("between_tokens_floor", "reader_pace_seconds"),
    ],
)
def test_each_floor_holds_its_own_figure(floor, figure):
    assert scored({floor: 0.9}, **{figure: 1.1}).passed
    failed = scored({floor: 0.9}, **{figure: 1.2})
    assert failed.failure.code is Code.BELOW_FLOOR
    (row,) = (row for row in track_of(failed).summarise(failed) if row.outcome == "failed")
    assert row.name.startswith("chat")
    assert "0.833×" in row.result


def test_a_stored_run_keeps_the_99th_percentile_for_its_floor():
    records = read_records(ROOT / "tests/formats/samples/2/generate")
    chat = decide(records.setup.challenge, records).metrics.scenarios[0]
    ratios = figure_ratios(records.sessions, "chat", "between_tokens_p99_seconds")
    assert chat.between_tokens.ratio == pytest.approx(geometric_mean(ratios))


def test_two_sessions_that_differ_widely_still_give_a_score_that_can_be_stored():
    records = read_records(SAMPLE)
    first, second = records.sessions
    instant = [replace(run, reader_pace_seconds=1e-9) for run in first.candidate.scenarios]
    first = replace(first, candidate=replace(first.candidate, scenarios=tuple(instant)))
    score = decide(records.setup.challenge, dataclasses.replace(records, sessions=(first, second)))
    assert score.metrics.scenarios[0].between_tokens.ci95[1] == 1e18
    encode_checked(score)


def test_a_wait_for_the_machine_is_reported_and_no_session_is_dropped():
    records = read_records(SAMPLE)
    waited = Settling(waited_seconds=6, slow=False, throttled=True)
    sessions = (replace(records.sessions[0], settling=waited), *records.sessions[1:])
    score = decide(records.setup.challenge, dataclasses.replace(records, sessions=sessions))
    assert score.score == decide(records.setup.challenge, records).score
    (drift,) = (row for row in track_of(score).summarise(score) if row.name == "Drift")
    assert "waited 6 s for a slow or hot machine; it had not settled in 1 of 2" in drift.result


def test_a_side_with_fewer_tokens_has_no_score():
    assert scored(output_tokens=0.5).failure.code is Code.INSUFFICIENT_EVIDENCE


def test_the_interval_covers_a_drafters_luck():
    """Each session's speedup is a new draw, as it is when the two sides write different texts."""
    random, template, covered = np.random.default_rng(0), read_records(SAMPLE).sessions[0], 0
    run = template.baseline.scenarios[0]
    for _ in range(400):
        sessions = [
            replace(
                template,
                shard=0,
                first=("baseline", "candidate")[n % 2],
                candidate=replace(
                    template.candidate, scenarios=(replace(run, seconds=run.seconds / luck),)
                ),
            )
            for n, luck in enumerate(2 * random.lognormal(sigma=0.3, size=8))
        ]
        low, high = estimate_speedups(sessions, {run.name: 1}).overall.estimate.ci95
        covered += low < 2 < high
    assert 0.92 < covered / 400 < 0.98


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('name = "edit"', 'name = "chat"', "is used twice"),
        ('name = "edit"', 'name = "code"', "kind: is missing"),
        ("[128, 160]", "[160, 128]", "larger number first"),
        ("[128, 160]", "[128, 200000]", "prompt_tokens"),
        ("[3, 5]", "65", "concurrency"),
        ('track = "generate"', 'track = "speed"', 'needs track = "generate"'),
    ],
)
def test_a_mistake_in_a_scenario_is_named(tmp_path, old, new, message):
    (tmp_path / "challenge.toml").write_text(
        (EXAMPLE / "challenge.toml").read_text().replace(old, new)
    )
    with pytest.raises(DocumentError, match=message):
        read_challenge(tmp_path)


def test_lengths_are_fitted_to_a_short_context():
    challenge = read_challenge(EXAMPLE)
    changes = track_of(challenge).fit_lengths(challenge, 200)["scenario"]
    for scenario, change in zip(challenge.scenario, changes, strict=True):
        fitted = msgspec.convert({**msgspec.to_builtins(scenario), **change}, type(scenario))
        if scenario.shape.max_tokens <= 200:
            assert fitted == scenario
        else:
            assert 160 <= fitted.shape.max_tokens <= 200


@pytest.mark.parametrize("name", ["prompt-lookup", "draft-model", "lean-turns"])
def test_the_honest_submissions_build_on_the_examples_own_baseline(name):
    for file in ("stock.py", "transform.py"):
        for folder in (SUBMISSIONS / name, EXAMPLE / "submission"):
            assert (folder / file).read_text() == (EXAMPLE / "baseline" / file).read_text()


def test_only_an_official_run_on_a_gpu_is_longer():
    challenge = read_challenge(EXAMPLE)
    runs = [("official", True), ("official", False), ("preview", True)]
    assert [challenge.scenarios_for(*run)[0].repeats for run in runs] == [5, 1, 1]
