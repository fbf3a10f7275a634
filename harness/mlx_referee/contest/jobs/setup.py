"""The setup job: check and copy every input, fetch the model and the bundle, prove the sandbox."""

from pathlib import Path

from msgspec.structs import replace

from mlx_referee.contest.checkpoint import challenge_checkpoint
from mlx_referee.contest.data import (
    PublicData,
    check_bundle,
    fetch_bundle,
    pinned_digest,
    read_public_data,
)
from mlx_referee.contest.decide import failure_of
from mlx_referee.contest.jobs.context import prepare_context, snapshot_baseline
from mlx_referee.contest.jobs.folder import RunFolder
from mlx_referee.contest.jobs.options import RunOptions, semantic_gate_demanded
from mlx_referee.contest.jobs.sources import (
    candidate_commit,
    copy_candidate,
    copy_rival,
    erase_history,
    fetch_large_files,
)
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.challenge import Challenge, read_challenge_to_run
from mlx_referee.formats.documents import document_digest, write_document
from mlx_referee.formats.identity import Digests, Shard, ToolchainVersion
from mlx_referee.formats.private import AnyBundle, stored_name
from mlx_referee.formats.public import export
from mlx_referee.formats.questions import questions_asked
from mlx_referee.formats.records import SetupRecord
from mlx_referee.formats.types import now
from mlx_referee.isolation.git import Repository
from mlx_referee.measure.engine import blaming
from mlx_referee.progress import Progress
from mlx_referee.services.store import is_url
from mlx_referee.storage.bundled import harness_digest
from mlx_referee.storage.files import expand_home, write_atomically
from mlx_referee.storage.runner_files import workflow_run
from mlx_referee.storage.trees import folder_digest


def run(options: RunOptions, folder: RunFolder, progress: Progress) -> None:
    source = options.challenge
    hidden = options.private is not None
    challenge = read_challenge_to_run(source)
    public = read_public_data(challenge, source)
    track = track_of(challenge)
    track.require_current(challenge, public.golden)
    pin = pinned_digest(challenge, source) if hidden else None
    repository = Repository.holding(source)
    if repository is not None and (options.pull_request or options.against):
        repository = repository.fetching_into(folder.private / "objects")
    record = _first_record(challenge, options, repository)
    folder.checkpoint(replace(record, failure=failure_of(Code.UNFINISHED, "setup")))
    if options.out is not None:  # from here on, no earlier result can be taken for this run's
        export(folder.public, options.out)

    snapshot_baseline(challenge, source, folder)
    candidate = folder.engine("candidate").code
    copy_candidate(challenge, options, repository, commit=record.commit, target=candidate)
    submission_digest = folder_digest(candidate)  # submission.toml pins whatever is fetched later
    rival_digest = None
    if options.against is not None:
        copy_rival(challenge, options.against, repository, folder.rival.code)
        rival_digest = folder_digest(folder.rival.code)
        erase_history(folder.rival.code)
    erase_history(candidate)
    erase_history(folder.engine("baseline").code)

    bundle = None
    if options.private is not None and pin is not None:
        progress.stage("Fetching the private bundle")
        bundle = _copy_bundle(challenge, options.private, pin, folder)
        check_bundle(challenge, bundle, public.golden)
        track.require_current(challenge, public.golden, bundle)
    _copy_public_data(public, folder)

    progress.stage("Verifying the reference model")
    checkpoint = challenge_checkpoint(challenge.model, source, progress)
    public.check_model(checkpoint.sha256, checkpoint.setting("vocab_size"))
    fetch_large_files(challenge, candidate, progress)
    with blaming(folder.rival):
        fetch_large_files(challenge, folder.rival.code, progress)
    places = _private_places(options)
    context = prepare_context(challenge, checkpoint, folder, progress, places, official=hidden)
    if options.private is not None:
        _refuse_exposure(context, folder, options.private)

    digests = Digests(
        challenge=document_digest(challenge),
        harness=harness_digest(),
        model=checkpoint.sha256,
        golden=document_digest(public.golden),
        questions=document_digest(public.questions) if public.questions else None,
        bundle=pin,
        baseline=folder_digest(context.baseline.code),
        submission=submission_digest,
        rival=rival_digest,
    )
    toolchains = tuple(
        ToolchainVersion(name=each.toolchain.name, version=each.version)
        for each in context.toolchains
    )
    for toolchain in toolchains:
        progress.note(f"Toolchain {toolchain.name}: {toolchain.version}")
    record = replace(record, digests=digests, machine=context.machine, toolchains=toolchains)
    if record.asks_questions:
        questions = public.questions if bundle is None else bundle.questions
        most = challenge.plan(options.mode).max_questions
        record = replace(record, question_count=questions_asked(questions, most))
    if bundle is not None:
        rounds = track.rounds(challenge, options.mode, context.device, bundle)
        record = replace(record, rounds=rounds)
    folder.write(record)


def _first_record(
    challenge: Challenge, options: RunOptions, repository: Repository | None
) -> SetupRecord:
    """Record what is known of a run before anything has been copied."""
    required_by_the_rules = options.mode == "official" and challenge.semantic.required
    return SetupRecord(
        mode=options.mode,
        hidden=options.private is not None,
        semantic_required=semantic_gate_demanded() or required_by_the_rules,
        timestamp=now(),
        runner=options.runner,
        shard=_shard(challenge, options),
        challenge=challenge,
        commit=candidate_commit(options, repository),
    )


def _shard(challenge: Challenge, options: RunOptions) -> Shard | None:
    if options.shard is None:
        return None
    index, count = options.shard
    if count == 1:
        return None
    if fault := track_of(challenge).shard_fault(challenge, options.mode, count):
        raise UsageError(f"--shard: {fault}")
    run_id, run_attempt = workflow_run()
    return Shard(index=index, count=count, run_id=run_id, run_attempt=run_attempt)


def _copy_bundle(challenge: Challenge, location: str, pin: str, folder: RunFolder) -> AnyBundle:
    bundle, content = fetch_bundle(challenge, location, pin)
    write_atomically(folder.private / stored_name(type(bundle), pin), content, mode=0o600)
    return bundle


def _copy_public_data(public: PublicData, folder: RunFolder) -> None:
    write_document(folder.public_golden, public.golden)
    if public.questions is not None:
        write_document(folder.public_questions, public.questions)


def _private_places(options: RunOptions) -> dict[str, Path]:
    places = {"the challenge": options.challenge}
    if options.private is not None and not is_url(options.private):
        places["the store"] = expand_home(options.private)
    return places


def _refuse_exposure(context: RunContext, folder: RunFolder, location: str) -> None:
    """Refuse to keep anything private among the libraries, which workers can read."""
    places = {"run folder": folder.private}
    if not is_url(location):
        places["private folder"] = expand_home(location)
    readable = [*context.launcher.sandbox.system_paths(), *context.launcher.python_paths]
    for name, path in places.items():
        for parent in readable:
            if path.resolve().is_relative_to(parent.resolve()):
                raise RunError(
                    Code.NO_SANDBOX, f"Workers can read {parent}. Move the {name} out of it."
                )
