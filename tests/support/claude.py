"""The Messages endpoint on loopback, under the real anthropic SDK."""

import json
import threading
from contextlib import contextmanager

from pytest_httpserver import HTTPServer
from werkzeug import Response

from support.hidden import MARKER

KEY = f"sk-{MARKER}-0123"
MODELS = ("claude-haiku-5-5", "claude-opus-5-6", "claude-sonnet-5-6")
_ERRORS = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def message(text, stop_reason="end_turn", calls=(), tokens=1, category=None):
    refusal = {"type": "refusal", "category": category, "explanation": MARKER}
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
        "stop_details": refusal if stop_reason == "refusal" else None,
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
    kind = _ERRORS.get(status, "api_error")
    body = json.dumps({"type": "error", "error": {"type": kind, "message": MARKER}})
    return Response(body, status, {"Retry-After": retry_after}, content_type="application/json")


class Claude:
    def __init__(self, server):
        self.env = {
            "ANTHROPIC_BASE_URL": server.url_for(""),
            "ANTHROPIC_API_KEY": KEY,
        }
        self.reply = lambda number: verdict(True)
        self.workspaces = ("wrkspc_only",)
        """Those that the key can act on. With several, a request must name one."""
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
        return self._rejection(request) or self.reply(number)

    def _rejection(self, request):
        workspace = request.headers.get("anthropic-workspace-id")
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if request.headers.get("x-api-key", bearer) != KEY:
            return error(401)
        if workspace not in self.workspaces and (workspace or len(self.workspaces) > 1):
            return error(400)
        if "temperature" in request.json or request.json["messages"][-1]["role"] != "user":
            return error(400)
        return None if request.json["model"] in MODELS else error(404)


@contextmanager
def running_claude():
    with HTTPServer("127.0.0.1", threaded=True) as server:
        yield Claude(server)
