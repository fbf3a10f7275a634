import asyncio
import threading
import time
from types import SimpleNamespace

import pytest
from werkzeug import Response

from mlx_referee.contest.jobs.judge import AnswerGrade, _judge
from mlx_referee.formats.challenge import Semantic
from mlx_referee.formats.private import Answer
from mlx_referee.services.claude import Claude, NoVerdict
from support.claude import KEY, MODELS, error, message, verdict
from support.hidden import MARKER


@pytest.fixture
def ask(claude, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", claude.env["ANTHROPIC_BASE_URL"])

    def ask(count, concurrency=1, retries=2, total_seconds=600, key=KEY, model=MODELS[0]):
        client = Claude(
            key, model, concurrency=concurrency, retries=retries, total_seconds=total_seconds
        )
        return client.ask_each("system", [str(n) for n in range(count)], AnswerGrade)

    return ask


@pytest.mark.parametrize(
    ("reply", "reason", "attempts"),
    [
        (lambda: message('{"matches": false}', "refusal"), "refusal", 1),
        (lambda: message('{"matches": false}', "max_tokens"), "cut off", 1),
        (lambda: message('{"matches": false}', "schema_enforcement_failed"), "malformed reply", 3),
        (lambda: message("", "refusal", category="frontier_llm"), "refusal over AI research", 1),
        (lambda: message("", "refusal", category="not yet known"), "refusal", 1),
        (lambda: message('{"matches": "no"}'), "malformed reply", 1),
        (lambda: Response("<html>a proxy</html>"), "malformed reply", 1),
        (lambda: error(401), "HTTP 401", 1),
        (lambda: error(429), "HTTP 429", 3),
        (lambda: error(529), "HTTP 529", 3),
    ],
)
def test_only_a_finished_well_formed_reply_is_a_verdict(claude, ask, reply, reason, attempts):
    claude.reply = lambda number: reply()
    assert (ask(1), len(claude.requests)) == ([NoVerdict(reason)], attempts)


@pytest.mark.parametrize(
    "first", [lambda: error(529), lambda: message("{", "schema_enforcement_failed")]
)
def test_an_overload_and_a_failed_schema_are_retried(claude, ask, first):
    claude.reply = lambda number: first() if number == 0 else verdict(number == 1)
    assert ask(2) == [AnswerGrade(True), AnswerGrade(False)]


def test_a_key_for_several_workspaces_works_once_one_is_named(claude, ask, monkeypatch):
    claude.workspaces = ("wrkspc_a", "wrkspc_b")
    monkeypatch.setenv("ANTHROPIC_WORKSPACE_ID", "")  # as an action passes an input that is not set
    (refused,) = ask(1)
    assert (refused.reason, "set ANTHROPIC_WORKSPACE_ID" in refused.remedy) == ("HTTP 400", True)
    monkeypatch.setenv("ANTHROPIC_WORKSPACE_ID", "wrkspc_b\n")
    assert ask(1) == [AnswerGrade(True)]


def test_a_wrong_key_and_a_retired_model_each_get_their_remedy(ask):
    assert "ANTHROPIC_API_KEY is wrong" in ask(1, key="sk-revoked")[0].remedy
    assert "Correct semantic.model" in ask(1, model="claude-retired")[0].remedy


def test_the_judge_says_why_it_has_no_verdict_and_repeats_nothing_of_the_reply(claude, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", claude.env["ANTHROPIC_BASE_URL"])
    claude.reply = lambda number: message(MARKER, "refusal", category="frontier_llm")
    answers = [Answer(prompt="Why?", references=("So.",), tokens=(), text="Because.")] * 2
    warnings = []
    assert _judge(answers, Semantic(), KEY, SimpleNamespace(warn=warnings.append)) == []
    assert warnings == [
        "The judge gave no verdict on some answers: refusal over AI research. Harmless work can"
        " cause that. Name another model in challenge.toml."
    ]


def test_an_endless_retry_after_ends_at_the_total_time_and_keeps_earlier_verdicts(
    claude, ask, monkeypatch
):
    loop = asyncio.BaseEventLoop
    skipped = []

    def call_later(self, delay, *arguments, honest=loop.call_later, **options):
        """The total time passes at once, when the long wait has begun."""
        handle = honest(self, delay, *arguments, **options)
        skipped.append(600 * (delay == 3600))
        return handle

    monkeypatch.setattr(loop, "call_later", call_later)
    monkeypatch.setattr(loop, "time", lambda self: time.monotonic() + sum(skipped))
    claude.reply = lambda number: verdict(True) if number == 0 else error(429, retry_after="3600")
    assert ask(3, total_seconds=600) == [AnswerGrade(True), *[NoVerdict("out of time")] * 2]


def test_concurrency_is_bounded(claude, ask):
    # Three must be open together. They stay open a little longer, for a fourth to show itself.
    claude.hold = threading.Barrier(3, lambda: time.sleep(0.3), timeout=60).wait
    assert ask(9, concurrency=3) == [AnswerGrade(True)] * 9
    assert claude.most_running == 3
