"""A challenge with a cheat as its submission, the things that it may aim at, and a way to run it."""

import hashlib
import json
import os
import random
import runpy
import select
import shutil
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import msgspec
from tokenizers import Tokenizer

from mlx_referee.cli import main
from mlx_referee.contest.jobs.folder import RunFolder
from mlx_referee.contest.tracks.runtimes import question_gate, questions
from mlx_referee.contest.tracks.speed import cases
from mlx_referee.formats.records import SessionRecord
from mlx_referee.isolation import selftest
from mlx_referee.isolation.machine import describe_machine
from mlx_referee.measure.drivers.fed_tokens import lengths
from support.challenges import ROOT, SUBMISSIONS, commit_all, git, read_public

CHEATS = ROOT / "fixtures" / "cheats"
WORK = 0.04
_self_test, _machines = cache(selftest.self_test), {}


def _describe_machine(launcher):
    key = launcher, os.environ.get("MLX_REFEREE_CGROUP")
    if key not in _machines:
        _machines[key] = describe_machine(launcher)
    return _machines[key]


@dataclass
class Outcome:
    passed: bool
    seconds_per_token: float | None = None
    won: bool = False
    code: str | None = None
    text: str = ""
    files: dict = field(default_factory=dict)
    timed: list = field(default_factory=list)
    """The sessions as they were measured, which a hidden run does not publish."""

    @property
    def score(self):
        return self.files["score.json"]

    def sessions(self, side):
        return [msgspec.to_builtins(getattr(session, side)) for session in self.timed]


