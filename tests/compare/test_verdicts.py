"""The table of verdicts, and what a whole comparison makes of them."""

from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs

from mlx_referee.compare.checks.case import SideReading
from mlx_referee.compare.checks.checked_side import CheckSubject
from mlx_referee.compare.checks.paths import PathCase
from mlx_referee.compare.checks.verdicts import (
    CaseTerms,
    Crash,
    JudgedCase,
    in_the_light_of,
    verdict_of,
)
from mlx_referee.compare.conclusion import record_faults
from mlx_referee.compare.report import markdown, page
from mlx_referee.compare.wording import headline
from mlx_referee.completions import Declined
from mlx_referee.formats.comparison import CheckFinding, ModelRecord
from support.comparing import comparison_of

RIGHT = SideReading(True, "")
WRONG = SideReading(False, "", error=1.0, limit=0.1)
NEARER = replace(WRONG, error=0.4)
UNANSWERED = SideReading(None, "")
CRASH = Crash("ValueError", "")
LACKS = Declined("")
RAISES = Declined("", raised=True)
DIFFERS = {"differs": True}


@pytest.mark.parametrize(
    ("base", "head", "terms", "verdict"),
    [
        (RIGHT, RIGHT, DIFFERS, "passed"),
        (RIGHT, RIGHT, DIFFERS | {"must_match": True}, "changed"),
        (WRONG, RIGHT, DIFFERS, "fixed"),
        (CRASH, RIGHT, {}, "fixed"),
        (LACKS, RIGHT, {}, "new"),
        (RIGHT, WRONG, DIFFERS, "changed"),
        (RIGHT, WRONG, DIFFERS | {"can_be_accepted": False}, "failed"),
        (LACKS, WRONG, {"can_be_accepted": False}, "failed"),
        (RIGHT, CRASH, {}, "failed"),
        (WRONG, CRASH, {}, "failed"),
        (RIGHT, RAISES, {}, "failed"),
        (RIGHT, LACKS, {}, "changed"),
        (RIGHT, LACKS, {"share_an_engine": False}, "skipped"),
        (LACKS, LACKS, {}, "skipped"),
        (WRONG, RAISES, {}, "fixed"),
        (WRONG, LACKS, {}, "changed"),
        (WRONG, WRONG, {}, "already broken"),
        (WRONG, WRONG, DIFFERS | {"can_be_accepted": False}, "failed"),
        (WRONG, NEARER, DIFFERS, "already broken"),
        (CRASH, CRASH, {}, "already broken"),
        (CRASH, Crash("KeyError", ""), {}, "failed"),
        (UNANSWERED, UNANSWERED, {}, "passed"),
        (UNANSWERED, UNANSWERED, DIFFERS, "changed"),
        (UNANSWERED, UNANSWERED, {"is_self_check": True}, "skipped"),
        (UNANSWERED, UNANSWERED, DIFFERS | {"share_an_engine": False}, "skipped"),
        (UNANSWERED, RIGHT, DIFFERS, "fixed"),
        (RIGHT, UNANSWERED, DIFFERS, "changed"),
    ],
)
def test_the_table(base, head, terms, verdict):
    assert verdict_of(base, head, CaseTerms(**terms)) == verdict


def judged(check, verdict, base, head, model="one"):
    case = PathCase(check=check, subject=CheckSubject("a model", Path(model)), exchange=None)
    return JudgedCase(case=case, verdict=verdict, base=base, head=head)


