"""What validation costs: for a usual run, at ten times the size, for an artifact made to hurt, and
with each track's largest bundle.

Name a public folder, or it first makes one with a default preview of the dense example.
"""

import csv
import os
import random
import shutil
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from time import monotonic

from msgspec.structs import replace

from benchmarks.bench import DENSE, REFEREE, at_least, at_most
from benchmarks.footprint import seconds_of
from mlx_referee.contest.jobs.folder import RunFolder
from mlx_referee.contest.validation.validate import private_material, validate
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, PUBLIC_QUESTIONS, PUBLIC_TEXTS
from mlx_referee.formats.conversations import Conversation, DraftGolden
from mlx_referee.formats.corpus import Corpus
from mlx_referee.formats.documents import document_digest, encode, read_document, write_document
from mlx_referee.formats.golden import read_golden
from mlx_referee.formats.private import AnyBundle, Bundle, CorpusBundle, DraftBundle
from mlx_referee.formats.public import read_records
from mlx_referee.formats.question_files import read_questions
from mlx_referee.formats.questions import QuestionSet
from mlx_referee.isolation.members import peak_bytes

STARTS = 25
USUAL_SESSIONS, USUAL_QUESTIONS = 8, 200
LINEAR = 12
"""Ten times the size may cost this much more, which leaves room for noise."""
WORDS = (DENSE / PUBLIC_TEXTS / "estuary.txt").read_text().split()


def usual(public: Path) -> bool:
    commands = (
        [REFEREE, "validate", str(public)],
        [sys.executable, "-c", "import numpy, jsonschema"],
    )
    times = [[seconds_of(*command) for command in commands] for _ in range(STARTS)]
    ours, imports = (median(column) for column in zip(*times, strict=True))
    print(f"validate {ours * 1e3:.0f} ms, importing numpy and jsonschema {imports * 1e3:.0f} ms")
    return at_most("a usual validation over those imports", ours / imports, 2)


def enlarged(public: Path, root: Path, scale: int) -> Callable[[], None]:
    """The work that grows with a run: reading its questions, deciding, validating and scanning."""
    records, run = read_records(public), RunFolder(root)
    setup, count = records.setup, USUAL_SESSIONS * scale
    assert setup.digests is not None
    plan = replace(setup.challenge.plan(setup.mode), sessions=count)
    challenge = replace(setup.challenge, **{setup.mode: plan})
    digests = replace(setup.digests, challenge=document_digest(challenge))
    sessions = [replace(records.sessions[n % 2], index=n, digests=digests) for n in range(count)]
    jobs = [record for record in records.jobs.values() if record and record is not setup]

    draw = random.Random(0)
    golden, shipped = (
        read_golden(DENSE / PUBLIC_GOLDEN),
        read_document(QuestionSet, DENSE / PUBLIC_QUESTIONS),
    )
    texts = [" ".join(draw.choices(WORDS, k=80)) for _ in range(USUAL_QUESTIONS * scale)]
    questions = [
        replace(shipped.cases[0], prompt=text, prompt_tokens=tokens(draw, 150)) for text in texts
    ]
    pool = [replace(golden.cases[2], prompt_tokens=tokens(draw, 512)) for _ in range(8 * count)]
    bundle = Bundle(
        golden=replace(golden, cases=tuple(pool)),
        texts=(),
        questions=replace(shipped, cases=tuple(questions)),
    )
    write_document(root / "bundle.json", bundle)
    with (root / "questions.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), *((text, "x") for text in texts)])

    def work() -> None:
        run.reset()
        read_questions(root / "questions.csv")
        run.checkpoint(replace(setup, challenge=challenge, digests=digests), *jobs, *sessions)
        if faults := validate(run.public, private=str(root / "bundle.json")).faults:
            raise SystemExit(faults)

    return work


def cost(work: Callable[[], None]) -> tuple[float, float]:
    times = []
    for _ in range(3):
        started = monotonic()
        work()
        times.append(monotonic() - started)
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return median(times), peak / 1e6


def growth(public: Path, scratch: Path) -> bool:
    small, large = (cost(enlarged(public, scratch / f"x{scale}", scale)) for scale in (1, 10))
    print(
        f"usual {small[0]:.2f} s and {small[1]:.0f} MB;"
        f" tenfold {large[0]:.2f} s and {large[1]:.0f} MB"
    )
    names = ("time at ten times the size", "memory at ten times the size")
    return all([at_most(name, large[n] / small[n], LINEAR) for n, name in enumerate(names)])  # noqa: C419


def hostile(public: Path, scratch: Path) -> bool:
    met = []
    for name, content in (
        ("1 GB", b"[0," * 1_000_000),
        ("100,000 deep", b"[" * 100_000 + b"]" * 100_000),
    ):
        folder = Path(shutil.copytree(public, scratch / name))
        (folder / "score.json").write_bytes(content)
        if name == "1 GB":
            os.truncate(folder / "score.json", 10**9)
        started = monotonic()
        with subprocess.Popen([REFEREE, "validate", folder], stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        print(
            f"{name}: exit {os.waitstatus_to_exitcode(status)} after {monotonic() - started:.2f} s"
        )
        met += [
            os.waitstatus_to_exitcode(status) == 1,
            at_most(f"{name}, peak MB", usage.ru_maxrss / 1e3, 200),
        ]
    return all(met)


def prose(draw: random.Random, count: int) -> str:
    """One character is beyond 16 bits, so Python keeps the whole text at four bytes a character."""
    return " ".join([*draw.choices(WORDS, k=count), "\U0001f426"])


def tokens(draw: random.Random, count: int) -> tuple[int, ...]:
    return tuple(draw.choices(range(49152), k=count))


def speed_bundle(count: int) -> AnyBundle:
    draw, golden = random.Random(0), read_golden(DENSE / PUBLIC_GOLDEN)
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
    bundle = make(int(0.995 * Bundle.MAX_BYTES / (len(encode(make(40))) / 40)))
    path.write_bytes(encode(bundle))
    path.with_suffix(".txt").write_text(bundle.texts[-1][-100:], "utf-8")


def scan_for(bundle: Path, public: Path) -> tuple[float, int, bool]:
    """Return the seconds and the peak memory of reading, indexing and scanning, all told."""
    started = monotonic()
    _, scan = private_material(str(bundle), None, "")
    clean = not any(scan(path.read_bytes()) for path in public.iterdir())
    right = clean and bool(scan(bundle.with_suffix(".txt").read_bytes()))
    return monotonic() - started, peak_bytes(os.getpid()), right


def largest_bundles(public: Path, scratch: Path) -> bool:
    met, path = [], scratch / "largest.json"
    for make in (speed_bundle, generate_bundle, draft_bundle):
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
            fresh.submit(write_largest, make, path).result()
            seconds, peak, right = fresh.submit(scan_for, path, public).result()
        size = path.stat().st_size
        print(f"{make.__name__} of {size / 1e6:.0f} MB: {seconds:.1f} s and {peak / 1e6:.0f} MB")
        met += [
            at_most("the process's peak memory over the bundle's size", peak / size, 10),
            at_least("only the planted leak is found", right, 1),
        ]
    return all(met)


def main() -> bool:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        public = Path(sys.argv[1]) if sys.argv[1:] else scratch / "public"
        if not sys.argv[1:]:
            subprocess.run([REFEREE, "run", DENSE, "--out", public], check=True)
        parts = (hostile, growth, largest_bundles)
        return all([usual(public), *(part(public, scratch) for part in parts)])


if __name__ == "__main__":
    sys.exit(not main())
