"""What follows from a grade: its figures, the verdict, the report and the pull request's status."""

import math

import numpy as np
import pytest
import yaml
from msgspec.structs import replace

from mlx_referee.compare.checks.case import SideReading
from mlx_referee.compare.checks.checked_side import THE_MODEL, CheckSubject
from mlx_referee.compare.checks.graded_cases import mark_graded
from mlx_referee.compare.checks.plain_pass import PlainPassCase
from mlx_referee.compare.checks.verdicts import JudgedCase
from mlx_referee.compare.quality.figures import make_grade
from mlx_referee.compare.quality.passages import TooLittleTextError, cut_passages, excerpts_of
from mlx_referee.compare.report import markdown, report_files
from mlx_referee.compare.validate import validate_comparison
from mlx_referee.compare.wording import headline
from mlx_referee.completions import TokenGrade
from mlx_referee.formats.comparison import CheckFinding, ModelRecord, Trouble
from mlx_referee.formats.documents import encode
from mlx_referee.worker.grading import grade_token, write_rows
from mlx_referee.worker.logits import InvalidLogitsError
from support.challenges import git, referee
from support.comparing import COMMIT, comparison_of, model_record
from support.comparison_artifacts import archive
from support.github import TOKEN

DECODES = CheckFinding(check="decode", verdict="passed", cases=1)
OTHER_LOGITS = CheckFinding(check="plain-pass", verdict="changed", cases=1, graded=True)
SPREAD = (0.8, 0.9, 0.9, 1, 1, 1.1, 1.1, 1.2)


def grade_of(kl):
    texts = [
        [
            TokenGrade(kl=kl * share, agrees=n % 4 > 0, base_loss=2, head_loss=2.1)
            for n in range(256)
        ]
        for share in SPREAD
    ]
    return make_grade(texts, 2, base_bytes=270_000_000, head_bytes=76_000_000)


def conversion(kl, *findings, name="owner/model-4bit", record=None):
    record = record or ModelRecord(model=name, timed=False)
    fields = {"base_model": "owner/model", "graded": True, "grade": grade_of(kl)}
    return replace(record, model=name, findings=(DECODES, *findings), **fields)


def test_a_token_is_graded_over_the_whole_vocabulary_from_the_reference():
    base = np.log(np.float32([0.5, 0.25, 0.25])) + 7
    padded = np.float32([*np.log([0.2, 0.7, 0.1]), -np.inf])
    grade = grade_token(base, padded, 1)
    kl = 0.5 * math.log(0.5 / 0.2) + 0.25 * math.log(0.25 / 0.7) + 0.25 * math.log(2.5)
    assert (grade.kl, grade.head_loss) == pytest.approx((kl, -math.log(0.7)), rel=1e-5)
    assert not grade.agrees


def test_logits_that_are_no_numbers_get_no_grade(tmp_path):
    with pytest.raises(InvalidLogitsError):
        write_rows([np.float32([0, np.nan])], tmp_path / "rows")


def test_the_interval_is_over_the_texts():
    (quality,) = comparison_of(conversion(0.1)).quality
    margin = 2.3646 * 0.1 * np.std(SPREAD, ddof=1) / math.sqrt(8)
    assert quality.kl_ci95 == pytest.approx((0.1 - margin, 0.1 + margin), rel=1e-4)
    assert (quality.model, quality.head_model) == ("owner/model", "owner/model-4bit")
    assert quality.top1_agreement == 0.75
    assert quality.perplexity_ratio == pytest.approx(math.exp(0.1), rel=1e-5)


@pytest.mark.parametrize(
    ("kl", "max_kl", "status", "same", "words"),
    [
        (1e-9, None, "passed", True, "HEAD is the same model"),
        (0.1, None, "failed", False, "Its KL divergence is 0.1 (0.0891 to 0.111). If that is"),
        (0.1, 0.105, "failed", False, "and the limit is 0.105"),
        (0.1, 0.12, "passed", False, "HEAD is close enough"),
    ],
)
def test_a_difference_passes_only_with_its_whole_interval_under_the_limit(
    kl, max_kl, status, same, words
):
    comparison = comparison_of(conversion(kl), max_kl=max_kl)
    assert (comparison.status, comparison.same_model) == (status, same)
    assert words in headline(comparison)


@pytest.mark.parametrize(
    ("check", "verdict"),
    [
        ("decode", "failed"),
        ("options", "failed"),
        ("template", "changed"),
        ("stop-tokens", "changed"),
        ("plain-pass", "changed"),
    ],
)
def test_the_limit_excuses_only_what_was_graded(check, verdict):
    fault = CheckFinding(check=check, verdict=verdict, cases=1)
    assert comparison_of(conversion(0.1, OTHER_LOGITS), max_kl=1).status == "passed"
    comparison = comparison_of(conversion(0.1, OTHER_LOGITS, fault), max_kl=1)
    assert f"Failed: HEAD is another model. It fails {check}." in headline(comparison)


def test_no_limit_passes_a_conversion_that_has_no_grade():
    def status(*findings, **fields):
        return comparison_of(
            replace(conversion(0, *findings), grade=None, **fields), max_kl=1
        ).status

    assert status() == "incomplete"
    assert status(OTHER_LOGITS) == "failed"
    assert status(trouble=Trouble(side="candidate", stage="run", detail="")) == "failed"


