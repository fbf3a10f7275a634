"""Whether our figures for a server are the server's own, and what our client costs.

pace: our tokens a second for llama-server, beside those in its log.
overhead: the time for a token at 64 streams, from a stand-in with no model.
load: our latencies under load beside GuideLLM's, on one llama-server. It needs guidellm on PATH.
"""

import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.stats import bootstrap

from benchmarks.bench import ROOT, at_least, at_most
from benchmarks.server_rig import gguf, llama_server, model_folder
from mlx_referee.compare import workloads
from mlx_referee.compare.copies import LeftOut
from mlx_referee.compare.drawing import RequestDrawer
from mlx_referee.compare.environments import Recipe
from mlx_referee.compare.named_models import fetch_checkpoint, link_files
from mlx_referee.compare.servers.engines import shipped_server
from mlx_referee.compare.servers.preparing import prepare_any_side
from mlx_referee.compare.sides import read_server_source
from mlx_referee.formats.comparison import Lengths
from mlx_referee.formats.corpus import Corpus, read_material
from mlx_referee.formats.settings import Limits, WorkerSettings
from mlx_referee.isolation.launcher import Launcher, free_port
from mlx_referee.isolation.selftest import choose_sandbox
from mlx_referee.measure.alternation import run_alone
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.drivers.completions.driver import OwnLoop
from mlx_referee.measure.drivers.shared_noise.streaming import vocabulary_of
from mlx_referee.measure.runtime import LoadedRuntime, load_runtime
from mlx_referee.measure.scenarios.turns import TurnResult
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import PROMPTS
from mlx_referee.storage.cache import temporary_folder
from mlx_referee.worker.servers.connection import Connection

REQUESTS = 5
STREAMS = 64
STREAMED_TOKENS = 200
STEP_SECONDS = 0.02
REQUESTS_UNDER_LOAD = 50
RATE = 0.3
UNDER_LOAD = Lengths(prompt=48, reply=16)
"""llama.cpp is twice as slow under 32 new tokens, and GuideLLM's prompts find some cached."""


class TimedServer:
    """Is driven just as a side of a comparison is."""

    def __init__(self, bench: Bench, runtime: LoadedRuntime) -> None:
        self.runtime = runtime
        self._driver = OwnLoop(vocabulary_of(bench))
        self._drawer = RequestDrawer.of(bench, Corpus.of(read_material(PROMPTS)))

    def run(self, work: workloads.ScenarioWork) -> TurnResult:
        turns = (
            [self._drawer.schedule(work, REQUESTS_UNDER_LOAD)]
            if work.rate
            else self._drawer.go(work)
        )
        return run_alone(self._driver, self.runtime, turns)[0]


@contextmanager
def timed_server(side: str, engine_name: str) -> Iterator[TimedServer]:
    progress = Progress()
    model = fetch_checkpoint(gguf("Q8_0"), "--model", progress, with_code=False)
    source = read_server_source(side, "HEAD")
    assert source is not None
    with temporary_folder() as folder:
        bench = Bench(
            launcher=Launcher(choose_sandbox(official=False), WorkerSettings(device="cpu")),
            limits=Limits(),
            model_folder=link_files(model.files, folder),
            max_tokens=1024,
            chunk_tokens=256,
            role="completions",
            progress=progress,
        )
        recipe = Recipe("candidate", source, shipped_server(engine_name))
        engine = prepare_any_side(recipe, folder / "side", progress, LeftOut())
        with load_runtime(bench, replace(engine, weights=bench.model_folder)) as runtime:
            yield TimedServer(bench, runtime)


def pace() -> bool:
    with timed_server(llama_server(), "llama-server") as server:
        results = [server.run(workloads.at_scale("chat", 1)) for _ in range(REQUESTS)]
        log = (server.runtime.worker.scratch / "server.log").read_text()
    logged_seconds = sum(map(float, re.findall(r"total time =\s*([\d.]+) ms", log))) / 1000
    tokens = sum(len(result.output_tokens) for result in results)
    seconds = sum(result.seconds for result in results)
    print(f"Tokens a second: {tokens / seconds:.2f}, and {tokens / logged_seconds:.2f} by its log")
    return at_least("Ours over its own", logged_seconds / seconds, 0.97)


