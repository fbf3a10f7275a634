"""The parts of GitHub's REST API that the bot uses, on loopback, written from its documentation."""

import io
import json
import re
import zipfile
from contextlib import contextmanager
from urllib.parse import urlencode

from pytest_httpserver import HTTPServer
from werkzeug import Response

REPOSITORY, TOKEN, BOT = "organiser/contest", "token-for-the-test", "github-actions[bot]"
HOME = {"id": 1, "owner": {"login": "organiser", "type": "User"}}
FORK = {"id": 2, "owner": {"login": "author"}}
AUTHOR = {"id": 20, "login": "author"}
MAIN = "a" * 40


def reply(value, status=200, **headers):
    headers = {name.replace("_", "-"): text for name, text in headers.items()}
    return Response(json.dumps(value), status, headers, content_type="application/json")


def zipped(folder):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for path in folder.iterdir():
            archive.write(path, path.name)
    return content.getvalue()


class GitHub:
    def __init__(self, server, storage):
        self.root, self.storage = server.url_for(f"/repos/{REPOSITORY}"), storage
        self.env = {
            "GITHUB_API_URL": server.url_for("").rstrip("/"),
            "GITHUB_REPOSITORY": REPOSITORY,
        }
        self.runs, self.pulls, self.artifacts, self.comments, self.statuses = {}, {}, {}, [], []
        self.earlier_attempts, self.has_pages, self.pages_builds = {}, False, 0
        self.other_artifacts, self.files, self.conflicting = {}, {}, set()
        self.events = {}
        self.diffs = {}
        """By TIP...HEAD, the files that differ."""
        self.merge_bases = {}
        """By a target's tip, where a pull request parted from it, if not at that tip."""
        self.locked, self._asked_to_merge = set(), set()
        self.repository, self.settings = {"private": False}, {}
        """More fields of the repository, and by its path each setting that exists."""
        self.intercept = lambda request, answer: answer()
        self._ids = iter(range(1, 10**6))
        server.expect_request(re.compile(".*")).respond_with_handler(self._handle)
        storage.expect_request(re.compile(".*")).respond_with_handler(self._stored)

    def add_pull(self, number, sha, branch="faster", repo=FORK, state="open", **fields):
        head = {"sha": sha, "ref": branch, "repo": repo}
        urls = {"url": f"{self.root}/pulls/{number}", "issue_url": f"{self.root}/issues/{number}"}
        self.pulls[number] = {
            "number": number,
            "state": state,
            "head": head,
            "base": {"ref": "main", "sha": MAIN},
            "title": "Go faster",
            "user": AUTHOR,
            "labels": [],
            "html_url": f"https://github.example/pull/{number}",
            **urls,
            **fields,
        }

    def add_event(self, pull, event, at, **fields):
        made = {"event": event, "created_at": at, "commit_id": None}
        self.events.setdefault(pull, []).append(made | fields)

    def add_label(self, pull, name, at):
        self.pulls[pull]["labels"].append({"name": name})
        self.add_event(pull, "labeled", at, label={"name": name})

    def remove_label(self, pull, name, at):
        self.pulls[pull]["labels"].remove({"name": name})
        self.add_event(pull, "unlabeled", at, label={"name": name})

    def add_preview(self, sha, archive, **fields):
        run = {"event": "pull_request", "path": ".github/workflows/contest-preview.yml"}
        return self._add_run(
            archive,
            run | {"head_sha": sha, "head_branch": "faster", "head_repository": FORK} | fields,
        )

    def add_official(self, pull, sha, archive, **fields):
        run = {"event": "workflow_dispatch", "path": ".github/workflows/contest-official.yml"}
        run |= {"display_title": f"contest official: #{pull} at {sha}", "head_branch": "main"}
        return self._add_run(archive, run | {"head_sha": MAIN, "head_repository": HOME} | fields)

    def add_comparison(self, sha, archives, **fields):
        """`archives` has each artifact by its name."""
        number = self.add_preview(sha, None, **{"path": ".github/workflows/compare.yml"} | fields)
        self.other_artifacts[number] = archives
        return number

    def _add_run(self, archive, fields):
        number = next(self._ids)
        run = {
            "id": number,
            "run_attempt": 1,
            "status": "completed",
            "conclusion": "success",
            "created_at": "2026-01-01T00:00:00Z",
            "pull_requests": [],
        }
        url = f"{self.root}/actions/runs/{number}"
        run |= {"display_title": "", "url": url, "artifacts_url": f"{url}/artifacts"}
        self.runs[number] = run | {"html_url": f"https://github.example/runs/{number}"} | fields
        if archive is not None:
            self.artifacts[number, 1] = archive
        return number

    def run_again(self, number, archive, **fields):
        run = self.runs[number]
        self.earlier_attempts[number, run["run_attempt"]] = run
        self.runs[number] = run | {"run_attempt": run["run_attempt"] + 1} | fields
        if archive is not None:
            self.artifacts[number, run["run_attempt"] + 1] = archive

    def add_comment(self, pull, body, login=BOT):
        number = next(self._ids)
        url = f"{self.root}/issues/comments/{number}"
        self.comments.append(
            {"id": number, "pull": pull, "body": body, "user": {"login": login}, "url": url}
        )
        return self.comments[-1]

    def bodies(self, pull=7):
        return [c["body"] for c in self.comments if c["pull"] == pull and c["user"]["login"] == BOT]

    def _stored(self, request):
        """Signed storage addresses refuse a request that also carries a token."""
        if "Authorization" in request.headers:
            return Response(status=400)
        if request.path.startswith("/other-"):
            _, run, name = request.path.split("-", 2)
            named = self.other_artifacts[int(run)]
            return Response(named[name] if isinstance(named, dict) else b"PK")
        return Response(self.artifacts[tuple(map(int, request.path[1:].split("-")))])

    def _handle(self, request):
        if not request.headers.get("Authorization", "").endswith(f" {TOKEN}"):
            return reply({"message": "Bad credentials"}, 401)
        return self.intercept(request, lambda: self._route(request))

    def _route(self, request):  # noqa: C901
        match [request.method, *request.path.removeprefix(f"/repos/{REPOSITORY}").split("/")[1:]]:
            case ["GET"]:
                return reply(
                    {
                        **HOME,
                        "url": self.root,
                        "default_branch": "main",
                        "has_pages": self.has_pages,
                        "clone_url": "https://github.example/c.git",
                        **self.repository,
                    }
                )
            case ["GET", *path] if "/".join(path) in self.settings:
                return self._setting(request, self.settings["/".join(path)])
            case ["GET", "branches", "main"]:
                return reply({"name": "main", "commit": {"sha": MAIN}})
            case ["GET", "compare", span]:
                tip = span.partition("...")[0]
                return reply(
                    {
                        "status": "identical" if span == f"{MAIN}...{MAIN}" else "diverged",
                        "commits": [],
                        "files": self.diffs.get(span, [])[:300],
                        "merge_base_commit": {"sha": self.merge_bases.get(tip, tip)},
                    }
                )
            case ["GET", "actions", "workflows", file, "runs"]:
                asked = {key: request.args[key] for key in ("head_sha", "event")}
                asked["path"] = f".github/workflows/{file}"
                runs = [run for run in self.runs.values() if asked.items() <= run.items()]
                return reply({"total_count": len(runs), "workflow_runs": runs[::-1]})
            case ["GET", "issues", number, "events"]:
                return self._page(request, self.events.get(int(number), []))
            case ["GET", "actions", "runs", run]:
                return reply(self.runs[int(run)])
            case ["GET", "actions", "runs", run, "attempts", attempt]:
                return reply(self.earlier_attempts[int(run), int(attempt)])
            case ["GET", "actions", "runs", run, "artifacts"]:
                listed = [
                    {
                        "name": f"referee-{attempt}",
                        "expired": False,
                        "archive_download_url": f"{self.root}/actions/artifacts/{run}-{attempt}/zip",
                    }
                    for number, attempt in self.artifacts
                    if number == int(run)
                ]
                other = f"{self.root}/actions/artifacts/other-{run}"
                listed += [
                    {"name": name, "expired": False, "archive_download_url": f"{other}-{name}/zip"}
                    for name in self.other_artifacts.get(int(run), ())
                ]
                return reply({"total_count": len(listed), "artifacts": listed})
            case ["GET", "actions", "artifacts", run, "zip"]:
                return Response(status=302, headers={"Location": self.storage.url_for(f"/{run}")})
            case ["GET", "pulls"]:
                return self._page(
                    request,
                    [pull for pull in self.pulls.values() if self._wanted(pull, request.args)],
                )
            case ["GET", "pulls", number] if int(number) in self.pulls:
                return reply(self.pulls[int(number)] | {"mergeable": self._mergeable(int(number))})
            case ["GET", "pulls", number, "files"]:
                names = self.files.get(int(number), ["submission/runtime.py"])
                return self._page(request, [{"filename": name} for name in names])
            case ["GET", "pulls", number, "commits"]:
                return reply([{"sha": self.pulls[int(number)]["head"]["sha"]}])
            case ["GET", "issues", number, "comments"]:
                return self._page(request, [c for c in self.comments if c["pull"] == int(number)])
            case ["POST" | "PATCH", "issues", *_] if len(request.json["body"]) > 65_536:
                return reply({"message": "Validation Failed"}, 422)
            case ["POST", "issues", number, "comments"] if int(number) in self.locked:
                return reply({"message": "Unable to create comment because issue is locked."}, 403)
            case ["POST", "issues", number, "comments"]:
                return reply(self.add_comment(int(number), request.json["body"]), 201)
            case ["PATCH", "issues", "comments", number]:
                (comment := next(c for c in self.comments if c["id"] == int(number))).update(
                    request.json
                )
                return reply(comment)
            case ["DELETE", "issues", "comments", number]:
                self.comments = [c for c in self.comments if c["id"] != int(number)]
                return Response(status=204)
            case ["POST", "statuses", _] if len(request.json["context"]) > 255:
                return reply({"message": "Validation Failed"}, 422)
            case ["POST", "statuses", sha] if len(request.json["description"]) <= 140:
                self.statuses.append((sha, request.json["context"], request.json["state"]))
                return reply(request.json, 201)
            case ["POST", "pages", "builds"] if self.has_pages:
                self.pages_builds += 1
                return reply({"status": "queued"}, 201)
        return reply({"message": "Not Found"}, 404)

    def _mergeable(self, number):
        """Null at first, since asking is what makes GitHub work it out."""
        known = number in self._asked_to_merge
        self._asked_to_merge.add(number)
        return number not in self.conflicting if known else None

    @staticmethod
    def _setting(request, value):
        """A number is a status. A list comes with its total, and here 30 to a page at most."""
        if isinstance(value, int):
            return reply({"message": "Resource not accessible by personal access token"}, value)
        if isinstance(value, list):
            key = re.split("[/-]", request.path)[-1].replace("policies", "branch_policies")
            start = 30 * (int(request.args.get("page", 1)) - 1)
            value = {"total_count": len(value), key: value[start : start + 30]}
        return reply(value)

    @staticmethod
    def _wanted(pull, query):
        head = pull["head"]
        label = head["repo"] and f"{head['repo']['owner']['login']}:{head['ref']}"
        return (
            query.get("state", "open") in ("all", pull["state"])
            and query.get("head", label) == label
            and query.get("base", pull["base"]["ref"]) == pull["base"]["ref"]
        )

    @staticmethod
    def _page(request, items):
        size, page = (
            min(int(request.args.get("per_page", 30)), 100),
            int(request.args.get("page", 1)),
        )
        following = (
            f'<{request.base_url}?{urlencode({**request.args, "page": page + 1})}>; rel="next"'
        )
        return reply(
            items[(page - 1) * size : page * size],
            **({"Link": following} if page * size < len(items) else {}),
        )


class _Server(HTTPServer):
    def thread_target(self):
        self.server.serve_forever(poll_interval=0.02)  # it stops only when it next looks


@contextmanager
def running_github():
    with _Server("127.0.0.1") as server, _Server("127.0.0.1") as storage:
        yield GitHub(server, storage)
