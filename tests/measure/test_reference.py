"""The reference is an engine of its own, and has to compute in float32."""

from dataclasses import replace

import pytest

from mlx_referee.contest.commands.baseline import baseline_context, variant
from mlx_referee.contest.tracks.generate.corpus import read_corpus
from mlx_referee.contest.tracks.generate.work import GenerateWork
from mlx_referee.contest.tracks.runtimes.rules import budget_rule
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, read_challenge
from mlx_referee.measure.drivers.shared_noise.driver import SharedNoise
from mlx_referee.measure.reference import as_reference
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
