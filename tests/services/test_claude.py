import asyncio
import threading
import time

import pytest
from werkzeug import Response

from mlx_referee.contest.jobs.judge import Verdict
from mlx_referee.services.claude import Claude, NoVerdict
from support.claude import error, message, verdict


@pytest.fixture
def ask(claude, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", claude.env["ANTHROPIC_BASE_URL"])

    def ask(count, concurrency=1, retries=2, total_seconds=600):
        client = Claude("key", "some-model", concurrency, retries, total_seconds)
        return client.ask_each("system", [str(n) for n in range(count)], Verdict)

    return ask


@pytest.mark.parametrize(
    ("reply", "reason", "attempts"),
    [
        (lambda: message('{"matches": false}', "refusal"), "refusal", 1),
        (lambda: message('{"matches": false}', "max_tokens"), "cut off", 1),
        (lambda: message('{"matches": false}', "schema_enforcement_failed"), "cut off", 1),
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


def test_an_overload_is_retried(claude, ask):
    claude.reply = lambda number: error(529) if number == 0 else verdict(number == 1)
    assert ask(2) == [Verdict(True), Verdict(False)]


def test_an_endless_retry_after_ends_at_the_total_time_and_keeps_earlier_verdicts(
    claude, ask, monkeypatch
):
    loop, skipped = asyncio.BaseEventLoop, []

    def call_later(self, delay, *arguments, honest=loop.call_later, **options):
        """The total time passes at once, when the long wait has begun."""
        handle = honest(self, delay, *arguments, **options)
        skipped.append(600 * (delay == 3600))
        return handle

    monkeypatch.setattr(loop, "call_later", call_later)
    monkeypatch.setattr(loop, "time", lambda self: time.monotonic() + sum(skipped))
    claude.reply = lambda number: verdict(True) if number == 0 else error(429, retry_after="3600")
    assert ask(3, total_seconds=600) == [Verdict(True), *[NoVerdict("out of time")] * 2]


def test_concurrency_is_bounded(claude, ask):
    # Three must be open together. They stay open a little longer, for a fourth to show itself.
    claude.hold = threading.Barrier(3, lambda: time.sleep(0.3), timeout=60).wait
    assert ask(9, concurrency=3) == [Verdict(True)] * 9
    assert claude.most_running == 3
