"""The Messages endpoint on loopback, under the real anthropic SDK."""

import json
import threading
from contextlib import contextmanager

from pytest_httpserver import HTTPServer
from werkzeug import Response

from support.hidden import MARKER


def message(text, stop_reason="end_turn", calls=(), tokens=1):
    body = {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": MARKER,
        "content": [
            {"type": "thinking", "thinking": MARKER, "signature": ""},
            {"type": "text", "text": text},
            *(
                {"type": "tool_use", "id": f"call_{number}", "name": name, "input": arguments}
                for number, (name, arguments) in enumerate(calls)
            ),
        ],
        "stop_reason": stop_reason,
        "usage": {"input_tokens": 1, "output_tokens": 1, "cache_read_input_tokens": tokens},
    }
    return Response(json.dumps(body), content_type="application/json")


def verdict(matches):
    return message(json.dumps({"matches": matches}))


def tool_calls(*calls, tokens=1):
    """Each call is a tool's name and its arguments."""
    return message("", "tool_use", calls, tokens)


def opinion(ground, *citations):
    """Each citation is a path, a line and a quotation."""
    cited = [dict(zip(("path", "line", "quote"), parts, strict=True)) for parts in citations]
    return message(json.dumps({"explanation": MARKER, "citations": cited, "ground": ground}))


def error(status, retry_after="0.01"):
    body = json.dumps({"type": "error", "error": {"type": "api_error", "message": MARKER}})
    return Response(body, status, {"Retry-After": retry_after}, content_type="application/json")


class Claude:
    def __init__(self, server):
        self.env = {
            "ANTHROPIC_BASE_URL": server.url_for(""),
            "ANTHROPIC_API_KEY": f"sk-{MARKER}-0123",
        }
        self.reply = lambda number: verdict(True)
        self.requests, self.hold = [], lambda: None
        self.running = self.most_running = 0
        self._lock = threading.Lock()
        server.expect_request("/v1/messages", "POST").respond_with_handler(self._answer)

    def _answer(self, request):
        with self._lock:
            self.requests.append(request.json)
            number, self.running = len(self.requests) - 1, self.running + 1
            self.most_running = max(self.most_running, self.running)
        self.hold()
        with self._lock:
            self.running -= 1
        return self.reply(number)


@contextmanager
def running_claude():
    with HTTPServer("127.0.0.1", threaded=True) as server:
        yield Claude(server)
