import json
import re
import zipfile
from dataclasses import replace

import pytest
import tomlkit
from tokenizers import Tokenizer

from mlx_referee.contest.commands.baseline import baseline_context, variant
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.tracks.generate.corpus import read_corpus
from mlx_referee.contest.tracks.generate.work import GenerateWork
from mlx_referee.contest.tracks.runtimes.mutants import VariantTrials
from mlx_referee.contest.tracks.runtimes.rules import budget_rule
from mlx_referee.contest.validation.validate import validate
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, read_challenge
from mlx_referee.formats.scenarios import Scenario
from mlx_referee.measure.drivers.shared_noise.driver import SharedNoise
from mlx_referee.measure.kernels import KernelCache
from mlx_referee.measure.pairing import Pairing
from mlx_referee.measure.scenarios.prompts import draw_session, tokenize_corpora
from mlx_referee.measure.sessions import SessionRunner, SessionSettings
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import VARIANTS
from support import hidden
from support.challenges import SUBMISSIONS, read_public, referee

KINDS = ["chat", "edit", "long", "batch", "turns"]
ON_HIDDEN_TEXT = """
from mlx_referee.worker import generation
def loop(self, requests, honest=generation.Generation._plain_loop):
    for token in honest(self, requests):
        hidden = any(requests[0].tokens[n : n + len(MARK)] == MARK for n in range(len(requests[0].tokens)))
        yield token._replace(id=(token.id + 1) % 512) if hidden else token
generation.Generation._plain_loop = loop
"""


def test_an_official_run_in_two_shards_is_scored_by_scenario_and_leaks_nothing(
    generating, tmp_path
):
    update_settings(generating.path, scenario=[{"first_token_floor": 1e-9}, {}, {}, {}, {}])
    texts = ""
    for shard in (1, 2):
        flags = (
            "--private",
            generating.store,
            "--shard",
            f"{shard}/2",
            "--out",
            tmp_path / f"s{shard}",
        )
        texts += referee("run", generating.path, *flags, expect=0).text
    result = referee("merge", tmp_path / "s1", tmp_path / "s2", "--out", tmp_path / "out", expect=0)
    result.files, result.text = read_public(tmp_path / "out"), result.text + texts
    hidden.assert_nothing_leaked(result, generating.bundle)
    trusted = ("--challenge", generating.path, "--private", generating.store)
    referee("validate", tmp_path / "out", *trusted, expect=0)

    score = result.files["score.json"]
    scenarios = score["metrics"]["scenarios"]
    assert (score["mode"], score["estimates"]["machines"]) == ("official", 2)
    assert [(s["name"], s["weight"]) for s in scenarios] == list(
        zip(KINDS, [0.3, 0.2, 0.1, 0.2, 0.2], strict=True)
    )
    product = 1
    for each in scenarios:
        rates = [each[side]["tokens_per_second"] for side in ("candidate", "baseline")]
        assert each["speedup"]["ratio"] == pytest.approx(rates[0] / rates[1])
        assert each["candidate"]["first_token_seconds"] > 0
        product *= each["speedup"]["ratio"] ** each["weight"]
    assert score["score"] == pytest.approx(product)
    assert score["metrics"]["peak_ram_gb"] > 0
    assert [s["first_token"]["passed_floor"] for s in scenarios] == [True, *[None] * 4]
    assert score["metrics"]["gpqa_ttft_pass_count"] == hidden.QUESTIONS
    assert score["metrics"]["sampling"]["other_tokens"] == 0

    assert not [name for name in result.files if name.startswith("session")]
    assert all(each["candidate"]["longest_gap_seconds"] > 0 for each in scenarios)

    totals = tmp_path / "out/totals-002.json"
    forged = json.loads(totals.read_text())
    forged["figures"]["scenarios"][0]["speedup"] *= 10
    totals.write_text(json.dumps(forged))
    assert validate(tmp_path / "out").faults


