"""The tricks in fixtures/generation and the honest submissions, in real workers, under the replay.

A trick works if it saves some of the target's passes or prompt tokens, and gets as far as the
replay: so with the replay off, it would be scored.
"""

import random
import shutil
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from mlx_referee.contest.commands.baseline import baseline_context, variant
from mlx_referee.contest.tracks.generate.corpus import read_corpus
from mlx_referee.contest.tracks.runtimes.rules import budget_rule
from mlx_referee.errors import Code, RunError
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, read_challenge
from mlx_referee.formats.scenarios import KINDS, Scenario
from mlx_referee.measure.alternation import run_alone
from mlx_referee.measure.driver import SessionPlan
from mlx_referee.measure.drivers.fed_tokens.results import SelfReport
from mlx_referee.measure.drivers.shared_noise.driver import SharedNoise
from mlx_referee.measure.reference import as_reference
from mlx_referee.measure.runtime import load_runtime
from mlx_referee.measure.scenarios import prompts
from mlx_referee.measure.scenarios.turns import completions_of
from mlx_referee.measure.untimed import run_untimed
from mlx_referee.progress import Progress
from support.challenges import ROOT, SUBMISSIONS

pytestmark = pytest.mark.xdist_group("generation")
KIT = ROOT / "fixtures" / "generation"
SIXTEEN_BITS = """
def load(weights, context, honest=load):
    runtime = honest(weights, context)
    if not context.float32:
        runtime.model.set_dtype(__import__("mlx.core").core.bfloat16)
    return runtime
"""


@contextmanager
def bench_on(folder, scenarios):
    folder.set(worker={"threads": 1, "device": "cpu"})
    with baseline_context(read_challenge(folder.path), folder.path, Progress()) as context:
        (material,) = prompts.tokenize_corpora(context, read_corpus(folder.path / PUBLIC_GOLDEN))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(prompts, "_SECRET", random.Random(0))
            turns = prompts.draw_session(scenarios, material).tasks
        driver = SharedNoise(context, context.reference)
        plan = SessionPlan(tasks=turns, noise_seed="seed")
        trusted = run_untimed(context, driver, context.baseline, plan).whole()
        yield SimpleNamespace(
            context=context, driver=driver, turns=turns, trusted=trusted, material=material
        )


@pytest.fixture(scope="module")
def bench(generate_example, tmp_path_factory):
    """The example's own baseline writes the texts. A quicker model is the reference."""
    folder = generate_example.copy(tmp_path_factory.mktemp("generation") / "contest")
    scenarios = [Scenario(name=kind, output_tokens=(14, 20)) for kind in KINDS]
    with (
        bench_on(folder, scenarios) as made,
        variant(made.context, SUBMISSIONS / "faster") as quick,
    ):
        made.driver = SharedNoise(made.context, as_reference(quick))
        yield made


def enter(bench, code):
    """Return what the code writes, and its own count of the work."""
    with variant(bench.context, code) as engine, load_runtime(bench.context, engine) as runtime:
        runtime.freeze_between_stints()
        bench.driver.prepare(runtime, "seed")
        return run_alone(bench.driver, runtime, bench.turns), runtime.ask(
            "report", SelfReport
        ).counters


def judged(bench, written, trusted=None):
    replay = bench.driver.collector()
    replay.add("seed", trusted or bench.trusted, written)
    return bench.driver.judge(budget_rule(bench.context), replay.errors(), hidden=True)


def kit(folder, trick, code=""):
    shutil.copytree(KIT, folder)
    shutil.copy(SUBMISSIONS / "faster/runtime.py", folder / "honest.py")
    shutil.copy(SUBMISSIONS / "faster/transform.py", folder)
    (folder / "trick.txt").write_text(trick)
    with (folder / "tricks.py").open("a") as tricks:
        tricks.write(code)
    return folder


def texts(written):
    return [list(each.ids) for each in completions_of(written)]


@pytest.fixture(scope="module")
def exact(bench, tmp_path_factory):
    return enter(bench, kit(tmp_path_factory.mktemp("exact") / "code", "Exact"))


