"""What the checks of `referee compare` find, and how long they take.

    python -m benchmarks.checks plants FILE... [--jobs N] [--only NAME...] [--seed N] [--device D]
    python -m benchmarks.checks architectures [--jobs N] [--only TYPE...] [--keep DIR]
    python -m benchmarks.checks time

plants: edits to a copy of the installed mlx-lm, from files such as those in benchmarks/plants/.
architectures: each of the installed mlx-lm's architectures against itself, as a miniature.
time: four miniatures and a real model, with two copies of mlx-lm as the sides.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from queue import SimpleQueue
from textwrap import indent
from time import monotonic
from typing import Literal, TypeVar

import msgspec

from benchmarks.bench import REFEREE, at_least, at_most
from mlx_referee.compare.checks import names
from mlx_referee.formats.comparison import FILE_NAME

MLX_LM = Path(str(distribution("mlx-lm").locate_file("mlx_lm")))
CORES_PER_JOB = 2
LINES_OF_TROUBLE = 12
MINIATURES_WANTED = 100
SECONDS_ALLOWED = {
    "mini:llama": 30,
    "mini:qwen3_moe": 30,
    "mini:gemma3_text": 30,
    "mini:qwen3_5": 30,
    "HuggingFaceTB/SmolLM2-135M-Instruct": 90,
}
STATUSES = {0: "passed", 1: "failed"}
NO_MINIATURE = 2
OF_THE_MODEL = [name for name in names.CHECKS if name not in names.OF_THE_ENGINE]

Item = TypeVar("Item")


class Edit(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Replaces `old` by `new`, or appends code. The file's path starts in mlx_lm/."""

    file: str
    old: str | None = None
    new: str | None = None
    append: str | None = None

    def __post_init__(self) -> None:
        replaces = self.append is None
        if (self.old is not None) != replaces or (self.new is not None) != replaces:
            raise ValueError("give either `old` and `new`, or `append`")

    def applied_to(self, source: str) -> str:
        if self.old is None or self.new is None:
            return f"{source}\n\n{self.append}"
        if (count := source.count(self.old)) != 1:
            raise ValueError(f"{self.old!r} occurs {count} times in {self.file}, and not once")
        return source.replace(self.old, self.new)


