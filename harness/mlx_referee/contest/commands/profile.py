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
from mlx_referee.formats.golden import Case
from mlx_referee.formats.score import Row
from mlx_referee.measure.runtime import LoadedRuntime, Span, load_runtime, turns_of
from mlx_referee.measure.sessions import warm_up_turns
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import PACKAGE
from mlx_referee.storage.cache import temporary_folder
from mlx_referee.storage.files import check_writable_file, write_atomically

TIMED_STEPS, SHOWN_FUNCTIONS = 16, 6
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
    with prepared_submission(options, progress) as (context, candidate):
        progress.stage("Profiling the submission")
        with load_runtime(replace(context, shows_output=True), candidate) as runtime:
            runtime.take_turns(warm_up_turns(context, case))
            parts, traces = _measure(runtime, case, context.chunk_tokens)
    write_atomically(out, json.dumps({"traceEvents": _events(traces)}).encode())
    rows = []
    for phase, seconds in parts.items():
        typical = {part: median(each) for part, each in seconds.items()}
        shares = ", ".join(f"{part} {1e3 * value:.3g}" for part, value in typical.items())
        rows.append(Row(phase, f"{1e3 * sum(typical.values()):.3g} ms: {shares}"))
        own = self_seconds(traces[phase])
        rows += [
            Row(f"  {seconds / own.total():.0%}", name)
            for name, seconds in own.most_common(SHOWN_FUNCTIONS)
        ]
    return [*rows, Row("Trace", f"{out}, which Perfetto and speedscope open")]


def _measure(
    runtime: LoadedRuntime, case: Case, chunk_tokens: int
) -> tuple[dict[str, dict[str, list[float]]], dict[str, list[Span]]]:
    """Go through the case twice. Tracing slows a step, so the times are from the other pass."""
    parts: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    traces = {}
    turns = turns_of(case.prompt_tokens, case.fed_tokens[:TIMED_STEPS], chunk_tokens)
    for trace in (False, True):
        for turn in turns[: sum(turn.prefill for turn in turns) + 1] if trace else turns:
            phase, began = "Prefill chunk" if turn.prefill else "Decode step", monotonic()
            spans = runtime.profile(turn, trace)
            if trace:
                traces[phase] = spans
                continue
            for name, start, end in spans:
                parts[phase][name].append(end - start)
            parts[phase]["messages"].append(monotonic() - began - (spans[-1][2] - spans[0][1]))
    return parts, traces


def self_seconds(spans: Sequence[Span]) -> Counter[str]:
    """Total each function's time, less that of the functions it called. Spans end in order."""
    own: dict[str, float] = defaultdict(float)
    finished: list[Span] = []
    for name, start, end in spans:
        own[name] += end - start
        while finished and finished[-1][1] >= start:
            _, inner_start, inner_end = finished.pop()
            own[name] -= inner_end - inner_start
        finished.append((name, start, end))
    return Counter(own)


def _events(traces: Mapping[str, Sequence[Span]]) -> list[dict[str, object]]:
    """Return the spans in the Trace Event Format, under one outer span for each phase."""
    events: list[dict[str, object]] = []
    for thread, (phase, spans) in enumerate(traces.items(), start=1):
        origin = min(start for _, start, _ in spans)
        for name, start, end in [(phase, origin, spans[-1][2]), *spans]:
            times = {"ts": 1e6 * (start - origin), "dur": 1e6 * (end - start)}
            events.append({"name": name, "ph": "X", "pid": 1, "tid": thread, **times})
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
