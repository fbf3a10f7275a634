"""What a report makes of the search for a layer, and when there is a search at all."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from mlx_referee.compare.checks.case import SideReading
from mlx_referee.compare.checks.checked_side import CheckedSides, CheckSubject
from mlx_referee.compare.checks.plain_pass import PlainPassCase
from mlx_referee.compare.checks.verdicts import Crash, JudgedCase
from mlx_referee.compare.layers.search import find_disagreement
from mlx_referee.compare.layers.wording import layer_report
from mlx_referee.compare.report import markdown, page, report_files
from mlx_referee.compare.validate import validate_comparison
from mlx_referee.formats.comparison import FILE_NAME, CheckFinding, ModelRecord
from mlx_referee.formats.divergence import AddedError, Divergence, LayerSearch, TensorDifference
from support.comparing import comparison_of

RIGHT = SideReading(True, "")
WRONG = SideReading(False, "")
THE_MODEL = CheckSubject("the model", None)


def added(layer, module=None, name="", differs=False):
    return AddedError(
        layer=layer,
        module=module,
        name=name,
        error=0.25 if differs else 0.0,
        rounding=1e-7,
        limit=4e-5,
        differs=differs,
        positions=64,
        positions_over=24 * differs,
        first_position=40 if differs else None,
    )


def search_with(name="self_attn"):
    layers = [added(layer, differs=layer in (7, 20)) for layer in range(30)]
    return LayerSearch(
        ran_on="the model in float32",
        against="BASE",
        tokens=64,
        divergence=Divergence(layer=7, module="attention"),
        layers=(added(None, "embedding"), *layers, added(None, "head")),
        modules=(added(7, "norm", "input_layernorm"), added(7, "attention", name, differs=True)),
        tensors=(TensorDifference(name=name, how="values"),),
        note=name,
    )


def comparison_with(search, verdict="changed"):
    finding = CheckFinding(check="plain-pass", verdict=verdict, cases=1)
    record = ModelRecord(model="m", findings=(finding,), timed=False, layer_search=search)
    return comparison_of(record)


def test_the_table_opens_one_layer_and_folds_the_others():
    report = layer_report(search_with())
    assert [(row.place, row.differs) for row in report.rows] == [
        ("the embedding", "no"),
        ("layers 0 to 6, at most", "no"),
        ("layer 7", "YES, from position 40"),
        ("layer 7: input_layernorm (norm)", "no"),
        ("layer 7: self_attn (attention)", "YES, from position 40"),
        ("layers 8 to 29, at most", "YES, 1 of them"),
        ("the output", "no"),
    ]
    assert "It begins at position 40, and shows at 24 of the 64" in report.summary


def test_a_slight_difference_is_shown_as_one():
    search = search_with()
    slight = replace(added(None, "embedding", differs=True), error=2e-4)
    report = layer_report(replace(search, layers=(slight, *search.layers[1:])))
    assert report.rows[0].differs == "slightly"
    assert "Of 2 places that differ" in report.summary


def test_the_headline_names_the_place_and_the_page_plots_each_layer():
    comparison = comparison_with(search_with())
    assert "The first difference is in layer 7, in the attention.**" in markdown(comparison)
    assert "<title>layer 20: 0.25</title>" in page(comparison)
    assert ".chart" in page(comparison)


@pytest.mark.parametrize("verdict", ["changed", "fixed"])
def test_a_search_changes_no_verdict(verdict):
    without = comparison_with(None, verdict)
    with_one = comparison_with(search_with(), verdict)
    assert replace(with_one, divergence=None, models=without.models) == without


def test_a_divergence_must_follow_from_the_records():
    comparison = comparison_with(search_with())
    assert validate_comparison(report_files(comparison)[FILE_NAME]).comparison is not None
    forged = replace(comparison, divergence=Divergence(layer=1, module="mlp"))
    assert validate_comparison(report_files(forged)[FILE_NAME]).comparison is None


def test_names_from_a_worker_stay_text():
    comparison = comparison_with(search_with("` | <script>[a](b)"))
    assert "<script>" not in page(comparison)
    lines = [line for line in markdown(comparison).splitlines() if "<script>" in line]
    assert len(lines) == 3
    for line in lines:
        _, code, _ = line.split("`")
        assert "<script>" in code
        assert line.count("|") == 5 or not line.startswith("|")


def test_a_stored_search_of_any_shape_can_be_shown():
    odd = replace(search_with(), layers=(added(3),), modules=())
    assert "in layer 7" in page(comparison_with(odd))
    assert "could not be compared" in markdown(comparison_with(replace(odd, layers=())))


def judged(verdict, base, head, subject=THE_MODEL, length=64, check="plain-pass"):
    case = PlainPassCase(check=check, subject=subject, length=length, vocabulary=100, seed=0)
    return JudgedCase(case=case, verdict=verdict, base=base, head=head)


def sides_with(reference=None):
    return CheckedSides(base=object(), head=object(), reference=reference)


@pytest.mark.parametrize(
    "case",
    [
        judged("passed", RIGHT, RIGHT),
        judged("failed", RIGHT, Crash("ValueError", "")),
        judged("fixed", Crash("ValueError", ""), RIGHT),
    ],
)
def test_there_is_no_search_unless_two_answers_differ(case):
    assert find_disagreement([case], sides_with()) is None


def test_it_takes_the_users_model_and_the_shortest_text_that_differs(tmp_path):
    miniature = CheckSubject("its miniature", tmp_path)
    cases = [
        judged("changed", RIGHT, WRONG, miniature),
        judged("passed", RIGHT, RIGHT),
        judged("changed", RIGHT, WRONG, length=2000),
        judged("changed", RIGHT, WRONG, length=300),
    ]
    found = find_disagreement(cases, sides_with())
    assert (found.subject, len(found.tokens)) == (THE_MODEL, 300)


def test_a_wrong_head_is_held_to_the_reference_and_a_fix_to_base():
    sides = sides_with(SimpleNamespace(float_type=lambda subject: "float32"))
    broken = find_disagreement([judged("already broken", WRONG, WRONG)], sides)
    assert broken.yardstick is sides.reference
    assert find_disagreement([judged("fixed", WRONG, RIGHT)], sides).yardstick is sides.base


def test_a_change_in_16_bits_alone_is_looked_for_in_16_bits():
    own_type = THE_MODEL.in_its_own_type()
    changed = JudgedCase(
        case=SimpleNamespace(check="own-type", subject=own_type),
        verdict="changed",
        base=RIGHT,
        head=WRONG,
    )
    found = find_disagreement([judged("passed", RIGHT, RIGHT), changed], sides_with())
    assert found.subject == own_type