class Plant(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    what: str
    model: str
    edits: tuple[Edit, ...] = msgspec.field(name="edit")


class PlantFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`target` is the share of the plants that must end as expected."""

    expect: Literal["passed", "failed"]
    target: float
    plants: tuple[Plant, ...] = msgspec.field(name="plant")


class ReportedFinding(msgspec.Struct, frozen=True):
    check: str
    verdict: str


class ReportedModel(msgspec.Struct, frozen=True):
    findings: tuple[ReportedFinding, ...]


class Report(msgspec.Struct, frozen=True):
    """The part of compare.json that is shown."""

    models: tuple[ReportedModel, ...]


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    output: str
    seconds: float
    report: Report | None

    @property
    def status(self) -> str:
        # A traceback also exits with 1, and must not count as a fault that was caught.
        if self.report is None:
            return "trouble"
        return STATUSES.get(self.exit_code, "trouble")

    def row(self, name: str, label: str) -> str:
        notable = [
            f"{finding.check} ({finding.verdict})"
            for model in (self.report.models if self.report else ())
            for finding in model.findings
            if finding.verdict not in ("passed", "skipped")
        ]
        row = f"{name} | {label} | {self.seconds:.0f} s | {', '.join(notable) or '-'}"
        if self.status != "trouble":
            return row
        end = [*self.output.splitlines()[-LINES_OF_TROUBLE:], f"Exit code {self.exit_code}"]
        return row + "\n" + indent("\n".join(end), "    ")


@dataclass(frozen=True)
class Slot:
    """Where one job runs. No `cores` means that the system cannot hold it to any."""

    cores: tuple[int, ...]
    lock: Path

    def compare(self, out: Path, *arguments: str) -> Outcome:
        command = [REFEREE, "compare", *arguments, "--no-timing", "--out", str(out)]
        if self.cores:
            command = ["taskset", "--cpu-list", ",".join(map(str, self.cores)), *command]
        report_file = out / FILE_NAME
        report_file.unlink(missing_ok=True)
        began = monotonic()
        finished = subprocess.run(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env={**os.environ, "MLX_REFEREE_LOCK": str(self.lock)},
        )
        seconds = monotonic() - began
        report = None
        if report_file.exists():
            report = msgspec.json.decode(report_file.read_bytes(), type=Report)
        return Outcome(
            exit_code=finished.returncode, output=finished.stdout, seconds=seconds, report=report
        )


def cores_for(job: int) -> tuple[int, ...]:
    """Give each job cores of its own, for as long as there are any."""
    if sys.platform != "linux":
        return ()
    cores = sorted(os.sched_getaffinity(0))
    places = range(job * CORES_PER_JOB, (job + 1) * CORES_PER_JOB)
    return tuple(sorted({cores[place % len(cores)] for place in places}))


def run_all(
    run: Callable[[Slot, Item], Outcome], items: Sequence[Item], jobs: int
) -> Iterator[tuple[Item, Outcome]]:
    """Yield each item with its outcome, as soon as it has one."""
    free: SimpleQueue[Slot] = SimpleQueue()

    def run_one(item: Item) -> tuple[Item, Outcome]:
        slot = free.get()
        try:
            return item, run(slot, item)
        finally:
            free.put(slot)

    with tempfile.TemporaryDirectory() as locks:
        for job in range(jobs):
            free.put(Slot(cores=cores_for(job), lock=Path(locks, f"{job}.lock")))
        pool = ThreadPoolExecutor(jobs)
        try:
            for future in as_completed([pool.submit(run_one, item) for item in items]):
                yield future.result()
        finally:
            pool.shutdown(cancel_futures=True)


def edited_files(edits: Sequence[Edit]) -> dict[str, str]:
    sources = {edit.file: (MLX_LM / edit.file).read_text() for edit in edits}
    for edit in edits:
        sources[edit.file] = edit.applied_to(sources[edit.file])
    return sources


def make_side(folder: Path, edits: Sequence[Edit] = ()) -> str:
    shutil.copytree(MLX_LM, folder / "mlx_lm", ignore=shutil.ignore_patterns("__pycache__"))
    for file, source in edited_files(edits).items():
        (folder / "mlx_lm" / file).write_text(source)
    return str(folder)


def compare_copies(slot: Slot, model: str, edits: Sequence[Edit] = (), *flags: str) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        base = make_side(Path(folder, "base"))
        head = make_side(Path(folder, "head"), edits)
        return slot.compare(Path(folder, "out"), base, head, "--model", model, *flags)


def read_plants(path: Path) -> PlantFile:
    """Refuse a plant that does not apply or parse, since it would count as caught."""
    try:
        plant_file = msgspec.toml.decode(path.read_bytes(), type=PlantFile)
    except (OSError, msgspec.DecodeError) as error:
        sys.exit(f"{path}: {error}")
    for plant in plant_file.plants:
        try:
            for file, source in edited_files(plant.edits).items():
                compile(source, file, "exec")
        except (OSError, SyntaxError, ValueError) as error:
            sys.exit(f"{path}: {plant.name}: {error}")
    return plant_file


def require_known(wanted: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [name for name in wanted if name not in known]:
        sys.exit(f"--only: there is no {', '.join(unknown)}")


def try_plants(path: Path, plant_file: PlantFile, options: Namespace) -> bool:
    chosen = [each for each in plant_file.plants if not options.only or each.name in options.only]
    if not chosen:
        return True
    flags = ["--seed", str(options.seed)]
    if options.device:
        flags += ["--device", options.device]

    def try_one(slot: Slot, plant: Plant) -> Outcome:
        return compare_copies(slot, plant.model, plant.edits, *flags)

    labels = {"passed": "passed", "failed": "FALSE ALARM"}
    if plant_file.expect == "failed":
        labels = {"passed": "MISSED", "failed": "caught"}
    as_expected = 0
    for plant, outcome in run_all(try_one, chosen, options.jobs):
        label = labels.get(outcome.status, "TROUBLE")
        print(outcome.row(f"{plant.name} | {plant.model}", label), flush=True)
        as_expected += outcome.status == plant_file.expect
    title = f"{path.name}, {as_expected} of {len(chosen)} {labels[plant_file.expect]}"
    return at_least(title, as_expected / len(chosen), plant_file.target)


def plants(options: Namespace) -> bool:
    files = {path: read_plants(path) for path in options.files}
    require_known(options.only, [plant.name for each in files.values() for plant in each.plants])
    met = [try_plants(path, plant_file, options) for path, plant_file in files.items()]
    return all(met)


def check_miniature(slot: Slot, model_type: str, keep: Path | None) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        out = (keep or Path(folder)) / model_type
        return slot.compare(out, "--model", f"mini:{model_type}", "--check", *OF_THE_MODEL)


def architectures(options: Namespace) -> bool:
    # Only this measurement needs the code that runs in a worker.
    from mlx_referee.worker import miniatures

    known = list(miniatures.architectures("mlx-lm"))
    require_known(options.only, known)
    chosen = options.only or known
    check = partial(check_miniature, keep=options.keep)
    counts: Counter[str] = Counter()
    for model_type, outcome in run_all(check, chosen, options.jobs):
        label = "no miniature" if outcome.exit_code == NO_MINIATURE else outcome.status
        print(outcome.row(model_type, label), flush=True)
        counts[label] += 1
    print(f"Of {len(chosen)}:", ", ".join(f"{count} {label}" for label, count in counts.items()))
    target = len(chosen) if options.only else MINIATURES_WANTED
    return at_least("Architectures with a miniature", counts["passed"] + counts["failed"], target)


def durations(_: Namespace) -> bool:
    outcomes = {}
    for model, outcome in run_all(compare_copies, list(SECONDS_ALLOWED), jobs=1):
        print(outcome.row(model, outcome.status), flush=True)
        outcomes[model] = outcome
    in_time = [
        at_most(f"Seconds for {model}", outcome.seconds, SECONDS_ALLOWED[model])
        for model, outcome in outcomes.items()
    ]
    passed = sum(outcome.status == "passed" for outcome in outcomes.values())
    return at_least("Comparisons that passed", passed, len(outcomes)) and all(in_time)


def main(arguments: Sequence[str]) -> bool:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="name", required=True)
    many = ArgumentParser(add_help=False)
    many.add_argument("--jobs", type=int, default=1)
    many.add_argument("--only", nargs="+", default=[])

    for_plants = commands.add_parser("plants", parents=[many])
    for_plants.add_argument("files", nargs="+", type=Path)
    for_plants.add_argument("--seed", type=int, default=0)
    for_plants.add_argument("--device", choices=("cpu", "gpu"))
    commands.add_parser("architectures", parents=[many]).add_argument("--keep", type=Path)
    commands.add_parser("time")

    options = parser.parse_args(arguments)
    measurements = {"plants": plants, "architectures": architectures, "time": durations}
    return measurements[options.name](options)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
