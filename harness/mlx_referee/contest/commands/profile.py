"""`referee profile`: where a step's time goes, or any command, in a worker's environment."""

import json
import os
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from time import monotonic

from mlx_referee.contest.commands.baseline import speed_challenge
from mlx_referee.contest.commands.check import prepared_submission
from mlx_referee.contest.jobs.options import RunOptions
from mlx_referee.formats.score import Row
from mlx_referee.measure.drivers.fed_tokens.feeder import TokenFeeder
from mlx_referee.measure.drivers.fed_tokens.requests import FedRequest, Step
from mlx_referee.measure.runtime import LoadedRuntime, load_runtime
from mlx_referee.progress import Progress
from mlx_referee.protocol import Span
from mlx_referee.storage.bundled import PACKAGE
from mlx_referee.storage.cache import temporary_folder
from mlx_referee.storage.files import check_writable_file, write_atomically

TIMED_STEPS = 16
SHOWN_FUNCTIONS = 6
MAX_SPANS = 1_000_000
TRACE_START = '{"traceEvents": [{"name": "Prefill chunk"'
_SITE = """import sys
from mlx_referee.worker.backend import StartMlxOnImport
sys.meta_path.insert(0, StartMlxOnImport({device!r}))
"""
_SETUP = """from pathlib import Path
from mlx_referee import Context
weights = Path({weights!r})
context = Context({memory}, {max_tokens}, {chunk_tokens}, Path({scratch!r}))
"""


def profile(options: RunOptions, out: Path, progress: Progress) -> list[Row]:
    """Time the parts of a prefill chunk and of a decode step, and write a trace of one of each."""
    _, golden = speed_challenge(options.challenge, "profile")
    check_writable_file(out, "--out")
    case = max(golden.cases, key=lambda case: len(case.steps))
    request = FedRequest(case.name, case.prompt_tokens, case.fed_tokens[:TIMED_STEPS])
    with prepared_submission(options, progress) as (context, candidate):
        progress.stage("Profiling the submission")
        steps = request.steps(context.chunk_tokens)
        with load_runtime(replace(context, shows_output=True), candidate) as runtime:
            TokenFeeder(runtime).feed(FedRequest.warm_up(case).steps(context.chunk_tokens))
            # Tracing slows a step, so the times are from a pass of their own.
            seconds_by_phase = _time_parts(runtime, steps)
            traces = _trace(runtime, steps)
    write_atomically(out, json.dumps({"traceEvents": _events(traces)}).encode())
    rows = []
    for phase, seconds_by_part in seconds_by_phase.items():
        typical = {part: median(seconds) for part, seconds in seconds_by_part.items()}
        shares = ", ".join(f"{part} {1e3 * seconds:.3g}" for part, seconds in typical.items())
        rows.append(Row(phase, f"{1e3 * sum(typical.values()):.3g} ms: {shares}"))
        own = self_seconds(traces[phase])
        for name, seconds in own.most_common(SHOWN_FUNCTIONS):
            rows.append(Row(f"  {seconds / own.total():.0%}", name))
    return [*rows, Row("Trace", f"{out}, which Perfetto and speedscope open")]


def _time_parts(runtime: LoadedRuntime, steps: Sequence[Step]) -> dict[str, dict[str, list[float]]]:
    """Return each step's seconds, by its phase and then by the part of the step."""
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for step in steps:
        began = monotonic()
        spans = _profile_step(runtime, step, trace=False)
        whole = monotonic() - began
        parts = seconds[_phase_of(step)]
        for span in spans:
            parts[span.name].append(span.ended - span.began)
        parts["messages"].append(whole - (spans[-1].ended - spans[0].began))
    return seconds


def _trace(runtime: LoadedRuntime, steps: Sequence[Step]) -> dict[str, list[Span]]:
    """Trace the last chunk, and the first decode step."""
    chunks = sum(step.prefill for step in steps)
    return {
        _phase_of(step): _profile_step(runtime, step, trace=True) for step in steps[: chunks + 1]
    }


def _phase_of(step: Step) -> str:
    return "Prefill chunk" if step.prefill else "Decode step"


def _profile_step(runtime: LoadedRuntime, step: Step, trace: bool) -> list[Span]:
    """Take a step, and return the worker's own account of where its time went."""
    spans: list[Span] = []
    runtime.clock.restart()
    with runtime.clock.on_clock() as deadline:
        runtime.worker.send("profile", deadline, **vars(step), trace=trace)
        while len(spans) < MAX_SPANS:
            more = runtime.worker.receive(list[Span], deadline)
            if not more:
                break
            spans += more
    return spans


def self_seconds(spans: Sequence[Span]) -> Counter[str]:
    """Total each function's time, less that of the functions it called. Spans end in order."""
    own: dict[str, float] = defaultdict(float)
    finished: list[Span] = []
    for span in spans:
        own[span.name] += span.ended - span.began
        while finished and finished[-1].began >= span.began:
            inner = finished.pop()
            own[span.name] -= inner.ended - inner.began
        finished.append(span)
    return Counter(own)


def _events(traces: Mapping[str, Sequence[Span]]) -> list[dict[str, object]]:
    """Return the spans in the Trace Event Format, under one outer span for each phase."""
    events: list[dict[str, object]] = []
    for thread, (phase, spans) in enumerate(traces.items(), start=1):
        origin = min(span.began for span in spans)
        for span in [Span(phase, origin, spans[-1].ended), *spans]:
            times = {"ts": 1e6 * (span.began - origin), "dur": 1e6 * (span.ended - span.began)}
            events.append({"name": span.name, "ph": "X", "pid": 1, "tid": thread, **times})
    return events


def run_command(options: RunOptions, command: str, progress: Progress) -> int:
    """Run the user's own shell command with a worker's BLAS, threads, device and packages."""
    speed_challenge(options.challenge, "profile")
    with prepared_submission(options, progress) as (context, candidate), temporary_folder() as own:
        launcher = context.launcher
        (own / "scratch").mkdir()
        (own / "sitecustomize.py").write_text(_SITE.format(device=launcher.settings.device))
        setup = _SETUP.format(
            weights=str(candidate.weights),
            memory=int(context.limits.memory_gb * 1e9),
            max_tokens=context.max_tokens,
            chunk_tokens=context.chunk_tokens,
            scratch=str(own / "scratch"),
        )
        (own / "referee_worker.py").write_text(setup)
        paths = [own, candidate.code, *launcher.packages, PACKAGE.parent]
        env = {
            **os.environ,
            **launcher.tuning,
            "PATH": f"{Path(sys.executable).parent}:{os.environ.get('PATH', os.defpath)}",
            "PYTHONPATH": ":".join(map(str, paths)),
        }
        progress.note("Running your command. It is not in the sandbox, and has no caps.")
        code = subprocess.run(command, shell=True, env=env).returncode
    return code if code >= 0 else 128 - code