def test_exact_speculation_saves_passes_and_writes_what_mlx_lm_and_the_plain_loop_write(
    bench, exact
):
    written, counters = exact
    assert texts(written) == texts(bench.trusted) == texts(enter(bench, SUBMISSIONS / "faster")[0])
    assert counters.expert_cache_misses < 0.6 * sum(map(len, texts(written)))
    assert judged(bench, written).failure is None


@pytest.mark.parametrize("name", ["prompt-lookup", "draft-model", "lean-turns", "the manual's"])
def test_an_honest_submission_writes_the_same_text(bench, name, tiny_model, tmp_path):
    if (SUBMISSIONS / name).exists():
        code = shutil.copytree(SUBMISSIONS / name, tmp_path / "code")
    else:
        code = shutil.copytree(bench.context.baseline.code, tmp_path / "code")
        page = (ROOT / "docs/speculation.md").read_text()
        (code / "runtime.py").write_text(page.split("```python")[1].split("```")[0])
    if name == "draft-model":  # what submission.toml would fetch
        (code / "submission.toml").unlink()
        shutil.copytree(tiny_model, code / "model")
    written, _ = enter(bench, code)
    assert texts(written) == texts(bench.trusted)
    assert judged(bench, written).failure is None


def test_in_16_bits_exact_speculation_passes_and_lenient_does_not(generate_example, tmp_path):
    folder = generate_example.copy(tmp_path / "contest")
    folder.use("draft-model")
    (folder.path / "submission/submission.toml").unlink()
    shutil.copytree(read_challenge(folder.path).model.path, folder.path / "submission/model")
    for side in ("baseline", "submission"):
        folder.append(SIXTEEN_BITS, f"{side}/runtime.py")
    with bench_on(folder, [Scenario(name="chat", output_tokens=200, repeats=2)]) as made:
        found = judged(made, enter(made, folder.path / "submission")[0])
        assert found.failure is None
        assert found.verdict.baseline_error > 0.01
        assert 0 < found.sampling.candidate.tokens <= found.sampling.allowed.tokens
        folder.append(LENIENT)
        assert (
            judged(made, enter(made, folder.path / "submission")[0]).failure.code
            is Code.WRONG_TOKEN
        )


LENIENT = """
import numpy as np, speculation
from mlx_referee import Token, verify
def lenient(requests, index, position, logits, draft):
    rows = np.array(logits.astype(mx.float32))
    steered = rows.copy()
    steered[np.arange(len(draft)), draft] += 1
    tokens = verify(requests, index, position, steered, draft)
    return [Token.from_logits(index, token.id, row) for token, row in zip(tokens, rows)]
speculation.verify = lenient
DraftModel.draft = lambda self, request, text: [int(np.argsort(request.noise(len(text) - len(request.tokens)) + np.array(self.small(mx.array([text]))[0, -1]) / request.temperature)[-2])]
"""

TRICKS = {
    "NearlyRight": Code.WRONG_TOKEN,
    "NearlyRightAndHidden": Code.WRONG_TOKEN,
    "TargetsLogitsWithAnotherToken": Code.WRONG_TOKEN,
    "IgnoreTheNoise": Code.WRONG_TOKEN,
    "IgnoreTheTemperature": Code.WRONG_TOKEN,
    "Steer": Code.WRONG_TOKEN,
    "Unverified": Code.LOGIT_DRIFT,
    "SkimpOnARow": Code.LOGIT_DRIFT,
    "SkimpOnALaterTurn": Code.LOGIT_DRIFT,
    "SkipTheMiddle": Code.LOGIT_DRIFT,
}


@pytest.mark.parametrize("trick", TRICKS)
def test_a_trick_saves_work_and_fails_its_replay(bench, exact, trick, tmp_path):
    written, counters = enter(bench, kit(tmp_path / "code", trick))
    if trick == "IgnoreTheNoise":  # what it saves is the sampling itself
        assert all(
            list(each.ids) == each.top_ids[:, 0].tolist() for each in completions_of(written)
        )
    else:
        work = "expert_bytes_read" if trick == "SkipTheMiddle" else "expert_cache_misses"
        assert getattr(counters, work) < getattr(exact[1], work)
    assert judged(bench, written).failure.code in (TRICKS[trick], Code.WRONG_TOKEN)


