"""The three Hugging Face endpoints that the referee uses, on loopback, under the real client."""

import hashlib
import json
import re

from werkzeug import Response

REPO, REVISION = "owner/model", "c" * 40


class Hub:
    def __init__(self, server, folder):
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.env = {"HF_ENDPOINT": server.url_for("").rstrip("/"), "HF_HUB_OFFLINE": "0"}
        self.downloads = []
        self.stop_at = None
        """No byte of the weights beyond this one is ever delivered."""
        self.corrupt = self.ignore_ranges = False
        self.server = server
        server.expect_request(re.compile(".*")).respond_with_handler(self._answer)

    def _answer(self, request):
        api = f"/api/models/{REPO}"
        if request.path in (api, f"{api}/revision/{REVISION}"):
            return self._json({"id": REPO, "sha": REVISION})
        if request.path == f"{api}/tree/{REVISION}":
            return self._json([self._entry(*item) for item in self.files.items()])
        name = request.path.removeprefix(f"/{REPO}/resolve/{REVISION}/")
        return self._download(name, request) if name in self.files else Response(status=404)

    @staticmethod
    def _json(value):
        return Response(json.dumps(value), content_type="application/json")

    @staticmethod
    def _entry(name, content):
        blob = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
        entry = {"type": "file", "path": name, "size": len(content), "oid": blob}
        if name.endswith(".safetensors"):
            digest = hashlib.sha256(content).hexdigest()
            entry |= {
                "oid": "0" * 40,
                "lfs": {"oid": digest, "size": len(content), "pointerSize": 1},
            }
        return entry

    def _download(self, name, request):
        ranged = request.range is not None and not self.ignore_ranges
        start, content = request.range.ranges[0][0] if ranged else 0, self.files[name]
        self.downloads.append((name, start))
        if name.endswith(".safetensors"):
            content = (content[::-1] if self.corrupt else content)[: self.stop_at]
        return Response(content[start:], status=206 if ranged else 200)
