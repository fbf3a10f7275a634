"""The setup job: check and copy every input, fetch the model and the bundle, prove the sandbox."""

from msgspec.structs import replace

from mlx_referee.contest.checkpoint import challenge_checkpoint
from mlx_referee.contest.data import check_bundle, fetch_bundle, pinned_digest, read_public_data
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
from mlx_referee.contest.tracks.speed.cases import rounds_for
from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.challenge import Challenge, read_challenge_to_run
from mlx_referee.formats.documents import document_digest, write_document
from mlx_referee.formats.identity import Digests, Shard
from mlx_referee.formats.private import Bundle, stored_name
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
    source, hidden = options.challenge, options.private is not None
    challenge = read_challenge_to_run(source)
    public = read_public_data(challenge, source)
    pin = pinned_digest(challenge, source) if hidden else None
    repository = Repository.holding(source)
    if repository is not None and (options.pull_request or options.against):
        repository = repository.fetching_into(folder.private / "objects")
    record = SetupRecord(
        mode=options.mode,
        hidden=hidden,
        semantic_required=semantic_gate_demanded()
        or (options.mode == "official" and challenge.semantic.required),
        timestamp=now(),
        runner=options.runner,
        shard=_shard(challenge, options),
        challenge=challenge,
        commit=candidate_commit(options, repository),
    )
    folder.checkpoint(replace(record, failure=failure_of(Code.UNFINISHED, "setup")))
    if options.out is not None:  # from here on, no earlier result can be taken for this run's
        export(folder.public, options.out)

    snapshot_baseline(challenge, source, folder)
    candidate, rival = folder.engine("candidate").code, None
    copy_candidate(challenge, options, repository, record.commit, candidate)
    submission = folder_digest(candidate)  # submission.toml pins whatever is fetched later
    if options.against is not None:
        copy_rival(challenge, options.against, repository, folder.rival.code)
        rival = folder_digest(folder.rival.code)
        erase_history(folder.rival.code)
    erase_history(candidate)
    erase_history(folder.engine("baseline").code)

    questions, bundle = public.questions, None
    if options.private is not None and pin is not None:
        progress.stage("Fetching the private bundle")
        bundle, content = fetch_bundle(challenge, options.private, pin)
        write_atomically(folder.private / stored_name(type(bundle), pin), content, mode=0o600)
        check_bundle(challenge, bundle, public.golden)
        questions = bundle.questions
    write_document(folder.public_golden, public.golden)
    if public.questions is not None:
        write_document(folder.public_questions, public.questions)

    progress.stage("Verifying the reference model")
    checkpoint = challenge_checkpoint(challenge.model, source, progress)
    public.check_model(checkpoint.sha256, checkpoint.setting("vocab_size"))
    fetch_large_files(challenge, candidate, progress)
    with blaming(folder.rival):
        fetch_large_files(challenge, folder.rival.code, progress)
    context = prepare_context(challenge, checkpoint, folder, progress, official=hidden)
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
        submission=submission,
        rival=rival,
    )
    most = challenge.plan(options.mode).max_questions
    asked = questions_asked(questions, most) if record.asks_questions else 0
    if isinstance(bundle, Bundle):
        rounds = rounds_for(challenge, options.mode, context.device, bundle.golden)
        record = replace(record, rounds=rounds)
    folder.write(replace(record, digests=digests, machine=context.machine, question_count=asked))


def _shard(challenge: Challenge, options: RunOptions) -> Shard | None:
    if options.shard is None or options.shard[1] == 1:
        return None
    (index, count), sessions = options.shard, challenge.plan(options.mode).sessions
    if not track_of(challenge).traits.timed:
        raise UsageError("--shard: the draft track has no sessions to share out. Leave it out.")
    if count > sessions:
        raise UsageError(f"--shard: {sessions} sessions make at most {sessions} shards. Use fewer.")
    run, attempt = workflow_run()
    return Shard(index=index, count=count, run_id=run, run_attempt=attempt)


def _refuse_exposure(context: RunContext, folder: RunFolder, location: str) -> None:
    """Refuse to keep anything private among the libraries, which workers can read."""
    places = {"run folder": folder.private}
    if not is_url(location):
        places["private folder"] = expand_home(location)
    visible = [*context.launcher.sandbox.system_paths(), *context.launcher.python_paths]
    for name, path in places.items():
        if above := [
            parent for parent in visible if path.resolve().is_relative_to(parent.resolve())
        ]:
            raise RunError(
                Code.NO_SANDBOX, f"Workers can read {above[0]}. Move the {name} out of it."
            )