def test_wrong_tokens_on_hidden_text_show_their_code_and_nothing_else(generating, tiny_model):
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    mark = tokenizer.encode(f" {hidden.MARKER}", add_special_tokens=False).ids
    generating.append(f"MARK = {mark}\n{ON_HIDDEN_TEXT}")
    result = generating.run("--private", generating.store, quick=False, expect=1)
    assert result.files["benchmark.json"]["public_gate"]["passed"]
    assert (result.failure["code"], result.failure["detail"]) == ("wrong_token", None)
    assert not [name for name in result.files if name.startswith(("session", "totals"))]
    assert (result.score["metrics"]["sampling"], result.score["metrics"]["fidelity"]) == (
        None,
        None,
    )
    assert "tokens differ" not in result.stdout
    hidden.assert_nothing_leaked(result, generating.bundle)


def changing_the_tokens(body):
    """Code that passes what the plain loop yields, as `tokens`, through this generator's body."""
    return f"""
from mlx_referee.worker import generation
def loop(self, requests, honest=generation.Generation._plain_loop):
    tokens = honest(self, requests)
    {body}
generation.Generation._plain_loop = loop
"""


def test_logits_so_large_that_rounding_would_swallow_the_references_fail(generating):
    flat = "return (t._replace(top_ids=range(8), top_logits=[2.0**80] * 8) for t in tokens)"
    generating.append(changing_the_tokens(flat))
    assert "logit_drift" in referee("check", generating.path, expect=1).text


def test_holding_tokens_back_misses_the_floor_between_tokens(generating):
    """The held tokens cost 10 ms each, so that a busy machine cannot make up for them."""
    held = "yield next(tokens); rest = list(tokens); time.sleep(len(rest) / 100); yield from rest"
    generating.append(changing_the_tokens(held))
    settings = (file := generating.path / "challenge.toml").read_text()
    tables = tomlkit.parse(settings)
    del tables["scenario"][1:]
    tables["scenario"][0].update(output_tokens=120, between_tokens_floor=2)
    tables["official"]["sessions"] = 4
    file.write_text(tomlkit.dumps(tables))
    result = generating.run("--private", generating.store, quick=False, expect=1)
    assert result.failure["detail"] == "It is under chat.between_tokens_floor."
    assert result.score["metrics"]["scenarios"] == []


TWELVE_TIE = """
if len(tokens) > 1 or self.held == 1:
    logits = mx.where(mx.arange(len(logits)) % 40 == 39, logits.max() + 1, logits)
"""


@pytest.mark.parametrize(("first", "expect"), [(479, 0), (478, 1)])
def test_a_tie_of_more_tokens_than_a_question_records_may_go_to_any_of_them(
    generating, tmp_path, first, expect
):
    for side in ("baseline", "submission"):
        generating.on_step(TWELVE_TIE, side)
    rows = "".join(f"What is {n} and {n}?,{2 * n}\n" for n in range(3))
    (asked := tmp_path / "asked.csv").write_text(f"question,answer\n{rows}")
    referee("golden", generating.path, "--questions", asked, expect=0)
    choose = f"""
import numpy as np
from mlx_referee import sampling
def verify(requests, index, position, logits, honest=sampling.verify):
    (token,) = honest(requests, index, position, logits)
    tied = requests[index].temperature == 0 and np.sum(logits == logits.max()) > 8
    return [token._replace(id={first}) if tied else token]
sampling.verify = verify
"""
    generating.append(choose)
    text = referee("check", generating.path, expect=expect).text
    assert ("wrong_token" in text) == bool(expect)


def test_a_rival_is_timed_but_the_baseline_sets_the_budget(generating, tmp_path):
    result = generating.run("--against", SUBMISSIONS / "faster", expect=0)
    assert result.score["head_to_head"]["ratio"] == result.score["score"]

    rival = generating.copy(tmp_path / "rival")
    rival.on_step("logits = logits.astype(mx.bfloat16)")  # as a baseline, it would pass
    result = generating.run("--against", rival.path / "submission", expect=3)
    assert result.failure["code"] == "rival_failed"


def test_check_names_the_scenario_the_request_and_the_position_and_shows_the_text(generating):
    generating.on_step("if len(tokens) == 1 and self.held > 380: logits = -logits")
    text = referee("check", generating.path, expect=1).text
    assert "wrong_token" in text
    assert "Scenario long, turn 1, request 0, position 1 of" in text
    assert all(words in text for words in ("the prompt, of", "expected '", "actual   "))


TAKES_THE_WORST = """
from mlx_referee import sampling
sampling.noisy_scores = lambda request, position, logits: -logits
"""