def test_a_change_is_graded_only_where_the_grade_can_see_it():
    miniature = CheckSubject("its miniature", "folder")

    def graded(verdicts, share_weights):
        reading = SideReading(right=False, account="")
        places = [(THE_MODEL, 64), (THE_MODEL, 1272), (miniature, 64), (miniature, 1272)]
        judged = [
            JudgedCase(
                case=PlainPassCase(check="plain-pass", subject=on, length=n, vocabulary=9, seed=0),
                verdict={"c": "changed", "p": "passed"}[letter],
                base=reading,
                head=reading,
            )
            for (on, n), letter in zip(places, verdicts, strict=True)
        ]
        marked = mark_graded(judged, THE_MODEL, share_weights=share_weights)
        return "".join("g" if each.is_graded else "-" for each in marked)

    assert graded("cccc", share_weights=True) == "gggg"
    assert graded("cccc", share_weights=False) == "gg--"
    assert graded("ccpc", share_weights=True) == "gg--"
    assert graded("pccc", share_weights=True) == "----"


def test_a_slower_conversion_fails_only_if_its_speed_is_limited():
    slower = conversion(0.1, record=model_record({"chat": [0.5, 0.51, 0.49, 0.5]}))
    assert comparison_of(slower, max_kl=1).status == "failed"
    unlimited = comparison_of(slower, max_kl=1, limits_speed=False)
    assert unlimited.status == "passed"
    assert "slower in chat" in headline(unlimited)


def test_validation_works_the_grade_and_its_verdict_out_again():
    comparison = comparison_of(conversion(0.1, OTHER_LOGITS), max_kl=0.01)
    (record,) = comparison.models
    lost = CheckFinding(check="template", verdict="changed", cases=1, graded=True)
    few = replace(
        record.grade, texts=tuple(replace(each, tokens=200) for each in record.grade.texts)
    )
    forgeries = [
        replace(comparison, status="passed"),
        replace(comparison, quality=(replace(comparison.quality[0], kl=0.001),)),
        comparison_of(conversion(0.1, lost), max_kl=1),
        comparison_of(replace(record, grade=few), max_kl=1),
        comparison_of(replace(record, grade=None, graded=False, findings=(DECODES,))),
    ]
    assert validate_comparison(encode(comparison)).comparison == comparison
    assert [each for each in forgeries if validate_comparison(encode(each)).comparison] == []


def test_several_conversions_give_one_table_and_a_plot_in_which_names_stay_text():
    timed = model_record({"chat": [2.0, 2.01, 1.99, 2.0]})
    models = [
        conversion(0.001, name="owner/model-8bit", record=timed),
        conversion(0.1, name="owner/<b>|`@all", record=timed),
    ]
    comparison = comparison_of(*models, max_kl=0.01)
    rows = [line for line in markdown(comparison).splitlines() if "| 76 MB |" in line]
    assert rows[0].startswith("| `model-8bit` | 76 MB | 0.001 (")
    assert "| 75.0% | 1.105 | 2.000 (" in rows[0]
    assert rows[1].startswith("| `<b>/'@all` |")
    assert [row.split(" | ")[-1] for row in rows] == ["close enough |", "over the limit |"]
    files = report_files(comparison)
    for name in ("compare.html", "quality.svg"):
        assert b"KL against speed" in files[name]
        assert b"<b>|" not in files[name]


@pytest.mark.parametrize(
    ("flags", "state"),
    [((), "failure"), (("--max-kl", 0.01), "failure"), (("--max-kl", 1), "success")],
)
def test_only_the_commenting_workflow_sets_the_limit(github, flags, state):
    github.add_pull(7, COMMIT)
    own_limit = comparison_of(conversion(0.1, OTHER_LOGITS), max_kl=100)
    run = github.add_comparison(COMMIT, {"compare-0-1": archive(own_limit)})
    env = {**github.env, "GITHUB_TOKEN": TOKEN}
    referee("compare-comment", "--run-id", run, *flags, env=env, expect=0)
    assert github.statuses[-1][2] == state
    assert "| `model-4bit` | 76 MB | 0.1 (" in github.bodies()[0]
    assert ("referee:accept-change" in github.bodies()[0]) == (state == "failure")


@pytest.mark.parametrize(
    ("lengths", "lead", "context"),
    [
        ([2100], 2, 4096),
        ([600] * 4 + [190] * 4, 2, 4096),
        ([30] * 100 + [3], 2, 4096),
        ([5000, 20], 2, 128),
        ([300] * 8, 1024, 4096),
    ],
)
def test_any_texts_give_eight_passages_and_enough_tokens_that_the_model_holds(
    lengths, lead, context
):
    texts = [range(10_000 * n + 1, 10_000 * n + 1 + length) for n, length in enumerate(lengths)]
    passages = cut_passages(texts, [0], lead, context)
    graded = [token for text in passages.texts for token in text[lead:]]
    assert len(passages.texts) >= 8
    assert 2048 <= len(set(graded)) == len(graded) < 2200
    assert all(text[0] == 0 and lead < len(text) <= context for text in passages.texts)


def test_too_little_text_is_refused_and_of_much_only_excerpts_are_read():
    with pytest.raises(TooLittleTextError, match="2,048 tokens"):
        cut_passages([range(1500)], [], 2, 4096)
    excerpts = excerpts_of(["word " * 2_000_000], 2)
    assert len(excerpts) == 8
    assert sum(map(len, excerpts)) < 140_000


def test_the_workflow_that_comments_gets_the_limit(tmp_path):
    git(tmp_path, "init")
    referee("compare-workflows", tmp_path, "--max-kl", "0,02", expect=0)
    workflow = yaml.safe_load((tmp_path / ".github/workflows/compare-comment.yml").read_text())
    assert workflow["jobs"]["comment"]["steps"][-1]["with"] == {"max-kl": "0.02"}
