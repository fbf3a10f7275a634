"""The reference is an engine of its own, and has to compute in float32."""

from dataclasses import replace

import pytest
from msgspec import structs

from mlx_referee.contest.commands.baseline import baseline_context, variant
from mlx_referee.contest.jobs.options import RunOptions
from mlx_referee.contest.jobs.pipeline import run_jobs
from mlx_referee.contest.tracks.generate import work
from mlx_referee.contest.tracks.generate.corpus import read_corpus
from mlx_referee.contest.tracks.generate.work import GenerateWork
from mlx_referee.contest.tracks.runtimes.rules import budget_rule, keeps_reference_loaded
from mlx_referee.errors import Code, RunError
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, read_challenge
from mlx_referee.measure.driver import SessionPlan
from mlx_referee.measure.drivers.shared_noise.driver import SharedNoise
from mlx_referee.measure.memory_fit import USABLE_SHARE
from mlx_referee.measure.reference import ReferenceWorker, as_reference
from mlx_referee.measure.runtime import LoadedRuntime
from mlx_referee.measure.untimed import run_untimed
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import VARIANTS
from support.challenges import referee
from support.comparing import compare, write_engine, write_library

SIXTEEN_BITS = """
def load(weights, context, honest=load):
    runtime = honest(weights, context)
    step = runtime.step
    runtime.step = lambda tokens: step(tokens).astype(mx.float32 if {wide} else mx.bfloat16)
    return runtime
"""
NARROW_BASELINES = {
    "narrow logits": "logits = logits.astype(mx.bfloat16)",
    "widened from bfloat16": "logits = logits.astype(mx.bfloat16).astype(mx.float32)",
    "widened from float16": "logits = logits.astype(mx.float16).astype(mx.float32)",
    "a narrow cache": "self.cache = {n: tuple(a.astype(mx.float16) for a in kv) for n, kv in self.cache.items()}",
}


@pytest.mark.parametrize("kind", NARROW_BASELINES)
def test_golden_refuses_a_baseline_that_ignores_float32_and_shows_the_edit(challenge, kind):
    before = (challenge.path / PUBLIC_GOLDEN).read_bytes()
    challenge.on_step(NARROW_BASELINES[kind], "baseline")
    assert "if context.float32:" in referee("golden", challenge.path, expect=2).stderr
    assert (challenge.path / PUBLIC_GOLDEN).read_bytes() == before


def test_the_budget_follows_the_rounding_of_a_baseline_that_heeds_float32(challenge):
    challenge.append(SIXTEEN_BITS.format(wide="context.float32"), "baseline/runtime.py")
    referee("golden", challenge.path, expect=0)
    challenge.append(SIXTEEN_BITS.format(wide=False))
    fidelity = challenge.run(expect=0).score["metrics"]["fidelity"]
    assert 0.005 < fidelity["baseline_error"] == fidelity["error"] < fidelity["allowed_error"]


def test_the_replay_refuses_a_baseline_that_ignores_float32(generating):
    generating.on_step(NARROW_BASELINES["narrow logits"], "baseline")
    assert "if context.float32:" in generating.run(expect=2).stderr


def test_a_comparison_refuses_such_an_engine_before_it_times_anything(tiny_model, tmp_path):
    narrow = "logits = lambda tokens, wide=logits: wide(tokens).astype(np.float16)"
    library = write_library(tmp_path / "library", narrow)
    flags = ("--model", tiny_model, "--engine", write_engine(tmp_path / "engine"))
    result = compare(library, library, *flags, out=tmp_path / "report", expect=2)
    assert "if context.float32:" in result.stderr
    assert "Timing" not in result.stderr


@pytest.mark.parametrize(("name", "agrees"), [("unchanged", True), ("layer-skipped", False)])
def test_the_reference_may_have_other_code_and_weights_than_the_baseline(generating, name, agrees):
    challenge = read_challenge(generating.path)
    corpus = read_corpus(generating.path / PUBLIC_GOLDEN)
    with (
        baseline_context(challenge, generating.path, Progress()) as context,
        variant(context, VARIANTS) as other,
    ):
        (other.code / "variant.txt").write_text(name)
        assert other.weights != context.baseline.weights
        driver = SharedNoise(context, reference=as_reference(other))
        tasks = GenerateWork(context, corpus).gate_tasks("quick", questions=())
        plan = replace(tasks, lengths=()).plan
        results = run_untimed(context, driver, context.baseline, plan).whole()
        replay = driver.collector()
        replay.add(plan.noise_seed, results, results)
        judgement = driver.judge_candidate(budget_rule(context), replay.errors(), hidden=True)
    assert (judgement.verdict.baseline_error < 0.001) is agrees


