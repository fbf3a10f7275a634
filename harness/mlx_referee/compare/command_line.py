"""Writes the lines that repeat a comparison, or one of its checks. Pure."""

import shlex
from pathlib import Path

from msgspec import structs

from mlx_referee.compare.checks.names import CHECKS, DECODE, PLAIN_PASS
from mlx_referee.compare.conclusion import findings_that_are
from mlx_referee.compare.options import DEFAULT_ENGINE, CompareOptions
from mlx_referee.compare.side_options import as_words
from mlx_referee.formats.comparison import MAX_DETAIL, ModelRecord
from mlx_referee.formats.text import neutralise


def with_commands(record: ModelRecord, model: str, options: CompareOptions) -> ModelRecord:
    """Give each finding that shows a request the line that runs its check alone."""
    changed = {each.check for each in findings_that_are(record, "fixed", "changed")}
    changes = [check for check in (PLAIN_PASS, DECODE) if check in changed]
    findings = []
    for finding in record.findings:
        if finding.request and finding.check in CHECKS:
            checks = [finding.check]
            if finding.verdict == "already broken":  # a change of the model may be its excuse
                checks += [check for check in changes if check != finding.check]
            flags = ["--model", model, "--no-timing", "--check", *checks]
            if record.base_model:
                flags += ["--head-model", record.model]
            line = as_line([*_sides_and_engines(options), *flags])
            finding = structs.replace(finding, command=line)
        findings.append(finding)
    return structs.replace(record, findings=tuple(findings))


def as_line(words: list[str]) -> str:
    return neutralise(shlex.join(["referee", *words]))[:MAX_DETAIL]


def _sides_and_engines(options: CompareOptions) -> list[str]:
    words = ["compare", *(side for side in (options.base, options.head) if side is not None)]
    flags = {
        "--repo": None if options.repo == Path() else options.repo,
        "--engine": None if options.engine == DEFAULT_ENGINE else options.engine,
        "--head-engine": options.head_engine,
        "--reference": options.reference,
        "--device": None if options.device == "auto" else options.device,
        "--seed": options.work.seed,
    }
    for flag, value in flags.items():
        words += [] if value is None else [flag, str(value)]
    words += [f"--base-option={word}" for word in as_words(options.base_options)]
    words += [f"--head-option={word}" for word in as_words(options.head_options)]
    return words + (["--trust-remote-code"] if options.trust_remote_code else [])
