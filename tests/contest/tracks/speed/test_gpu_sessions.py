"""A GPU gets more sessions. No GPU is at hand, so the machine only says that it has one."""

import dataclasses
import zipfile
from collections import Counter
from itertools import chain

import pytest
from msgspec.structs import replace

from mlx_referee.contest.commands import private
from mlx_referee.contest.commands.calibrate import calibrate
from mlx_referee.contest.commands.options import CalibrateOptions
from mlx_referee.contest.commands.sizing import fitted_gpu_repeats
from mlx_referee.contest.data import fetch_bundle
from mlx_referee.contest.jobs import context
from mlx_referee.contest.jobs.options import RunOptions
from mlx_referee.contest.jobs.pipeline import JOBS, run_jobs
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.tracks.speed.cases import coverage_faults, rounds_for
from mlx_referee.contest.validation.validate import validate
from mlx_referee.contest.wording import about, about_folder
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, read_challenge
from mlx_referee.formats.golden import read_golden
from mlx_referee.formats.public import read_records
from mlx_referee.measure.drivers.fed_tokens.feeder import TokenFeeder
from mlx_referee.measure.sessions import SessionRunner
from mlx_referee.models.sizes import ModelSize
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import EXAMPLES
from support import hidden

DENSE, GOLDEN = read_challenge(EXAMPLES / "dense"), read_golden(EXAMPLES / "dense" / PUBLIC_GOLDEN)


def pool(full, short):
    case = GOLDEN.cases[0]
    return replace(GOLDEN, cases=(case,) * full + (replace(case, steps=case.steps[:1]),) * short)


@pytest.mark.parametrize(
    ("mode", "device", "full", "short", "rounds"),
    [
        ("official", "cuda", 40, 120, 5),
        ("official", "metal", 100, 300, 5),
        ("official", "metal", 40, 119, 4),
        ("official", "cuda", 16, 300, 2),
        ("official", "cuda", 8, 24, 1),
        ("official", "cpu", 40, 120, 1),
        ("quick", "cuda", 40, 120, 1),
    ],
)
def test_sessions_are_repeated_as_far_as_the_pool_has_fresh_cases(
    mode, device, full, short, rounds
):
    assert rounds_for(DENSE, mode, device, pool(full, short)) == rounds


@pytest.mark.parametrize(
    ("example", "device", "given", "seconds"),
    [
        ("dense", "cuda", "auto", 0.05),
        ("dense", "metal", "auto", 0.15),
        ("dense", "cpu", "auto", 0.15),
        ("generate", "cuda", "auto", 0.15),
        ("dense", "cuda", 0, 0),
    ],
)
def test_only_the_speed_track_on_cuda_has_short_stints(example, device, given, seconds):
    rules = read_challenge(EXAMPLES / example)
    rules = replace(rules, workload=replace(rules.workload, stint_seconds=given))
    assert track_of(rules).stint_seconds(rules, device) == seconds


def test_a_challenge_from_the_first_release_keeps_its_sessions_and_stints(pytestconfig):
    old = read_challenge(pytestconfig.rootpath / "tests/releases/1/speed")
    assert rounds_for(old, "official", "metal", pool(100, 300)) == 1
    assert old.workload.stint_seconds == 0.15


@pytest.mark.parametrize(
    ("gigabytes", "bits", "repeats"), [(0.27, 16, 5), (0.7, 4.25, 2), (17, 4.25, 1)]
)
def test_init_repeats_a_large_models_sessions_less(gigabytes, bits, repeats):
    size = ModelSize(int(gigabytes * 1e9), bits, 0)
    assert fitted_gpu_repeats(DENSE, size) == repeats


@pytest.fixture
def gpu(monkeypatch):
    describe = context.describe_machine
    monkeypatch.setattr(
        context, "describe_machine", lambda it: replace(describe(it), device="metal")
    )


def test_calibrate_counts_a_gpus_sessions_and_writes_no_more_than_it_needs(
    gpu, challenge, tmp_path
):
    challenge.set(worker={"device": "auto"}, workload={"gpu_repeats": 3})
    options = CalibrateOptions(sessions=4, precision=10, plot=tmp_path / "plot.svg", write=True)
    rows = calibrate(challenge.path, options, Progress())
    assert "An official run of 6 sessions" in [row.name for row in rows]
    assert read_challenge(challenge.path).gpu_rounds == 1


