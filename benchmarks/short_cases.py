"""The dense example on shorter cases, for measurements that repeat a run many times."""

import dataclasses
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from benchmarks.bench import DENSE, dense_arena
from benchmarks.ledger import FOLDER
from mlx_referee.commands.baseline import variant
from mlx_referee.formats.challenge import PUBLIC_TEXTS, Plan
from mlx_referee.formats.corpus import read_texts
from mlx_referee.formats.documents import write_document
from mlx_referee.formats.golden import Golden, read_golden
from mlx_referee.tracks.speed.golden import make_golden
from mlx_referee.tracks.track import Arena, Contender, GoldenOrder

PROMPT_TOKENS, CHUNK_TOKENS = 32, 16
PAIR = Plan(sessions=2, decode_tokens=40, prefills=6)
"""One session in which each side starts."""


@contextmanager
def short_arena() -> Iterator[tuple[Arena, Golden]]:
    with dense_arena() as (full, _):
        lengths = replace(
            full.challenge.workload, prompt_tokens=PROMPT_TOKENS, chunk_tokens=CHUNK_TOKENS
        )
        plans = dict.fromkeys(("official", "preview", "quick"), PAIR)
        arena = dataclasses.replace(
            full, challenge=replace(full.challenge, workload=lengths, **plans)
        )
        if not (path := FOLDER / "golden.json").exists():
            order = GoldenOrder(read_texts([DENSE / PUBLIC_TEXTS]), cases=2, min_prompts=2)
            write_document(path, make_golden(arena, order))
        yield arena, read_golden(path)


@contextmanager
def altered(arena: Arena, addition: str = "") -> Iterator[Contender]:
    """The baseline as a candidate, with `addition` at the end of its runtime.py."""
    with tempfile.TemporaryDirectory() as folder:
        code = Path(shutil.copytree(arena.baseline.code, Path(folder, "code")))
        with (code / "runtime.py").open("a") as runtime:
            runtime.write(addition)
        with variant(arena, code) as contender:
            yield contender
