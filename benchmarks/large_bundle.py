"""The memory that the leak scan takes with each track's largest bundle.

Name a public folder for it to scan, or it first makes one with a quick run of the dense example.
"""

import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks.bench import DENSE, REFEREE, at_least, at_most
from mlx_referee.contest.validation.validate import private_material
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, PUBLIC_TEXTS
from mlx_referee.formats.conversations import Conversation, DraftGolden
from mlx_referee.formats.corpus import Corpus
from mlx_referee.formats.documents import encode
from mlx_referee.formats.golden import read_golden
from mlx_referee.formats.private import AnyBundle, Bundle, CorpusBundle, DraftBundle
from mlx_referee.isolation.members import peak_bytes

WORDS = (DENSE / PUBLIC_TEXTS / "estuary.txt").read_text().split()
SAMPLE_CASES = 40


def prose(draw: random.Random, count: int) -> str:
    """One character is beyond 16 bits, so Python keeps the whole text at four bytes a character."""
    return " ".join([*draw.choices(WORDS, k=count), "\U0001f426"])


def tokens(draw: random.Random, count: int) -> tuple[int, ...]:
    return tuple(draw.choices(range(49152), k=count))


def speed_bundle(count: int) -> AnyBundle:
    draw = random.Random(0)
    golden = read_golden(DENSE / PUBLIC_GOLDEN)
    cases = [replace(golden.cases[0], prompt_tokens=tokens(draw, 512)) for _ in range(count)]
    texts = tuple(prose(draw, 600) for _ in cases)
    return Bundle(golden=replace(golden, cases=tuple(cases)), texts=texts, questions=None)


def generate_bundle(count: int) -> AnyBundle:
    draw = random.Random(0)
    texts = tuple(prose(draw, 200_000) for _ in range(count))
    return CorpusBundle(corpus=Corpus(texts=texts, conversations=()), questions=None)


def draft_bundle(count: int) -> AnyBundle:
    draw = random.Random(0)
    cases = tuple(
        Conversation(
            name=f"c{n}", prompt_tokens=tokens(draw, 1024), continuation_tokens=tokens(draw, 1024)
        )
        for n in range(count)
    )
    golden = DraftGolden(model_sha256="0" * 64, device="cpu", cases=cases)
    return DraftBundle(golden=golden, texts=tuple(prose(draw, 750) for _ in range(2 * count)))


def write_largest(make: Callable[[int], AnyBundle], path: Path) -> None:
    """Write a bundle within about 1% of the limit, with a passage of its last text beside it."""
    case_bytes = len(encode(make(SAMPLE_CASES))) / SAMPLE_CASES
    bundle = make(int(0.995 * Bundle.MAX_BYTES / case_bytes))
    path.write_bytes(encode(bundle))
    path.with_suffix(".txt").write_text(bundle.texts[-1][-100:], "utf-8")


class LeakScanCost(NamedTuple):
    """Of reading, indexing and scanning, all told."""

    seconds: float
    peak_bytes: int
    found_only_the_leak: bool


def scan_for(bundle: Path, public: Path) -> LeakScanCost:
    began = monotonic()
    _, scan = private_material(str(bundle), None, "")
    false_alarm = any(scan(path.read_bytes()) for path in public.iterdir())
    found = bool(scan(bundle.with_suffix(".txt").read_bytes()))
    return LeakScanCost(
        seconds=monotonic() - began,
        peak_bytes=peak_bytes(os.getpid()),
        found_only_the_leak=found and not false_alarm,
    )


def measure(make: Callable[[int], AnyBundle], path: Path, public: Path) -> bool:
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        fresh.submit(write_largest, make, path).result()
        cost = fresh.submit(scan_for, path, public).result()
    size = path.stat().st_size
    print(
        f"{make.__name__} of {size / 1e6:.0f} MB:"
        f" {cost.seconds:.1f} s and {cost.peak_bytes / 1e6:.0f} MB"
    )
    met = [
        at_most("the process's peak memory over the bundle's size", cost.peak_bytes / size, 10),
        at_least("only the planted leak is found", cost.found_only_the_leak, 1),
    ]
    return all(met)


def main() -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        if len(sys.argv) > 1:
            public = Path(sys.argv[1])
        else:
            public = Path(scratch, "public")
            subprocess.run([REFEREE, "run", DENSE, "--quick", "--out", public], check=True)
        path = Path(scratch, "largest.json")
        met = [
            measure(make, path, public) for make in (speed_bundle, generate_bundle, draft_bundle)
        ]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