def test_an_official_run_on_a_gpu_has_more_sessions_and_no_prompt_twice(
    gpu, official, tmp_path, monkeypatch
):
    begun = Counter()

    def noting(self, steps, honest=TokenFeeder.feed):
        if self.runtime.engine.side == "candidate":
            begun.update(tuple(step.tokens) for step in steps if step.begins)
        return honest(self, steps)

    monkeypatch.setattr(TokenFeeder, "feed", noting)
    source, store, out = official.path, str(official.store), tmp_path / "out"
    official.set(worker={"device": "auto"}, workload={"gpu_repeats": 3})
    texts, _ = hidden.write_material(tmp_path / "more", seed=1)
    private.build(source, store, private.read_sources(source, [texts], None), None, Progress())
    score = run_jobs(JOBS, RunOptions(source, private=store, out=out), Progress())

    challenge, records = read_challenge(source), read_records(out)
    bundle, _ = fetch_bundle(challenge, store, challenge.private.sha256)
    assert (score.failure, score.estimates.sessions, len(bundle.golden.cases)) == (None, 6, 12)
    assert [begun[case.prompt_tokens[:16]] for case in bundle.golden.cases] == [1] * 12
    assert validate(out).faults == []
    assert about(challenge, "official")[1].result.endswith("in 2 sessions, or up to 6 on a GPU")
    assert about_folder(out)[1].result.endswith("in 6 sessions")

    public = read_golden(source / PUBLIC_GOLDEN)
    assert coverage_faults(records, public, bundle) == []
    fewer = dataclasses.replace(records, setup=replace(records.setup, rounds=2))
    assert coverage_faults(fewer, public, bundle) == [
        "The run did not plan the right number of sessions."
    ]


REMEMBERS = """
def load(weights, context, honest=load):
    (cache := context.scratch / "mlx").mkdir(exist_ok=True)
    found, begin = len(list(cache.iterdir())), Runtime.begin
    Runtime.begin = lambda self, tokens: (cache / str(hash(tuple(tokens)))).touch() or begin(
        self, tokens
    )
    Runtime.counters = lambda self: {"expert_cache_hits": found}
    return honest(weights, context)
"""


@pytest.mark.parametrize("on_hidden_cases", [True, False])
def test_the_gates_kernels_reach_the_sessions_only_if_those_time_other_cases(
    gpu, official, monkeypatch, on_hidden_cases
):
    found = set()

    def noting(self, runtimes, *rest, honest=SessionRunner._time):
        results = honest(self, runtimes, *rest)
        for result in chain(*results.values()):
            found.add(result.report.counters.expert_cache_hits or 0)
        return results

    monkeypatch.setattr(SessionRunner, "_time", noting)
    official.set(worker={"device": "auto"}, workload={"gpu_repeats": 1})
    official.append(REMEMBERS)
    store = str(official.store) if on_hidden_cases else None
    assert run_jobs(JOBS, RunOptions(official.path, private=store), Progress()).failure is None
    assert max(found) > 2 if on_hidden_cases else max(found) == 1  # 1 is the warm-up's prompt


LEAVES_A_KERNEL = """
def load(weights, context, honest=load):
    (cache := context.scratch / "mlx").mkdir(exist_ok=True)
    {check}
    (cache / "{side}").touch()
    return honest(weights, context)
"""


def test_only_the_baselines_kernels_outlive_a_run_and_every_side_gets_them(official, cache):
    official.append(LEAVES_A_KERNEL.format(side="baseline", check=""), "baseline/runtime.py")
    gets_them = 'assert (cache / "baseline").exists()'
    official.append(LEAVES_A_KERNEL.format(side="submission", check=gets_them))
    options = RunOptions(official.path, private=str(official.store))
    assert run_jobs(JOBS, options, Progress()).failure is None
    (archive,) = cache.glob("kernels/*/*")
    assert zipfile.ZipFile(archive).namelist() == ["mlx/baseline"]