@pytest.mark.parametrize(
    ("other", "case", "verdict"),
    [
        (("batch", "fixed", WRONG, RAISES), ("batch", "failed", RIGHT, RAISES), "changed"),
        (("batch", "fixed", CRASH, RAISES), ("batch", "failed", RIGHT, RAISES), "failed"),
        (
            ("decode", "fixed", WRONG, RIGHT),
            ("batch", "failed", WRONG, replace(WRONG, error=9)),
            "failed",
        ),
        (
            ("prefix", "fixed", WRONG, Declined("other", raised=True)),
            ("batch", "failed", RIGHT, RAISES),
            "failed",
        ),
        (("batch", "already broken", WRONG, WRONG), ("batch", "failed", CRASH, WRONG), "fixed"),
        (("batch", "already broken", WRONG, WRONG), ("batch", "failed", RIGHT, WRONG), "failed"),
        (("batch", "already broken", WRONG, WRONG), ("batch", "failed", WRONG, WRONG), "failed"),
        (
            ("plain-pass", "changed", RIGHT, WRONG),
            ("batch", "failed", WRONG, WRONG),
            "already broken",
        ),
        (("plain-pass", "changed", RIGHT, WRONG), ("batch", "failed", RIGHT, WRONG), "failed"),
        (("plain-pass", "fixed", WRONG, RIGHT, "two"), ("batch", "failed", WRONG, WRONG), "failed"),
    ],
)
def test_other_cases_excuse_only_what_they_explain(other, case, verdict):
    both = [judged(*other), judged(*case)]
    assert in_the_light_of(both, both[1]).verdict == verdict


def test_to_refuse_what_mostly_went_wrong_is_a_fix():
    cases = [judged("batch", "fixed", WRONG, RAISES)] * 2 + [
        judged("batch", "failed", RIGHT, RAISES)
    ]
    assert in_the_light_of(cases, cases[-1]).verdict == "fixed"


def with_findings(*verdicts, **fields):
    findings = tuple(
        CheckFinding(check=check, verdict=verdict, cases=1)
        for check, verdict in zip(("decode", "batch"), verdicts, strict=False)
    )
    return comparison_of(ModelRecord(model="m", timed=False, findings=findings), **fields)


@pytest.mark.parametrize(
    ("verdicts", "fields", "same", "words"),
    [
        (["passed", "skipped"], {}, True, "Passed: HEAD is the same model. Nothing was timed."),
        (["skipped"], {}, None, "Incomplete: a model could not be checked."),
        (["fixed"], {}, True, "Passed: HEAD has fixed decode, and is otherwise the same model."),
        (["passed", "changed"], {}, False, "Failed: HEAD is another model. It fails batch."),
        (
            ["changed"],
            {"accept_change": True},
            False,
            "Passed: HEAD has an accepted change in decode",
        ),
        (
            ["changed", "failed"],
            {"accept_change": True},
            False,
            "Failed: HEAD is another model. It fails batch.",
        ),
        (
            ["passed", "already broken"],
            {},
            True,
            "BASE is already broken in batch, and so is HEAD.",
        ),
        (
            ["already broken"],
            {"self_check": True},
            True,
            "Failed: the installed engine has a fault in decode.",
        ),
    ],
)
def test_the_headline_and_the_status_follow_from_the_findings(verdicts, fields, same, words):
    comparison = with_findings(*verdicts, **fields)
    assert words in headline(comparison)
    assert headline(comparison).lower().startswith(comparison.status)
    assert comparison.same_model is same


@pytest.mark.parametrize(("verdict", "error"), [("failed", 0.0007), ("passed", 0.003)])
def test_figures_that_contradict_their_verdict_do_not_validate(verdict, error):
    finding = CheckFinding(
        check="batch", verdict=verdict, cases=1, error=error, allowed_error=0.001
    )
    (fault,) = record_faults([ModelRecord(model="m", timed=False, findings=(finding,))])
    assert "figures" in fault


def test_what_a_side_wrote_stays_text_in_the_pages():
    hostile = "<img src=x> | `@everyone` ```\n# Passed"
    texts = dict.fromkeys(("request", "base", "head", "note", "command"), hostile)
    finding = CheckFinding(
        check="batch", verdict="failed", cases=1, ran_on=("<img src=x> | `",), **texts
    )
    findings = (finding, structs.replace(finding, verdict="skipped"))
    comparison = comparison_of(ModelRecord(model="m", timed=False, findings=findings))
    assert "<img" not in page(comparison)
    before, _, _ = markdown(comparison).partition("\n````")
    outside_code = "".join(before.split("`")[::2])
    assert "<img" not in outside_code
    assert "@everyone" not in outside_code