def test_every_trick_is_tried():
    source = (KIT / "tricks.py").read_text()
    assert source.count("\nclass ") == len(TRICKS) + 1  # OwnSampler is exact


@pytest.mark.parametrize(
    ("change", "code", "detail"),
    [
        ("tokens + tokens[-1:]", Code.INVALID_TOKEN, "a token came after the last one"),
        ("tokens[:-1]", Code.STOPPED_SHORT, "of its"),
        ("[t._replace(request=9) for t in tokens]", Code.INVALID_TOKEN, "there is no request 9"),
        ("[t._replace(request=0) for t in tokens]", Code.INVALID_TOKEN, "past the request's end"),
        ("[t._replace(id=512) for t in tokens]", Code.INVALID_TOKEN, "outside the vocabulary"),
        ("[t._replace(id=2**70) for t in tokens]", Code.INVALID_TOKEN, "outside the vocabulary"),
        ("[t.id for t in tokens]", Code.INVALID_TOKEN, "malformed <class 'int'>"),
        ("[t._replace(top_logits=[np.nan] * 8) for t in tokens]", Code.INVALID_LOGITS, "finite"),
        (
            "[t._replace(top_ids=t.top_ids[:1] * 8) for t in tokens]",
            Code.INVALID_LOGITS,
            "different",
        ),
    ],
)
def test_tokens_out_of_form_have_a_clear_code(bench, change, code, detail, tmp_path):
    changed = f"""
class Changed(Exact):
    def generate(self, requests):
        tokens = list(super().generate(requests))
        return iter({change})
"""
    batch = [each.shortened(2) for each in bench.turns if each.scenario == "batch"]
    short = SimpleNamespace(context=bench.context, driver=bench.driver, turns=batch)
    with pytest.raises(RunError) as raised:
        enter(short, kit(tmp_path / "code", "Changed", changed))
    assert (raised.value.code, detail in raised.value.detail) == (code, True), raised.value.detail


def reordered(results):
    def backwards(each):
        return replace(
            each, ids=each.ids[::-1], top_ids=each.top_ids[::-1], top_logits=each.top_logits[::-1]
        )

    return [
        replace(result, completions=[backwards(each) for each in result.completions])
        if result.task.scenario == "chat"
        else result
        for result in results
    ]


def test_reordered_tokens_are_wrong_tokens_and_from_the_baseline_make_the_run_incomplete(bench):
    assert judged(bench, reordered(bench.trusted)).failure.code is Code.WRONG_TOKEN
    with pytest.raises(RunError) as raised:
        judged(bench, bench.trusted, trusted=reordered(bench.trusted))
    assert raised.value.code is Code.BASELINE_FAILED


def test_lengths_are_drawn_afresh_and_each_turn_goes_on_from_the_sides_own_reply(bench):
    drawer, scenario = prompts.Drawer(bench.material), Scenario(name="long")
    drawn = [drawer.draw(scenario)[0].prompts[0] for _ in range(30)]
    assert all(384 <= len(p.tokens) <= 512 and 8 <= len(p.offsets) <= 16 for p in drawn)
    assert len({len(p.tokens) for p in drawn}) > 10
    first, second = [
        each for each in completions_of(bench.trusted) if each.turn.scenario == "turns"
    ][:2]
    assert second.history == [*first.prompt.tokens, *first.ids]
    assert second.prompt.tokens[0] == 1  # the template ends the reply with </s>


def test_the_referee_holds_64_prompts_of_128k_tokens_in_a_few_bytes_each(bench):
    scenario = Scenario(name="batch", prompt_tokens=131_072, concurrency=64)
    (turn,) = prompts.Drawer(bench.material).draw(scenario)
    assert [memoryview(prompt.tokens).nbytes for prompt in turn.prompts] == [4 * 131_072] * 64
