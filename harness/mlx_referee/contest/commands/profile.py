"""`referee profile`: where a runtime's time goes, or any command, in a worker's environment."""

import json
import os
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlx_referee.contest.commands.check import prepared_submission
from mlx_referee.contest.data import read_public_data
from mlx_referee.contest.jobs.options import RunOptions
from mlx_referee.contest.tracks import timed_track
from mlx_referee.contest.tracks.runtimes.profile import ProfiledWork
from mlx_referee.formats.challenge import read_challenge_to_run
from mlx_referee.formats.score import Row
from mlx_referee.progress import Progress
from mlx_referee.protocol import Span
from mlx_referee.storage.bundled import PACKAGE
from mlx_referee.storage.cache import temporary_folder
from mlx_referee.storage.files import check_writable_file, new_or_ours, write_atomically

SHOWN_FUNCTIONS = 6
TRACE_START = '{"traceEvents": [{"name": "'
_SITE = """import sys
from mlx_referee.worker.backend import StartMlxOnImport
sys.meta_path.insert(0, StartMlxOnImport({device!r}))
"""
_SETUP = """from pathlib import Path
from mlx_referee import Context
weights = Path({weights!r})
context = Context({memory}, {max_tokens}, {chunk_tokens}, Path({scratch!r}))
"""


def profile(options: RunOptions, out: Path | None, progress: Progress) -> list[Row]:
    """Say where the time goes in each phase or scenario, and write a trace of them."""
    challenge = read_challenge_to_run(options.challenge)
    track = timed_track(challenge, "profile")
    public = read_public_data(challenge, options.challenge).golden
    if out is None:
        sign = TRACE_START + track.first_profiled
        out = new_or_ours(options.challenge / "profile.json", sign, "--out")
    check_writable_file(out, "--out")
    with prepared_submission(options, progress) as (context, candidate):
        profiled = track.profile(replace(context, shows_output=True), candidate, public)
    write_atomically(out, json.dumps({"traceEvents": _events(profiled)}).encode())
    rows = []
    for work in profiled:
        rows.append(Row(work.name, work.times))
        own = self_seconds(work.spans)
        for name, seconds in own.most_common(SHOWN_FUNCTIONS):
            rows.append(Row(f"  {seconds / own.total():.0%}", name))
    return [*rows, Row("Trace", f"{out}, which Perfetto and speedscope open")]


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


def _events(profiled: Sequence[ProfiledWork]) -> list[dict[str, object]]:
    """Return the spans in the Trace Event Format, each piece of work under one outer span."""
    events: list[dict[str, object]] = []
    for thread, work in enumerate(profiled, start=1):
        spans = work.spans
        origin = min(span.began for span in spans)
        for span in [Span(work.name, origin, spans[-1].ended), *spans]:
            times = {"ts": 1e6 * (span.began - origin), "dur": 1e6 * (span.ended - span.began)}
            events.append({"name": span.name, "ph": "X", "pid": 1, "tid": thread, **times})
    return events


def run_command(options: RunOptions, command: str, progress: Progress) -> int:
    """Run the user's own shell command with a worker's BLAS, threads, device and packages."""
    timed_track(read_challenge_to_run(options.challenge), "profile")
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