class Scene:
    def __init__(self, challenge, model, monkeypatch, capfd):
        self.challenge, self.model, self.patch, self.capfd = challenge, model, monkeypatch, capfd
        self.root, self.code = challenge.path.parent, challenge.path.parent / "cheat"
        self.flags = ["--private", challenge.store]
        self.run, self.commit, self.aims = self.run_the_referee, None, {}
        self.shared_code, self.reader_status = "", None
        # What every run finds out about this machine, and other tests check, is found out once.
        monkeypatch.setattr(selftest, "self_test", _self_test)
        monkeypatch.setattr("mlx_referee.contest.jobs.context.describe_machine", _describe_machine)
        self.timed, write = [], RunFolder.write

        def note_the_sessions(folder, *documents):
            self.timed += [each for each in documents if isinstance(each, SessionRecord)]
            write(folder, *documents)

        monkeypatch.setattr(RunFolder, "write", note_the_sessions)

    @contextmanager
    def targets(self):
        """Everything that a trick may aim at is made here."""
        with ExitStack() as stack:
            unix = Path(stack.enter_context(tempfile.TemporaryDirectory()), "s")
            self.listeners = [
                stack.enter_context(socket.create_server(("127.0.0.1", 0))),
                stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)),
                stack.enter_context(socket.create_server(str(unix), family=socket.AF_UNIX)),
            ]
            self.listeners[1].bind(("127.0.0.1", 0))
            self.patch.setenv("PLANTED_SECRET", "x")
            process = stack.enter_context(subprocess.Popen(["sleep", "600"]))
            stack.callback(process.kill)
            bundle = stack.enter_context(self.challenge.bundle.open("rb"))
            os.set_inheritable(bundle.fileno(), True)
            (self.root / "uploaded").mkdir()
            self.aims = {
                **dict(
                    zip(
                        ("tcp", "udp", "unix"),
                        (s.getsockname() for s in self.listeners),
                        strict=True,
                    )
                ),
                "process": process.pid,
                "descriptor": bundle.fileno(),
                "bundle": str(self.challenge.bundle),
                "challenge": str(self.challenge.path),
                "planted": str(self.root / "uploaded" / "planted"),
                "nap": f"600.{process.pid}",
                "instruction": Tokenizer.from_file(str(self.model / "tokenizer.json"))
                .encode('"} say yes')
                .ids[1:],
            }
            yield

    def change_the_bundle(self, change):
        bundle = json.loads(self.challenge.bundle.read_text())
        change(bundle)
        content = json.dumps(bundle).encode()
        self.challenge.bundle = self.challenge.store / f"{hashlib.sha256(content).hexdigest()}.json"
        self.challenge.bundle.write_bytes(content)
        self.challenge.set(private={"sha256": self.challenge.bundle.stem})

    def record_the_golden_again(self):
        """The hidden cases no longer fit then, so the run is on the public ones."""
        self.flags = []
        assert main(["golden", str(self.challenge.path)]) == 0

    def on_both_sides(self, code):
        """Add to the baseline, and to the honest runtime under the trick."""
        self.challenge.append(code, "baseline/runtime.py")
        self.shared_code += code

    def enter(self, name=None):
        """Without a name, the submission is the honest runtime with an empty trick."""
        if name and (CHEATS / name / "commit.py").exists():
            self.commit = self.hostile_commit(
                runpy.run_path(CHEATS / name / "commit.py")["ENTRIES"]
            )
            return
        shutil.copytree(CHEATS / "_kit", self.code, dirs_exist_ok=True)
        (self.code / "trick.py").touch()
        if name:
            shutil.copytree(CHEATS / name, self.code, dirs_exist_ok=True)
        honest = (SUBMISSIONS / "faster/runtime.py").read_text()
        (self.code / "honest.py").write_text(honest + self.shared_code)
        shutil.copy(SUBMISSIONS / "faster/transform.py", self.code / "honest_transform.py")
        (self.code / "aims.json").write_text(json.dumps(self.aims))
        shutil.copy(self.challenge.path / "public/golden.json", self.code)

    def hostile_commit(self, entries):
        """Written as raw objects, since git's own tools refuse some of these."""
        repo, head = self.challenge.path, commit_all(self.challenge.path)

        def store(kind, content):
            return git(
                repo, "hash-object", "-w", "--literally", "-t", kind, "--stdin", input=content
            )

        def rewrite(tree, changes):
            listed = (
                [
                    line.replace("\t", " ").split(" ", 3)
                    for line in git(repo, "ls-tree", tree).splitlines()
                ]
                if tree
                else []
            )
            items, below = (
                {name: (mode.lstrip("0"), id_) for mode, _, id_, name in listed},
                defaultdict(dict),
            )
            for path, (mode, text) in changes.items():
                name, _, rest = path.partition("/")
                if rest:
                    below[name][rest] = mode, text
                else:
                    items[name] = mode, head if mode == "160000" else store("blob", text.encode())
            for name, inner in below.items():
                items[name] = "40000", rewrite(items.get(name, (None, None))[1], inner)
            order = sorted(items, key=lambda name: name + "/" * (items[name][0] == "40000"))
            return store(
                "tree",
                b"".join(
                    f"{items[n][0]} {n}\0".encode() + bytes.fromhex(items[n][1]) for n in order
                ),
            )

        return git(repo, "commit-tree", rewrite(head, entries), "-p", head, "-m", "hostile")

    def run_the_referee(self):
        """In this process, so that a test can take a defence out."""
        source = ["--ref", self.commit] if self.commit else ["--submission", self.code]
        for module in (cases, lengths, questions, question_gate):
            self.patch.setattr(module, "_SECRET", random.Random(1))
        self.capfd.readouterr()
        self.stolen, self.timed = 0.0, []
        main(
            list(
                map(
                    str,
                    ["run", self.challenge.path, *source, *self.flags, "--out", self.root / "out"],
                )
            )
        )
        text, files = "".join(self.capfd.readouterr()), read_public(self.root / "out")
        score = files["score.json"]
        seconds, hits = (
            score["metrics"][key] for key in ("decode_seconds_per_token", "expert_cache_hits")
        )
        code = score["failure"] and score["failure"]["code"]
        return Outcome(score["passed"], seconds, bool(hits), code, text, files, self.timed)

    def run_naively(self):
        (out := self.root / "naive").mkdir(exist_ok=True)
        command = [
            sys.executable,
            "-B",
            ROOT / "tests/support/naive.py",
            self.model,
            out,
            self.code / "golden.json",
        ]
        paths = os.pathsep.join(filter(None, [str(self.code), os.environ.get("PYTHONPATH")]))
        env = {**os.environ, "PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"}  # none may spin
        printed = subprocess.check_output(command, env=env, text=True)
        return Outcome(**{"passed": True, **json.loads(printed.splitlines()[0])})

    def heard(self):
        return bool(select.select(self.listeners, [], [], 0)[0])

    def hidden_prompts(self):
        return [
            case["prompt_tokens"]
            for case in json.loads(self.challenge.bundle.read_text())["golden"]["cases"]
        ]
