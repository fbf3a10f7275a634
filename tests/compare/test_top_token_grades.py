"""A grade from top tokens: how near it is to the exact one, and how it is judged and labelled."""

import numpy as np
import pytest
from msgspec.structs import replace

from mlx_referee.compare.conclusion import record_faults
from mlx_referee.compare.conversions import check_tokenizers
from mlx_referee.compare.environments import prepare_reference
from mlx_referee.compare.named_models import NamedModel, fetch_models, link_files
from mlx_referee.compare.quality.estimation import estimate_grades
from mlx_referee.compare.quality.figures import quality_of
from mlx_referee.compare.quality.passages import Passages
from mlx_referee.compare.quality.top_tokens import grade_by_top_tokens, grade_of_readings
from mlx_referee.compare.report import markdown, report_files
from mlx_referee.compare.testbed import ModelBench
from mlx_referee.compare.wording import headline
from mlx_referee.completions import DeclinedError, Piece
from mlx_referee.errors import UsageError
from mlx_referee.formats.comparison import CheckFinding, ModelRecord
from mlx_referee.formats.settings import Limits
from mlx_referee.isolation.launcher import Launcher
from mlx_referee.isolation.selftest import choose_sandbox
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.engine import Contenders, Engine
from mlx_referee.models.sizes import model_size
from mlx_referee.progress import Progress
from support import tiny
from support.comparing import comparison_of
from support.direct_grade import direct_grade
from support.gguf_files import write_gguf

VOCABULARY = 2000
DECODES = CheckFinding(check="decode", verdict="passed", cases=1)
OTHER_LOGITS = CheckFinding(check="plain-pass", verdict="changed", cases=1, graded=True)