def overhead() -> bool:
    port = free_port()
    script = ROOT / "tests/support/stand_in_server.py"
    command = [
        sys.executable,
        str(script),
        "--port",
        str(port),
        "--step-seconds",
        str(STEP_SECONDS),
    ]
    turn = (Lengths(prompt=32, reply=STREAMED_TOKENS),) * STREAMS
    work = workloads.ScenarioWork(name="batch", kind="batch", turns=(turn,))
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as stand_in:
        try:
            with timed_server(f"http://127.0.0.1:{port}", "openai") as server:
                server.run(work)
                before = _processor_seconds(server.runtime)
                result = server.run(work)
                used = _processor_seconds(server.runtime) - before
        finally:
            stand_in.kill()
    added = (result.seconds - STREAMED_TOKENS * STEP_SECONDS) / STREAMED_TOKENS
    met = [
        at_most("Milliseconds added to each stream's token", 1000 * added, 1),
        at_most("Processor milliseconds a token", 1000 * used / STREAMS / STREAMED_TOKENS, 1),
    ]
    return all(met)


def load() -> bool:
    """Both clients run at once, since GuideLLM's own work slows a server on the same machine."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    flags = f"--port {port} --threads 1 --parallel 8 --ctx-size 4096".split()
    command = [llama_server(), "--model", gguf("Q8_0"), *flags]
    work = workloads.ScenarioWork(name="load", kind="chat", turns=((UNDER_LOAD,),), rate=RATE)
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stderr=log) as process,
        ThreadPoolExecutor(1) as pool,
    ):
        try:
            _keep_apart(process.pid)
            while not Connection(url, key="").is_healthy("/health", 60):
                time.sleep(0.1)
            with timed_server(url, "llama-server") as server:
                earlier = _requests_in(log.name)
                guidellm = pool.submit(_guidellm_latencies, url)
                while _requests_in(log.name) == earlier and not guidellm.done():
                    time.sleep(0.1)
                arrivals = [each.arrivals for each in server.run(work).completions]
            by_guidellm = guidellm.result()
        finally:
            process.kill()
    by_us = np.array([(each[0], np.diff(each).mean()) for each in arrivals]) * 1000
    met = []
    for column, name in enumerate(("First token", "Between tokens")):
        samples = (by_us[:, column], by_guidellm[:, column])
        interval = bootstrap(samples, _ratio_of_medians, method="percentile").confidence_interval
        print(
            f"{name}: {np.median(samples[0]):.1f} ms, and {np.median(samples[1]):.1f} ms by"
            f" GuideLLM. The ratio is {interval.low:.2f} to {interval.high:.2f}."
        )
        met.append(interval.low <= 1 <= interval.high)
    return at_least("Medians that agree within their noise", sum(met), len(met))


def _requests_in(log: str) -> int:
    return Path(log).read_bytes().count(b"total time")


def _keep_apart(server: int) -> None:
    """GuideLLM's processes would take the core that the server is on. This needs Linux."""
    if sys.platform == "linux":
        first, *others = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(server, {first})
        os.sched_setaffinity(0, others)


def _ratio_of_medians(one: NDArray[np.float64], other: NDArray[np.float64]) -> float:
    return float(np.median(one) / np.median(other))


def _guidellm_latencies(url: str) -> NDArray[np.float64]:
    """Return each request's milliseconds to its first token, and between its tokens."""
    with temporary_folder() as folder:
        settings = {
            "backend": f"openai_http,target={url},request_format=/v1/completions",
            "profile": f"poisson,rate={RATE}",
            "constraint": f"max_requests,count={REQUESTS_UNDER_LOAD}",
            "tokenizer": f"hf_auto,model={model_folder()}",
            "data": (
                f"synthetic_text,prompt_tokens={UNDER_LOAD.prompt},output_tokens={UNDER_LOAD.reply}"
            ),
            "output": f"json,path={folder / 'report.json'}",
        }
        flags = [f"--{name}=kind={value}" for name, value in settings.items()]
        command = ["guidellm", "run", "--disable-console", *flags]
        env = os.environ | {"GUIDELLM__MAX_WORKER_PROCESSES": "1"}
        began = time.monotonic()
        subprocess.run(command, cwd=folder, env=env, check=True)
        if time.monotonic() - began < REQUESTS_UNDER_LOAD / RATE / 2:
            sys.exit("GuideLLM did not keep to its rate, which sometimes happens. Run this again.")
        (benchmark,) = json.loads((folder / "report.json").read_bytes())["benchmarks"]
    requests = benchmark["requests"]["successful"]
    return np.array(
        [(each["time_to_first_token_ms"], each["inter_token_latency_ms"]) for each in requests]
    )


def _processor_seconds(runtime: LoadedRuntime) -> float:
    """Those of the worker and of the referee."""
    own = resource.getrusage(resource.RUSAGE_SELF)
    return runtime.worker.tree.cpu_seconds() + own.ru_utime + own.ru_stime


def main() -> bool:
    measurements = {"pace": pace, "overhead": overhead, "load": load}
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=measurements)
    return measurements[parser.parse_args().name]()


if __name__ == "__main__":
    sys.exit(not main())
