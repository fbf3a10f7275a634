"""Requests a second against the empty drafter: the replay's, over a bare HTTP client loop's."""

import dataclasses
import json
import os
import socket
import subprocess
import sys
from http.client import HTTPConnection
from statistics import geometric_mean
from time import monotonic, sleep

from benchmarks.bench import ROOT, at_least, dense_context
from mlx_referee.contest.tracks.draft.golden import read_golden
from mlx_referee.contest.tracks.draft.replay import replay
from mlx_referee.contest.tracks.draft.server import serve
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, read_challenge
from mlx_referee.formats.conversations import DraftGolden
from mlx_referee.measure.engine import Engine
from mlx_referee.storage.bundled import EXAMPLES

EMPTY = ROOT / "fixtures/drafters/empty"
ROUNDS = 10


def bare_rate(port: int, golden: DraftGolden) -> float:
    connection = HTTPConnection("127.0.0.1", port)
    began = monotonic()
    count = 0
    for case in golden.cases:
        for end in range(len(case.prompt_tokens), len(case.tokens)):
            connection.request("POST", "/draft", json.dumps({"tokens": case.tokens[:end]}).encode())
            count += json.load(connection.getresponse())["draft"] == []
    return count / (monotonic() - began)


def main() -> bool:
    golden = read_golden(EXAMPLES / "draft" / PUBLIC_GOLDEN)
    replay_rates = []
    bare_rates = []
    with socket.create_server(("127.0.0.1", 0)) as probe:
        _, port = probe.getsockname()
    env = {**os.environ, "HOST": "127.0.0.1", "PORT": str(port)}
    with (
        dense_context() as (dense, _),
        subprocess.Popen([sys.executable, "-B", "drafter.py"], cwd=EMPTY, env=env) as server,
    ):
        context = dataclasses.replace(dense, challenge=read_challenge(EXAMPLES / "draft"))
        try:
            with serve(context, Engine("candidate", code=EMPTY, weights=EMPTY)) as drafter:
                sleep(1)
                for _ in range(ROUNDS):
                    bare_rates.append(bare_rate(port, golden))
                    began = monotonic()
                    steps = len(replay(context, drafter, golden.cases).latencies)
                    replay_rates.append(steps / (monotonic() - began))
        finally:
            server.kill()
    replayed = geometric_mean(replay_rates)
    bare = geometric_mean(bare_rates)
    print(f"Replay {replayed:,.0f} a second, bare loop {bare:,.0f}")
    return at_least("Replay over a bare loop", replayed / bare, 0.5)


if __name__ == "__main__":
    sys.exit(not main())