def normalised(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


@pytest.fixture(scope="module")
def text():
    """Log-probabilities with a long tail, as a language model's have, and tokens drawn from them."""
    chance = np.random.default_rng(0)
    rows = normalised(2.5 * chance.normal(size=(300, VOCABULARY)))
    return rows, np.argmax(rows + chance.gumbel(size=rows.shape), axis=-1).tolist()


def pieces(rows, tokens, depth, tells_any_token=False):
    shown = []
    for row, token in zip(rows, tokens, strict=True):
        best = np.argsort(-row)[:depth].tolist()
        logprob = float(row[token]) if tells_any_token or token in best else None
        shown.append(Piece(0, token, "", logprob, tuple(best), tuple(row[best].tolist())))
    return shown


def with_noise(rows, spread):
    return normalised(rows + spread * np.random.default_rng(1).normal(size=rows.shape))


def share_of_the_exact_kl(text, changed, depths, tells_any_token=False):
    rows, tokens = text
    base = pieces(rows, tokens, depths[0], tells_any_token)
    head = pieces(changed, tokens, depths[1], tells_any_token)
    exact = (np.exp(rows) * (rows - changed)).sum()
    return sum(grade.kl for grade in estimate_grades(base, head)) / exact


@pytest.mark.parametrize("spread", [0.03, 0.3, 1])
@pytest.mark.parametrize("depths", [(8, 8), (64, 20), (11, 64), (64, 64)])
def test_the_estimate_is_near_the_exact_kl_however_few_tokens_are_seen(text, spread, depths):
    """It errs upwards here, where rare tokens move no more than the others."""
    assert 0.85 < share_of_the_exact_kl(text, with_noise(text[0], spread), depths) < 1.5


def test_a_loss_beyond_the_top_tokens_shows_in_the_texts_own(text):
    rows, _ = text
    order = np.argsort(-rows, axis=-1)
    shuffled = rows.copy()
    for row, ranked in zip(shuffled, order, strict=True):
        row[ranked[20:]] = row[np.random.default_rng(2).permutation(ranked[20:])]
    assert share_of_the_exact_kl(text, shuffled, (20, 20), tells_any_token=True) > 0.85


def test_equal_sides_have_no_loss_and_one_that_rules_tokens_out_a_finite_one(text):
    base = pieces(*text, 8)
    assert max(grade.kl for grade in estimate_grades(base, base)) < 1e-12
    certain = [replace(each, logprob=-1e9, top_logprobs=(0, *[-1e9] * 7)) for each in base]
    assert all(1 < grade.kl < 1000 for grade in estimate_grades(base, certain))


def grade_of(text, depth=8, hides=lambda position: False):
    rows, tokens = text
    base = pieces(rows[:256], tokens[:256], 256)
    head = pieces(with_noise(rows[:256], 0.3), tokens[:256], depth)
    head = [Piece(0, each.token) if hides(place) else each for place, each in enumerate(head)]
    return grade_of_readings([base] * 8, [head] * 8, 2, base_bytes=2, head_bytes=1)


def record_of(grade, *findings):
    fields = {"base_model": "m.gguf", "graded": True, "grade": grade, "timed": False}
    return ModelRecord(model="m-Q4.gguf", findings=(DECODES, *findings), **fields)


def test_positions_that_a_side_could_not_be_given_are_left_out(text):
    grade = grade_of(text, hides=lambda position: position < 32)
    assert [each.tokens for each in grade.texts] == [224] * 8
    assert grade.by_position[0].first == 34
    assert list(record_faults([record_of(grade)])) == []


def test_a_side_that_shows_too_little_gets_no_grade(text):
    with pytest.raises(DeclinedError, match="at only 800 positions"):
        grade_of(text, hides=lambda position: position >= 100)
    with pytest.raises(DeclinedError, match="only 1 of its best tokens"):
        grade_of(text, depth=1)


@pytest.mark.parametrize(
    ("findings", "max_kl", "status", "same"),
    [
        ((), None, "passed", True),
        ((), 0.1, "passed", True),
        ((), 0.01, "failed", False),
        ((OTHER_LOGITS,), None, "failed", False),
        ((OTHER_LOGITS,), 0.1, "passed", False),
        ((OTHER_LOGITS,), 0.01, "failed", False),
    ],
)
def test_the_plain_pass_says_whether_head_differs_and_a_limit_still_holds(
    text, findings, max_kl, status, same
):
    comparison = comparison_of(record_of(grade_of(text), *findings), max_kl=max_kl)
    assert (comparison.status, comparison.same_model) == (status, same)
    assert ("estimated from the top 8 tokens" in headline(comparison)) == (not same)


def test_every_report_says_that_it_is_from_top_tokens(text):
    comparison = comparison_of(record_of(grade_of(text), OTHER_LOGITS))
    files = report_files(comparison)
    for report in (markdown(comparison), files["compare.html"].decode()):
        assert "Estimated KL" in report
        assert "top 8 tokens alone" in report
        assert "in float32" not in report
    assert b"KL (top 8)" in files["quality.svg"]


def bench_of(folder):
    return Bench(
        launcher=Launcher(choose_sandbox(official=False)).with_threads(1),
        limits=Limits(),
        model_folder=folder,
        max_tokens=1024,
        chunk_tokens=64,
        progress=Progress(),
    )


def test_mlx_lm_gets_the_same_grade_from_its_top_tokens_as_exactly(tiny_model, tmp_path):
    from mlx_lm import convert

    quantised = tmp_path / "4bit"
    convert(str(tiny_model), str(quantised), quantize=True, q_bits=4)
    installed = Engine(side="baseline", code=tmp_path, weights=tmp_path)
    code = prepare_reference("mlx-lm", installed, tmp_path / "engine", Progress()).code
    engines = Contenders(
        baseline=Engine(side="baseline", code=code, weights=tiny_model, shipped="mlx-lm"),
        candidate=Engine(side="candidate", code=code, weights=quantised, shipped="mlx-lm"),
    )
    model = ModelBench(
        named=NamedModel(given="tiny"),
        bench=bench_of(tiny_model),
        size=model_size(1, tiny_model / "config.json"),
        texts=None,
        graded_texts=None,
        record=None,
        memory_gb=8,
        opening_seconds=0,
        workshop=tmp_path,
        making_miniature=None,
    )
    texts = np.random.default_rng(0).integers(tiny.VOCABULARY, size=(8, 128)).tolist()
    grade = grade_by_top_tokens(model, engines, Passages(texts, 3))
    assert grade.top_tokens == 256
    quality = quality_of(ModelRecord(model="", grade=grade), None)
    direct = direct_grade(tiny_model, quantised, texts, 3)
    assert {name: getattr(quality, name) for name in direct} == pytest.approx(direct, rel=0.03)


def test_a_gguf_is_held_to_its_folders_vocabulary_template_and_ends(tiny_model, tmp_path):
    def folder_of(name, edit):
        path = write_gguf(tiny_model, tmp_path / f"{name}.gguf", edit=edit)
        (model,) = fetch_models([str(path)], Progress(), with_code=False)
        return link_files(model.files, tmp_path)

    def honest(writer):
        writer.add_tokenizer_pre("qwen2")
        writer.kv_data[0]["tokenizer.ggml.merges"].value = ["t h"]
        writer.kv_data[0]["tokenizer.ggml.tokens"].value.append("[PAD512]")
        writer.kv_data[0]["tokenizer.ggml.token_type"].value.append(5)

    def careless(writer):
        writer.add_chat_template("{{ messages[0].content }}")
        writer.add_add_bos_token(False)
        writer.add_eos_token_id(0)

    def of_another_model(writer):
        writer.kv_data[0]["tokenizer.ggml.tokens"].value.reverse()

    def verdicts(base, **conversions):
        findings = check_tokenizers(bench_of(base), conversions, [])
        return [[each.verdict for each in found] for found in findings.values()]

    gguf = folder_of("honest", honest)
    broken = folder_of("careless", careless)
    assert verdicts(tiny_model, honest=gguf, careless=broken) == [["passed"] * 3, ["changed"] * 3]
    assert verdicts(gguf, folder=tiny_model) == [["passed"] * 3]
    with pytest.raises(UsageError, match="its vocabulary is another model's"):
        verdicts(tiny_model, other=folder_of("other", of_another_model))