@pytest.fixture
def generate_context(generating):
    with baseline_context(read_challenge(generating.path), generating.path, Progress()) as context:
        yield context


def test_a_reference_that_stands_by_serves_a_whole_run(generating, monkeypatch):
    reference_loads = []
    honest = LoadedRuntime.load

    def load(runtime):
        if runtime.engine.float32:
            reference_loads.append(runtime)
        honest(runtime)

    monkeypatch.setattr(LoadedRuntime, "load", load)
    monkeypatch.setattr(work, "keeps_reference_loaded", lambda context: True)
    options = RunOptions(challenge=generating.path, private=str(generating.store))
    score = run_jobs(("setup", "transform", "benchmark"), options, Progress())
    assert (score.failure.code, score.failure.job) == (Code.UNFINISHED, "answers")
    (reference,) = reference_loads
    assert not reference.worker.scratch.exists()


def test_references_that_share_the_sessions_out_find_what_one_does(generate_context, monkeypatch):
    context = generate_context
    alone = SharedNoise(context, context.reference)
    prompts = [[5, 6, 7], [8, 9], [10, 11, 12, 13]]
    plan = SessionPlan(tasks=[alone.greedy_task("", each, 6, ()) for each in prompts])
    results = run_untimed(context, alone, context.baseline, plan).whole()
    results[1].completions[0].ids[3] ^= 1

    def wrong_tokens(driver):
        collector = driver.collector()
        for number, result in enumerate(results):
            collector.add(f"seed {number}", [result], [result])
        errors = sorted(collector.errors(), key=lambda each: each.name)
        return [each.candidate["gap"].nonzero()[0][:1].tolist() for each in errors]

    together = replace(alone, references_at_once=2)
    assert wrong_tokens(together) == wrong_tokens(alone) == [[], [3], []]

    loads = []
    honest = LoadedRuntime.load

    def load(runtime):
        loads.append(runtime)
        if len(loads) == 2:
            raise RunError(Code.MEMORY_LIMIT)
        honest(runtime)

    monkeypatch.setattr(LoadedRuntime, "load", load)
    assert wrong_tokens(replace(alone, references_at_once=3)) == [[], [3], []]
    assert len(loads) == 3


def test_a_reference_that_fails_in_the_background_is_ended_and_loaded_afresh(
    generate_context, monkeypatch
):
    starved = []
    honest = LoadedRuntime.load

    def load(runtime):
        if not starved:
            starved.append(runtime)
            raise RunError(Code.BASELINE_FAILED)
        honest(runtime)

    monkeypatch.setattr(LoadedRuntime, "load", load)
    supply = ReferenceWorker(generate_context, generate_context.reference)
    with supply.standing_by(), supply.loaded() as reference:
        assert reference.ask("float_type", str) == "float32"
        assert starved[0].worker.tree.exit_code(seconds=30) is not None


def test_a_run_that_ends_early_does_not_wait_for_the_reference(generate_context, monkeypatch):
    failures = []
    honest = LoadedRuntime.load

    def load(runtime):
        with pytest.raises(RunError) as caught:
            honest(runtime)
        failures.append(caught.value)
        raise caught.value

    monkeypatch.setattr(LoadedRuntime, "load", load)
    reference = generate_context.reference
    (reference.code / "runtime.py").write_text("import time\ntime.sleep(1e6)")
    supply = ReferenceWorker(generate_context, reference)
    with supply.standing_by():
        pass
    (failure,) = failures
    assert "No answer to load" not in failure.detail


def test_the_reference_stands_by_only_on_a_gpu_with_room_for_it(generate_context):
    def kept(workers_that_fit, **changes):
        memory_gb = (workers_that_fit + 0.5) * generate_context.limits.memory_gb / USABLE_SHARE
        machine = structs.replace(generate_context.machine, memory_gb=memory_gb)
        facts = {"machine": machine, "device": "cuda", "spare_cores": (), **changes}
        return keeps_reference_loaded(replace(generate_context, **facts))

    assert kept(6)
    assert not kept(5)
    assert not kept(6, spare_cores=[(0, 1)])
    assert kept(8, spare_cores=[(0, 1)])
    assert not kept(8, device="cpu")
    assert not kept(8, cold_files=True)
