"""A server with OpenAI's API and no model, which can be told to misbehave. It needs only Python.

Each word of a reply follows from the text before it. It gives no log-probabilities.
"""

import json
import os
import sys
import threading
import time
import zlib
from argparse import ArgumentParser
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WORDS = (" the", " a", " and", " of", " to", " in")
"""Each is one token for the tiny model."""


class StandInServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, port=0, fault="", key="", step_seconds=0.0, refuses=(), names=()):
        """A `fault` shows only in replies of several tokens, so the first requests go well."""
        super().__init__(("127.0.0.1", port), _Handler)
        self.fault = fault
        self.key = key
        self.step_seconds = step_seconds
        self.refuses = refuses
        self.names = ("stand-in", *names)
        self.bodies = []
        self.url = f"http://127.0.0.1:{self.server_port}"


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        if self._is_let_in():
            status = 503 if self.server.fault == "unhealthy" else 200
            self._whole(status, {"data": [{"id": "stand-in"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        fault = self.server.fault if body["max_tokens"] > 1 else ""
        if not self._is_let_in():
            return
        if body["model"] not in self.server.names:
            self._whole(404, {"error": "no such model"})
        elif isinstance(body.get("prompt"), list) or body.keys() & self.server.refuses:
            self._whole(400, {"error": "not taken"})
        elif body.get("repetition_penalty", 1) > 2:
            self._whole(400, {"error": "out of range"})
        elif fault.isdigit():
            self._whole(int(fault), {"error": "busy"})
        elif fault == "dies":
            print("out of wool", flush=True)
            os._exit(7)
        else:
            with suppress(ConnectionError):
                self._complete(body, fault)

    def _is_let_in(self):
        sent = self.headers.get("Authorization", "")
        if self.server.key and sent != f"Bearer {self.server.key}":
            self._whole(401, {"error": f"{sent} is not known"})
            return False
        return True

    def _whole(self, status, content):
        self.send_response(status)
        self.send_header("Location", f"{self.server.url}/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def _event(self, content):
        self.wfile.write(f"data: {json.dumps(content)}\n\n".encode())

    def _complete(self, body, fault):
        text = body.get("prompt") or json.dumps(body["messages"])
        count = min(body["max_tokens"], 3) if fault in ("early", "ends") else body["max_tokens"]
        usage = {
            "prompt_tokens": 10 if fault == "forgets" else len(text),
            "completion_tokens": count,
        }
        reason = "stop" if count < body["max_tokens"] and fault == "ends" else "length"
        words = []
        for _ in range(count):
            seed = "".join([fault if fault == "other-model" else "", text, *words])
            words.append(WORDS[zlib.crc32(seed.encode()) % len(WORDS)])
        if not body.get("stream"):
            choice = {"text": "".join(words), "finish_reason": reason}
            return self._whole(200, {"choices": [choice], "usage": usage, "model": body["model"]})
        self.send_response(200)
        self.end_headers()
        began = time.monotonic()
        for number, word in enumerate(words[:2] if fault == "boasts" else words, start=1):
            time.sleep(max(began + number * self.server.step_seconds - time.monotonic(), 0))
            self._event({"choices": [{"text": word}]})
            if number == 2 and self._breaks_off(fault):
                return None
        self._event({"choices": [{"text": "", "finish_reason": reason}]})
        if fault != "uncounted":
            self._event({"choices": [], "usage": usage})
        return self.wfile.write(b"data: [DONE]\n\n")

    def _breaks_off(self, fault):
        while fault == "endless":
            self._event({"choices": [{"text": " a"}]})
        while fault == "endless-line":
            self.wfile.write(b"a" * 2**20)
        while fault == "only-alive":
            self.wfile.write(b": alive\n\n")
            time.sleep(0.05)
        if fault == "stalls":
            self.rfile.read()
        if fault == "malformed":
            self.wfile.write(b"data: {<html>\n\n")
        if fault == "wrong-shape":
            self._event({"choices": 3})
        return fault in ("stalls", "cut")


@contextmanager
def running_stand_in(**settings):
    with StandInServer(**settings) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


if __name__ == "__main__":
    parser = ArgumentParser()
    parser.add_argument("--port", type=int)
    parser.add_argument("--fault", default="")
    parser.add_argument("--step-seconds", type=float, default=0.0)
    print("started with", *sys.argv[1:], flush=True)
    StandInServer(**vars(parser.parse_args())).serve_forever()
