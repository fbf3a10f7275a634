"""Whether our figures for a server are the server's own, and what our client costs.

pace: our tokens a second for llama-server, beside those in its log.
overhead: the time for a token at 64 streams, from a stand-in with no model.
"""

import re
import resource
import subprocess
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from benchmarks.bench import ROOT, at_least, at_most
from benchmarks.server_rig import gguf, llama_server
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

REQUESTS = 5
STREAMS = 64
STREAMED_TOKENS = 200
STEP_SECONDS = 0.02


class TimedServer:
    """Is driven just as a side of a comparison is."""

    def __init__(self, bench: Bench, runtime: LoadedRuntime) -> None:
        self.runtime = runtime
        self._driver = OwnLoop(vocabulary_of(bench))
        self._drawer = RequestDrawer.of(bench, Corpus.of(read_material(PROMPTS)))

    def run(self, work: workloads.ScenarioWork) -> TurnResult:
        return run_alone(self._driver, self.runtime, self._drawer.go(work))[0]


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
    command = [sys.executable, script, "--port", str(port), "--step-seconds", str(STEP_SECONDS)]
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


def _processor_seconds(runtime: LoadedRuntime) -> float:
    """Those of the worker and of the referee."""
    own = resource.getrusage(resource.RUSAGE_SELF)
    return runtime.worker.tree.cpu_seconds() + own.ru_utime + own.ru_stime


def main() -> bool:
    measurements = {"pace": pace, "overhead": overhead}
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=measurements)
    return measurements[parser.parse_args().name]()


if __name__ == "__main__":
    sys.exit(not main())
