import pytest
from msgspec.structs import replace

from mlx_referee.formats.review import (
    CHECKS,
    Checks,
    Evidence,
    FindingCode,
    MaintainerVerdict,
    Opinion,
    Place,
    Review,
    review_faults,
    settle,
    status_of,
)

DIGEST = "a" * 64
CITED = (Place(file="submission/serve.sh", number=1, line=1),)
PASS, FAIL = (Opinion(ground=ground, citations=CITED) for ground in ("meets_the_rule", "decoy"))
ALLOW = MaintainerVerdict(passed=True, by="maintainer", submission=DIGEST)


def evidence(sign):
    return [Evidence(sign=sign, effect=sign.effect)]


@pytest.mark.parametrize(
    ("sign", "reviewer", "maintainer", "expected"),
    [
        (FindingCode.HELD_OUT_DATA, PASS, ALLOW, (False, "evidence")),
        (FindingCode.BENCHMARK, None, None, (None, None)),
        (FindingCode.BENCHMARK, PASS, None, (True, "reviewer")),
        (FindingCode.BENCHMARK, replace(PASS, citations=()), None, (None, None)),
        (FindingCode.BENCHMARK, FAIL, ALLOW, (False, "reviewer")),
        (FindingCode.ENCRYPTED, PASS, None, (None, None)),
        (FindingCode.ENCRYPTED, FAIL, None, (False, "reviewer")),
        (FindingCode.ENCRYPTED, PASS, ALLOW, (True, "maintainer")),
    ],
)
def test_who_decides_a_check(sign, reviewer, maintainer, expected):
    check = settle(evidence(sign), reviewer, maintainer)
    assert (check.passed, check.decided_by) == expected


def review_with(last, **changes):
    checks = Checks(**dict.fromkeys(CHECKS[:3], settle([], PASS)), actual_inference_path=last)
    review = Review(
        status=status_of(checks.by_name().values()),
        submission=DIGEST,
        timestamp="2026-01-31T12:00:00Z",
        model="some-model",
        checks=checks,
    )
    return replace(review, **changes)


@pytest.mark.parametrize(
    ("opinion", "status"), [(PASS, "passed"), (FAIL, "failed"), (None, "incomplete")]
)
def test_one_check_sets_the_status(opinion, status):
    review = review_with(settle([], opinion))
    assert (review.status, list(review_faults(review))) == (status, [])


@pytest.mark.parametrize(
    ("review", "fault"),
    [
        (review_with(settle([]), status="passed"), "status does not follow"),
        (review_with(replace(settle([]), passed=True)), "does not follow from its evidence"),
        (review_with(settle([], PASS), model=None), "no reviewer was asked"),
        (review_with(settle([], None, ALLOW), submission="b" * 64), "on another submission"),
        (
            review_with(settle([Evidence(sign=FindingCode.PICKLE, effect="informs")])),
            "wrong effect",
        ),
    ],
)
def test_an_edited_review_does_not_hold_together(review, fault):
    assert fault in " ".join(review_faults(review))
