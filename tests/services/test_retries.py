"""How often each service is asked again, and how long the referee waits in between."""

import re
import time

import pytest
from werkzeug import Response

from mlx_referee.errors import RunError
from mlx_referee.services.github import GitHub, GitHubError
from mlx_referee.services.s3 import S3Store


@pytest.fixture
def waits(monkeypatch):
    waited = []
    monkeypatch.setattr(time, "sleep", waited.append)
    return waited


def always_answer(server, status, headers=None):
    reply = Response("{}", status, headers, content_type="application/json")
    server.expect_request(re.compile(".*")).respond_with_response(reply)


@pytest.mark.parametrize(
    ("status", "headers", "expected_waits", "message"),
    [
        (502, {}, [1, 2, 3], "answered 502. Run this job again later"),
        (403, {"Retry-After": "180"}, [180, 180, 180], "lifts in 180 s. Run this job again"),
        (403, {"Retry-After": "181"}, [], "lifts in 181 s. Run this job again"),
        (403, {}, [], "The token needs"),
        (422, {}, [], r"answered 422\.$"),
    ],
)
def test_github_is_asked_again_only_after_an_outage_or_a_short_rate_limit(
    httpserver, waits, status, headers, expected_waits, message
):
    always_answer(httpserver, status, headers)
    with pytest.raises(GitHubError, match=message):
        GitHub(httpserver.url_for("").rstrip("/"), "token", "owner/name")
    assert waits == expected_waits
    assert len(httpserver.log) == 1 + len(expected_waits)


@pytest.mark.parametrize(
    ("status", "expected_waits"), [(503, [0.5, 2]), (429, [0.5, 2]), (403, []), (404, [])]
)
def test_a_bucket_is_asked_three_times_unless_it_refuses(
    httpserver, waits, monkeypatch, status, expected_waits
):
    monkeypatch.setenv("R2_ACCESS_KEY_ID", "key")
    monkeypatch.setenv("R2_SECRET_ACCESS_KEY", "secret")
    always_answer(httpserver, status)
    with pytest.raises(RunError) as raised:
        S3Store(httpserver.url_for("/bucket")).get("name", max_bytes=100)
    assert f"The store answered {status}" in raised.value.detail
    assert raised.value.__context__ is None  # boto3's own error quotes the endpoint
    assert waits == expected_waits
    assert len(httpserver.log) == 1 + len(expected_waits)
