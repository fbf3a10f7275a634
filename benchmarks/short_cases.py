"""The dense example on shorter cases, for measurements that repeat a run many times."""

import dataclasses
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from benchmarks.bench import DENSE, dense_context
from benchmarks.ledger import FOLDER
from mlx_referee.contest.commands.baseline import variant
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.speed.golden import make_golden
from mlx_referee.contest.tracks.track import RecordingPlan
from mlx_referee.formats.challenge import PUBLIC_TEXTS, Plan
from mlx_referee.formats.documents import write_document
from mlx_referee.formats.golden import Golden, read_golden
from mlx_referee.formats.text import read_texts
from mlx_referee.measure.engine import Engine

PROMPT_TOKENS = 32
CHUNK_TOKENS = 16
PAIR = Plan(sessions=2, decode_tokens=40, prefills=6)
"""One session in which each side starts."""


@contextmanager
def short_context() -> Iterator[tuple[RunContext, Golden]]:
    with dense_context() as (full, _):
        workload = replace(
            full.challenge.workload, prompt_tokens=PROMPT_TOKENS, chunk_tokens=CHUNK_TOKENS
        )
        plans = dict.fromkeys(("official", "preview", "quick"), PAIR)
        challenge = replace(full.challenge, workload=workload, **plans)
        context = dataclasses.replace(full, challenge=challenge, chunk_tokens=CHUNK_TOKENS)
        path = FOLDER / "golden.json"
        if not path.exists():
            FOLDER.mkdir(exist_ok=True)
            recording = RecordingPlan(read_texts([DENSE / PUBLIC_TEXTS]), cases=2, min_prompts=2)
            write_document(path, make_golden(context, recording))
        yield context, read_golden(path)


@contextmanager
def altered(context: RunContext, addition: str = "") -> Iterator[Engine]:
    """Give the baseline as a candidate, with `addition` at the end of its runtime.py."""
    with tempfile.TemporaryDirectory() as folder:
        code = Path(folder, "code")
        shutil.copytree(context.baseline.code, code)
        with (code / "runtime.py").open("a") as runtime:
            runtime.write(addition)
        with variant(context, code) as engine:
            yield engine