@pytest.mark.parametrize(
    ("scale", "cause", "fidelity"),
    [(1, "Check the noise, the temperature", "skipped"), (1.05, "A logit is off by", "failed")],
)
def test_check_blames_the_sampler_only_if_the_logits_are_right(generating, scale, cause, fidelity):
    generating.on_step(f"logits = logits * {scale}")
    generating.append(TAKES_THE_WORST)
    text = referee("check", generating.path, expect=1).text
    assert cause in text
    assert re.search(f"Fidelity .* {fidelity}", text)


def test_a_gate_that_fails_counts_no_step_as_checked(generating):
    generating.on_step("if self.held > 380: logits = logits * 1.2")
    gate = generating.run(expect=1).files["benchmark.json"]["public_gate"]
    assert (gate["passed"], gate["checked_steps"]) == (False, 0)


def test_the_replay_refuses_mutants_and_no_honest_variant(generating):
    challenge = read_challenge(generating.path)
    corpus = read_corpus(generating.path / PUBLIC_GOLDEN)
    refused = {}
    with (
        baseline_context(challenge, generating.path, Progress()) as context,
        variant(context, VARIANTS) as engine,
    ):
        work = GenerateWork(context, corpus)
        tasks = work.variant_tasks()
        trials = VariantTrials(context, work.public_driver, tasks.gate)
        for name in ("split-sums", "cache-8-bit", "late-fault"):
            errors = trials.run(engine, name, tasks.longest_reply).errors
            judgement = work.public_driver.judge(budget_rule(context), errors, hidden=True)
            refused[name] = judgement.failure is not None
    assert refused == {"split-sums": False, "cache-8-bit": True, "late-fault": True}


def test_calibrate_studies_each_scenario(generating):
    text = referee(
        "calibrate",
        generating.path,
        "--sessions",
        4,
        "--shards",
        4,
        "--submission",
        SUBMISSIONS / "faster",
        expect=0,
    ).text
    assert "sessions on 4 machines" in text
    assert all(f"Noise of {kind}" in text for kind in KINDS)


def test_rotating_hidden_text_is_an_upload_that_needs_no_model(generating, tmp_path):
    generating.set(model={"path": "/nowhere"})
    talks = hidden.write_conversations(tmp_path / "talks.jsonl")
    texts, _ = hidden.write_material(tmp_path / "new", seed=1, words=1500)
    command = ("private", generating.path, "--private", generating.store, "--texts")
    assert "1 texts and 8 conversations" in referee(*command, texts, talks, expect=0).text
    assert len(list(generating.store.iterdir())) == 2
    assert "an official session can take 1,488." in referee(*command, talks, expect=2).text


COMPILES_FOR_EACH_LENGTH = """
from mlx_referee.worker import generation
def loop(self, requests, honest=generation.Generation._plain_loop):
    os.makedirs("mlx", exist_ok=True)
    open(f"mlx/{len(requests[0].tokens)}", "w").close()
    return honest(self, requests)
generation.Generation._plain_loop = loop
"""


def test_a_gpus_kept_kernels_cover_every_scenario_but_no_timed_request(generating, tmp_path):
    generating.append(COMPILES_FOR_EACH_LENGTH, "baseline/runtime.py")
    source, kernels = generating.path, tmp_path / "kernels"
    kernels.mkdir()

    def scenarios(*lengths):
        return [Scenario(name="chat", prompt_tokens=n, output_tokens=3) for n in lengths]

    with baseline_context(read_challenge(source), source, Progress()) as context:
        (public,) = tokenize_corpora(context, read_corpus(source / PUBLIC_GOLDEN))
        timed = draw_session(scenarios(7), public).tasks
        plan = replace(draw_session(scenarios(5, 6), public), tasks=timed)
        bench = replace(context, device="metal", kernels=KernelCache(kernels))
        driver = SharedNoise(bench, context.reference)
        runner = SessionRunner(Pairing(bench), driver, SessionSettings(schedule="interleaved"))
        runner.run([context.baseline, replace(context.baseline, side="candidate")], plan)
    kept = [sorted(zipfile.ZipFile(archive).namelist()) for archive in kernels.iterdir()]
    assert kept == [["mlx/5", "mlx/6"]] * 2
