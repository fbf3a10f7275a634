"""Runs `referee compare`, and makes small libraries and records for it."""

import json
import textwrap
import zipfile

import jsonschema
from msgspec.structs import replace

from mlx_referee.compare.conclusion import conclude
from mlx_referee.compare.validate import validate_comparison
from mlx_referee.formats.comparison import Check, ComparedSide, Comparison, ModelRecord, Planned
from mlx_referee.formats.faults import load_schema
from mlx_referee.formats.timings import Counters, FirstRequests, ScenarioRun, Session, WorkerRun
from mlx_referee.formats.types import SIDES
from support.challenges import referee

COMMIT = "b" * 40
LIBRARY = """
import numpy as np

__version__ = "1.0"

def logits(tokens):
    return np.random.default_rng(tokens[-1]).normal(size=512).astype(np.float32) * 3
"""
DRIFTS = "logits = lambda tokens, sound=logits: sound(tokens) * 1.01"
RUNTIME = """
import bigram

class Runtime:
    def begin(self, tokens):
        return bigram.logits(tokens)

    step = begin

def load(weights, context):
    return Runtime()
"""
PROJECT = """
[project]
name = "bigram"
version = "1.0"

[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""
BACKEND = """
import os, zipfile

def build_wheel(folder, config_settings=None, metadata_directory=None):
    name, info = "bigram-1.0-py3-none-any.whl", "bigram-1.0.dist-info"
    with zipfile.ZipFile(os.path.join(folder, name), "w") as wheel:
        wheel.write("bigram.py")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\\nName: bigram\\nVersion: 1.0\\n" + NEEDS)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr(f"{info}/RECORD", "bigram.py,,\\n")
    return name
"""


def _requires_dist(needs):
    return "".join(f"Requires-Dist: {need}\n" for need in needs)


def write_project(folder, more="", needs=()):
    """Have pip build the folder's bigram.py, with no download. `more` runs as the build starts."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "pyproject.toml").write_text(PROJECT)
    requires = _requires_dist(needs)
    (folder / "backend.py").write_text(f"NEEDS = {requires!r}{BACKEND}{textwrap.dedent(more)}")
    return folder


def write_wheel(folder, name, code="", needs=()):
    """Return the requirement that names it by its address."""
    path = folder / f"{name}-1.0-py3-none-any.whl"
    requires = _requires_dist(needs)
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", code)
        info = f"{name}-1.0.dist-info"
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n{requires}"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    return f"{name} @ {path.as_uri()}"


def write_library(folder, more=""):
    """A model that looks only at the last token. It starts at once, since it needs no MLX."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "bigram.py").write_text(LIBRARY + textwrap.dedent(more))
    return folder


def write_engine(folder, more=""):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "runtime.py").write_text(RUNTIME + textwrap.dedent(more))
    return folder


def compare(base, head, *flags, out, expect, **options):
    """Two sessions give so wide an interval that a busy machine cannot change the verdict."""
    usual = ("--quick", "--sessions", 2, "--max-slowdown", 1e6, "--device", "cpu", "--out", out)
    result = referee("compare", base, head, *usual, *flags, expect=expect, **options)
    if expect != 2:
        content = (out / "compare.json").read_bytes()
        result.report = json.loads(content)
        jsonschema.Draft202012Validator(load_schema("compare")).validate(result.report)
        assert validate_comparison(content)[1] is not None
        result.checks = {
            check["name"]: check["outcome"]
            for model in result.report["models"]
            for check in model["checks"]
        }
        findings = [each for model in result.report["models"] for each in model["findings"]]
        result.verdicts = {}
        for finding in findings:  # a check's gravest comes first
            result.verdicts.setdefault(finding["check"], finding["verdict"])
        result.rows = {row["scenario"]: row for row in result.report["results"]}
    return result


def model_record(speedups, model="owner/model", failed=(), sweep=(), alternates=False, **fields):
    """`speedups` has each scenario's speedup in each session. `fields` are the record's."""

    def run(name, seconds):
        return ScenarioRun(
            name=name,
            requests=1,
            output_tokens=10,
            seconds=float(seconds),
            first_token_seconds=float(seconds) / 4,
            between_tokens_p50_seconds=0.05,
            between_tokens_p99_seconds=0.1,
            peak_ram_gb=1.0,
        )

    def side(scenarios):
        times = {"load_seconds": 1.0, "warm_up_seconds": 1.0}
        return WorkerRun(
            peak_ram_gb=1.0, counters=Counters(), requests=(), scenarios=tuple(scenarios), **times
        )

    names = sorted(speedups)
    return ModelRecord(
        model=model,
        scenarios=tuple(
            Planned(name=name, shape="", sweep_tokens=dict(sweep).get(name), skipped=None)
            for name in speedups
        ),
        sessions=tuple(
            Session(
                first=SIDES[index % 2] if alternates else "baseline",
                schedule="interleaved",
                baseline=side(run(name, 1) for name in names),
                candidate=side(run(name, 1 / speedups[name][index]) for name in names),
            )
            for index in range(len(speedups[names[0]]))
        ),
        checks=tuple(
            Check(name=name, outcome="failed" if name in failed else "passed")
            for name in ("sampler", *names, "overall")
        ),
        **fields,
    )


def with_costs(record, **ratios):
    """Multiply HEAD's `load_seconds`, `first_request` or `peak_ram_gb`, each by a list of ratios."""

    def changed(index, session):
        paid = {name: float(each[index]) for name, each in ratios.items()}
        if seconds := paid.pop("first_request", None):
            first = FirstRequests(baseline_seconds=1.0, candidate_seconds=seconds)
            session = replace(session, first_requests=first)
        return replace(session, candidate=replace(session.candidate, **paid))

    return replace(record, sessions=tuple(changed(*each) for each in enumerate(record.sessions)))


def comparison_of(*models, **fields):
    usual = {
        "created": "2026-01-01T00:00:00Z",
        "base": ComparedSide(given="main", commit="a" * 40, engine="mlx-lm"),
        "head": ComparedSide(given="HEAD", commit=COMMIT, engine="mlx-lm"),
        "max_slowdown": 0.01,
        "quick": False,
    }
    return conclude(Comparison(models=models, **usual | fields))
