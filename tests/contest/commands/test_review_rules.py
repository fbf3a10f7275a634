"""A runtime's review against the organiser's rules. The model's replies are scripted."""

import json
import shutil
from dataclasses import replace as with_records

import pytest
from msgspec.structs import replace

from mlx_referee.contest.decide import decide
from mlx_referee.contest.tracks.review.files import name_files
from mlx_referee.contest.tracks.review.judgement import Places, judge_checks, with_verdicts
from mlx_referee.contest.tracks.review.runtime import runtime_brief
from mlx_referee.formats.challenge import ReviewRules
from mlx_referee.formats.review import (
    MaintainerVerdict,
    Review,
    digest_of_rules,
    review_faults,
    status_of,
)
from mlx_referee.progress import Progress
from support.challenges import read_public, referee
from support.claude import KEY, opinion
from support.records import CHALLENGE, HASH, run_with

RULES = ("Do not requantise the weights.", "Do not special-case the workload.")
RULED = replace(CHALLENGE, review=ReviewRules(rules=RULES, turns=2))
LINE = "weights = quantize(weights)"
CITED = ("submission/transform.py", 2, LINE)


@pytest.fixture
def code(tmp_path):
    baseline = tmp_path / "baseline"
    baseline.mkdir()
    (baseline / "transform.py").write_text("weights = load()\n")
    (baseline / "table.bin").write_bytes(b"\0\1")  # the organiser's own, so it opens nothing
    code = tmp_path / "submission"
    shutil.copytree(baseline, code)
    (code / "transform.py").write_text(f"weights = load()  # as it was\r{LINE}\n")
    return code


@pytest.fixture
def review(code, claude, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", claude.env["ANTHROPIC_BASE_URL"])

    def review(ground, citation=CITED):
        claude.reply = lambda number: opinion(ground, citation)
        paths = name_files(code, baseline=code.with_name("baseline"))
        places = Places(list(paths), withheld=lambda name: False)
        brief = runtime_brief(RULED, paths)
        found = judge_checks(brief, RULED.review, places, api_key=KEY, progress=Progress())
        return Review(
            status=status_of(found.checks.values()),
            submission=HASH,
            timestamp="2026-01-01T00:00:00Z",
            model=found.model,
            checks=None,
            rules=tuple(found.checks.values()),
            rules_digest=digest_of_rules(RULES),
        )

    return review


def outcome(review, rules=RULES):
    challenge, records = run_with([(1.2, 1.2)] * 2, "official")
    challenge = replace(challenge, review=ReviewRules(rules=rules))
    setup = replace(records.setup, challenge=challenge)
    score = decide(challenge, with_records(records, setup=setup, review=review))
    return score.status, score.hold, score.gates.review


def test_a_score_is_held_only_if_there_are_rules_and_until_these_very_rules_are_met(review):
    assert outcome(None, rules=()) == ("passed", None, "skipped")
    assert outcome(None) == ("passed", "awaiting_review", "skipped")
    met = review("meets_the_rule")
    assert outcome(met) == ("passed", None, "passed")
    assert outcome(met, RULES[::-1]) == ("passed", "awaiting_review", "skipped")


def test_a_breach_holds_the_score_until_a_maintainer_agrees_or_overrides(review, claude):
    breach = review("breaks_the_rule")
    sent = [json.loads(request["messages"][0]["content"]) for request in claude.requests]
    assert {message["rule"] for message in sent} == set(RULES)
    assert f"\n+{LINE}\n" in sent[0]["diff"]  # a line of its own, not the end of a comment
    assert outcome(breach) == ("passed", "awaiting_review", "failed")
    for passed, expected in (
        (True, ("passed", None, "passed")),
        (False, ("failed", None, "failed")),
    ):
        verdict = MaintainerVerdict(passed=passed, by="maintainer-1", submission=HASH)
        ruled = with_verdicts(breach, {"rule_1": verdict, "rule_2": verdict})
        assert (outcome(ruled), list(review_faults(ruled))) == (expected, [])


@pytest.mark.parametrize(
    "citation", [(*CITED[:2], "made-up words"), ("baseline/transform.py", 1, "weights = load()")]
)
def test_a_verdict_needs_a_true_citation_of_the_submission(review, citation):
    assert review("meets_the_rule", citation).status == "incomplete"


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"\x7fELF\0", "incomplete"),
        (b"# plain\n" * 20_000 + b"PK\x03\x04\0", "incomplete"),
        (b"# coding: utf-7\n# +AAo-quantize()\n", "incomplete"),
        ("# -*- coding: utf-8 -*-\n# naïve\n".encode() + b"x = 1\n" * 5000, "passed"),
    ],
    ids=["compiled", "an archive after text", "code in a comment", "long and honest"],
)
def test_the_reviewer_cannot_pass_what_it_cannot_read(review, code, content, status):
    (code / "kernel.py").write_bytes(content)
    assert review("meets_the_rule").status == status


def test_an_official_run_is_reviewed_as_the_workflow_does_it_and_then_overridden(official, claude):
    official.set(review={"rules": list(RULES[:1])})
    (official.path / "submission/shrink.py").write_text(f"# {LINE}\n")
    claude.reply = lambda number: opinion("breaks_the_rule", ("submission/shrink.py", 1, LINE))
    work = official.path.parent / "work"
    for job in ("setup", "transform", "benchmark", "answers"):
        referee(job, official.path, "--private", official.store, "--work", work, expect=0)
    for step in ("fetch", "gather", "judge"):
        log = referee("review", "--work", work, "--step", step, env=claude.env, expect=0).text
    referee("judge", official.path, "--work", work, expect=0)
    public = work / "public"
    files = read_public(public)
    (place,) = files["review.json"]["rules"][0]["reviewer"]["citations"]
    assert (place["file"], files["score.json"]["hold"]) == (None, "awaiting_review")
    assert f"{place['number']}: submission/shrink.py" in log

    flags = ["--out", public, "--submission", official.path / "submission", "--by", "maintainer-1"]
    assert "no rule_2" in referee("review", *flags, "--verdicts", "rule_2=pass", expect=2).stderr
    referee("review", *flags, "--verdicts", "rule_1=pass", expect=0)
    assert read_public(public)["score.json"]["hold"] is None
    referee("validate", public, "--challenge", official.path, expect=0)


def test_without_rules_the_workflows_step_does_nothing(challenge, tmp_path):
    work = tmp_path / "work"
    referee("setup", challenge.path, "--work", work, expect=0)
    assert "skipped" in referee("review", "--work", work, "--step", "judge", expect=0).text
    assert not (work / "public/review.json").exists()
