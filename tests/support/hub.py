"""The Hugging Face endpoints that the referee uses, on loopback, under the real client."""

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
        self.cuts = None
        """After this many cut connections, `stop_at` is lifted."""
        self.padding = b""
        self.refusal = None
        """The status with which every request for a file is answered."""
        self.token = None
        """With one, the model is gated: others get masked checksums and no file."""
        self.limited_seconds, self.states_its_limit = 0, True
        """While `limited_seconds` is above 0, every request is over the rate limit."""
        self.corrupt = self.ignore_ranges = False
        self.server = server
        server.expect_request(re.compile(".*")).respond_with_handler(self._answer)

    def _answer(self, request):
        api = f"/api/models/{REPO}"
        if self.limited_seconds > 0:
            bucket = "api" if request.path.startswith("/api") else "resolvers"
            headers = {"RateLimit": f'"{bucket}";r=0;t={self.limited_seconds}'}
            return Response(status=429, headers=headers if self.states_its_limit else {})
        if request.path in (api, f"{api}/revision/{REVISION}"):
            return self._json({"id": REPO, "sha": REVISION})
        if request.path == f"{api}/tree/{REVISION}":
            entries = [self._entry(*item) for item in self.files.items()]
            for entry in () if self._has_access(request) else entries:
                for hashed in filter(None, (entry, entry.get("lfs"))):
                    hashed["oid"] = "*" * len(hashed["oid"])
            return self._json(entries)
        return self._file(REPO, self.files, request) or Response(status=404)

    def _has_access(self, request):
        return not self.token or request.headers.get("Authorization") == f"Bearer {self.token}"

    @staticmethod
    def _json(value):
        return Response(json.dumps(value), content_type="application/json")

    @staticmethod
    def _entry(name, content):
        blob = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
        entry = {"type": "file", "path": name, "size": len(content), "oid": blob}
        if name.endswith((".safetensors", ".gguf")):
            digest = hashlib.sha256(content).hexdigest()
            entry |= {
                "oid": "0" * 40,
                "lfs": {"oid": digest, "size": len(content), "pointerSize": 1},
            }
        return entry

    def _file(self, repo, files, request):
        """Serve a small file in place, and redirect a large one to a host that stands for the CDN."""
        place = f"/{repo}/resolve/{REVISION}/"
        name = request.path.removeprefix("/cdn").removeprefix(place)
        if name not in files:
            return None
        if self.refusal:
            return Response(status=self.refusal)
        entry, headers = self._entry(name, files[name]), {"X-Repo-Commit": REVISION}
        if request.path.startswith("/cdn"):
            return self._download(name, files[name], request)
        if not self._has_access(request):
            status = 403 if "Authorization" in request.headers else 401
            return Response(status=status, headers={"X-Error-Code": "GatedRepo"})
        if "lfs" in entry:
            headers |= {
                "Location": f"http://127.0.0.1:{self.server.port}/cdn{place}{name}?Signature=signed",
                "X-Linked-Etag": f'"{entry["lfs"]["oid"]}"',
                "X-Linked-Size": str(entry["size"]),
            }
            return Response(status=302, headers=headers)
        if request.method == "GET":
            self.downloads.append((name, 0))
        return Response(files[name], headers=headers | {"ETag": f'"{entry["oid"]}"'})

    def _download(self, name, content, request):
        ranged = request.range is not None and not self.ignore_ranges
        start = request.range.ranges[0][0] if ranged else 0
        self.downloads.append((name, start))
        content = (content[::-1] if self.corrupt else content) + self.padding
        stop_at = self.stop_at if self.cuts is None or self.cuts > 0 else None
        self.cuts = self.cuts and self.cuts - 1
        headers = {"Content-Length": str(len(content) - start)}
        if ranged:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        return Response(iter([content[start:stop_at]]), 206 if ranged else 200, headers)
