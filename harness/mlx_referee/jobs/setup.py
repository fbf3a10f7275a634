"""The setup job: check and copy every input, fetch the model, and prove the sandbox."""

import subprocess
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec.structs import replace

from mlx_referee.errors import Code, UsageError
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, Challenge, read_challenge
from mlx_referee.formats.documents import DocumentError, write_document
from mlx_referee.formats.golden import Golden, read_golden
from mlx_referee.formats.records import Digests, SetupRecord
from mlx_referee.jobs.arena import prepare_arena, snapshot_baseline
from mlx_referee.jobs.folder import RunFolder
from mlx_referee.jobs.options import Options
from mlx_referee.jobs.snapshot import code_digest, fetch_large_files, snapshot_code
from mlx_referee.progress import Progress
from mlx_referee.services.models import Checkpoint, get_checkpoint
from mlx_referee.storage.bundled import harness_digest
from mlx_referee.storage.trees import digest_of
from mlx_referee.tracks import track_of
from mlx_referee.verdict import failure_of

_REMAKE = "Remake the golden with `referee golden`."


def setup(options: Options, folder: RunFolder, progress: Progress) -> None:
    challenge = read_challenge(options.challenge)
    golden_path = options.challenge / PUBLIC_GOLDEN
    golden = read_golden(golden_path)
    if faults := track_of(challenge).golden_faults(challenge, golden):
        raise DocumentError(golden_path, *(f"{fault} {_REMAKE}" for fault in faults))
    if options.submission is not None and not options.submission.is_dir():
        raise UsageError(f"--submission {options.submission}: is not a folder. Check the path.")

    record = SetupRecord(
        mode=options.mode,
        timestamp=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        challenge=challenge,
        commit=None if options.submission else _clean_commit(options.challenge),
    )
    folder.write(replace(record, failure=failure_of(Code.UNFINISHED, "setup")))
    write_document(folder.public_golden, golden)
    snapshot_baseline(challenge, options.challenge, folder)
    candidate = folder.contender("candidate").code
    snapshot_code(challenge, options.submission_folder, candidate)

    progress.stage("Verifying the reference model")
    checkpoint = get_checkpoint(challenge.model, options.challenge, progress)
    if fault := model_fault(golden, checkpoint):
        raise DocumentError(golden_path, f"{fault} {_REMAKE}")
    fetch_large_files(challenge, candidate, progress)
    arena = prepare_arena(challenge, checkpoint, folder, progress)
    digests = Digests(
        challenge=document_digest(challenge),
        harness=harness_digest(),
        model=checkpoint.sha256,
        golden=document_digest(golden),
        baseline=code_digest(arena.baseline.code),
        submission=code_digest(candidate),
    )
    folder.write(replace(record, digests=digests, machine=arena.machine))


def document_digest(document: Challenge | Golden) -> str:
    """Of the content, so that line ends, comments and spelled-out defaults do not change it."""
    return digest_of(msgspec.to_builtins(document))


def model_fault(golden: Golden, checkpoint: Checkpoint) -> str | None:
    if golden.model_sha256 != checkpoint.sha256:
        return "model_sha256: belongs to another model than the challenge's."
    vocabulary = checkpoint.setting("vocab_size")
    for number, case in enumerate(golden.cases):
        largest = max(*case.prompt_tokens, *(step.fed for step in case.steps))
        if vocabulary is not None and largest >= vocabulary:
            return f"cases[{number}]: has a token beyond the model's vocabulary of {vocabulary}."
    return None


def _clean_commit(folder: Path) -> str | None:
    """The checked-out commit, if the challenge's folder is exactly as that commit has it."""
    command = ["git", "-C", str(folder), "--no-optional-locks", "-c", "core.fsmonitor=false"]
    try:
        tracked = subprocess.run([*command, "ls-files", "challenge.toml"], capture_output=True)
        changes = subprocess.run([*command, "status", "--porcelain", "."], capture_output=True)
        head = subprocess.run([*command, "rev-parse", "HEAD"], capture_output=True, text=True)
    except FileNotFoundError:
        return None
    commit = head.stdout.strip()
    return commit if tracked.stdout and not changes.stdout and len(commit) == 40 else None
