"""The validate job: check a public folder, before an upload and after a download."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from mlx_referee.contest.data import bundles_at
from mlx_referee.contest.decide import decide
from mlx_referee.contest.validation import consistency
from mlx_referee.contest.validation.artifact import Scan, checksum_faults, open_artifact, peek
from mlx_referee.contest.validation.leaks import LeakScanner
from mlx_referee.errors import UsageError
from mlx_referee.formats.differences import differences
from mlx_referee.formats.private import AnyBundle
from mlx_referee.formats.public import MANIFEST_FILE, SCORE_FILE, Manifest, records_from
from mlx_referee.formats.records import MergeRecord, Records, SetupRecord
from mlx_referee.formats.score import Score
from mlx_referee.formats.types import Document
from mlx_referee.publish.findings import Finding, findings_of

_RECOMPUTED = "score.json follows from the records"


@dataclass(frozen=True)
class Validation:
    findings: list[Finding]
    score: Score | None = None
    """The artifact's verdict, only if every rule holds."""

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.outcome == "failed"]


class PrivateMaterial(NamedTuple):
    """The hidden bundles by their digests, and a scan for them and for this process's secrets."""

    bundles: dict[str, AnyBundle]
    scan: Scan


def validate(
    folder: Path,
    challenge: Path | None = None,
    commit: str | None = None,
    private: str | None = None,
) -> Validation:
    if not folder.is_dir():
        raise UsageError(f"{folder}: is not a folder. Name a run's public folder, unzipped.")
    bundles: dict[str, AnyBundle] = {}
    scan = None
    if private is not None:
        stated = stated_in(peek(folder, "setup.json", "merge.json"))
        bundles, scan = private_material(private, challenge, stated)
    artifact = open_artifact(folder, scan)
    findings = artifact.findings
    manifest = artifact.documents.get(MANIFEST_FILE)
    score = artifact.documents.get(SCORE_FILE)
    if isinstance(manifest, Manifest):
        faults = checksum_faults(manifest, artifact.digests)
        findings += findings_of(MANIFEST_FILE, "checksums", faults)
    if scan is None:
        findings.append(Finding("run", "no leak", "skipped", "It needs --private."))
    if not (artifact.complete and isinstance(score, Score) and isinstance(manifest, Manifest)):
        note = "A file that it needs is missing or malformed."
        findings.append(Finding("run", _RECOMPUTED, "skipped", note))
        return Validation(findings)

    records = records_from(list(artifact.documents.values()))
    findings += findings_of("run", "the records agree", consistency.record_faults(records))
    findings += _recomputed_findings(score, records)
    findings += _commit_findings(records, manifest, commit)
    if challenge is None:
        note = "It needs --challenge."
        findings.append(Finding("run", "trusted rules and digests", "skipped", note))
    else:
        # Imported here to save start-up time: only this branch needs anything from isolation/.
        from mlx_referee.contest.validation.trusted import trusted_findings

        findings += trusted_findings(records, challenge, commit, bundles)
    if any(finding.outcome == "failed" for finding in findings):
        return Validation(findings)
    return Validation(findings, score)


def _recomputed_findings(score: Score, records: Records) -> list[Finding]:
    """Decide the run again, and for hidden data, what it may publish."""
    findings = []
    try:
        expected = decide(records.setup.challenge, records)
        if records.setup.hidden:
            leaks = consistency.privacy_faults(records)
            findings += findings_of("run", "hidden cases stay private", leaks)
    except (ArithmeticError, ValueError):
        fault = "The records hold timings that no score can be computed from."
        return findings_of("run", _RECOMPUTED, [fault])
    stored = replace(score, schema_version=expected.schema_version)
    faults = [f"{key} is not what the records give." for key in differences(stored, expected)]
    findings += findings_of("run", _RECOMPUTED, faults)
    phases = expected.estimates.phases.values() if expected.estimates else ()
    if any(phase.bootstrap and not phase.bootstrap.recomputed for phase in phases):
        note = "It is not recomputed, since a hidden run publishes no sessions."
        findings.append(Finding("run", "the bootstrap interval", "skipped", note))
    return findings


def _commit_findings(records: Records, manifest: Manifest, commit: str | None) -> list[Finding]:
    recorded = records.setup.commit
    faults = []
    if manifest.commit != recorded:
        faults.append("The manifest and setup.json name different commits.")
    findings = findings_of("run", "one commit throughout", faults)

    rule = "the expected commit"
    if commit is None:
        findings.append(Finding("run", rule, "skipped", "It needs --commit."))
    elif commit != recorded:
        findings.append(Finding("run", rule, "failed", "The run is of another commit, or of none."))
    else:
        findings.append(Finding("run", rule, "passed"))
    return findings


def stated_in(documents: Iterable[Document]) -> str:
    """Return the labels and rules in a run's records: text that no submission has a say in."""
    parts: list[object] = []
    for document in documents:
        if isinstance(document, SetupRecord):
            parts += [document.runner, document.challenge, document.machine, document.shard]
            parts += document.toolchains
        elif isinstance(document, MergeRecord):
            parts += document.shards
    return msgspec.json.encode(parts).decode()


def private_material(private: str, challenge: Path | None, stated: str) -> PrivateMaterial:
    bundles = bundles_at(private, challenge)
    scanner = LeakScanner(bundles.values(), os.environ, stated)
    return PrivateMaterial(bundles=bundles, scan=scanner.scan)
