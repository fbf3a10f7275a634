"""Whether an artifact's records agree with each other, and keep a hidden run's secrets."""

import math
from collections.abc import Iterator

from mlx_referee.contest.disclosure import disclosed
from mlx_referee.contest.tracks import track_of
from mlx_referee.formats.challenge import challenge_contradictions
from mlx_referee.formats.documents import document_digest
from mlx_referee.formats.public import file_name
from mlx_referee.formats.records import Records, SessionRecord
from mlx_referee.formats.review import review_faults
from mlx_referee.formats.timings import RequestTiming
from mlx_referee.formats.totals import Totals
from mlx_referee.stats import significant
from mlx_referee.storage.trees import digest_of


def record_faults(records: Records) -> Iterator[str]:
    yield from _setup_faults(records)
    yield from _job_order_faults(records)
    yield from _transform_faults(records)
    yield from _question_faults(records)
    yield from _fidelity_faults(records)
    yield from _shard_faults(records)
    yield from _review_faults(records)
    yield from _timing_faults(records)


def _setup_faults(records: Records) -> Iterator[str]:
    setup = records.setup
    official = setup.mode == "official"
    if any(challenge_contradictions(setup.challenge)):
        yield "setup.json holds a challenge that contradicts itself."
    if setup.mode != "quick" and setup.hidden != official:
        yield "An official run uses hidden data, and a preview does not."
    if official and setup.challenge.semantic.required and not setup.semantic_required:
        yield "The challenge requires the semantic gate, but the run does not."
    digests = setup.digests
    if digests is None or setup.machine is None:
        if setup.failure is None:
            yield "setup.json has no digests or no machine, though the job finished."
        return
    if digests.challenge != document_digest(setup.challenge):
        yield "The challenge in setup.json does not match its digest."
    pinned = setup.challenge.private.sha256 if setup.hidden else None
    if digests.bundle != pinned or (setup.hidden and pinned is None):
        yield "The run's bundle is not the one that its challenge pins."


def _job_order_faults(records: Records) -> Iterator[str]:
    run_has_ended = False
    for job, record in records.jobs.items():
        if record is None:
            run_has_ended = True
            continue
        if run_has_ended:
            yield f"The {job} job has a record, though an earlier job did not finish."
        if record.failure is not None:
            run_has_ended = True
            if record.failure.job not in (job, "validate"):
                yield f"The {job} job's record names another job's failure."


def _transform_faults(records: Records) -> Iterator[str]:
    transform = records.transform
    if transform is None or transform.failure is not None:
        return
    sides = track_of(records.setup.challenge).transformed_sides
    if any(getattr(transform, side) is None for side in sides):
        yield "transform.json lacks a side's weights, though the job finished."


def _question_faults(records: Records) -> Iterator[str]:
    judge = records.judge
    if judge and not judge.failure and records.setup.semantic_required and not judge.required:
        yield "The run requires the semantic gate, but the judge's record does not."
    if records.figures_withheld:
        return
    gate = records.benchmark.first_token if records.benchmark else None
    asked = gate.case_count if gate else 0
    if gate and gate.pass_count > asked:
        yield "More first tokens passed than were asked for."
    answers = records.answers
    if answers and not answers.failure and answers.answer_count != asked:
        yield "The number of answers is not the number of questions."
    if judge and not judge.failure:
        counts_are_in_order = judge.pass_count <= judge.verdict_count <= judge.case_count
        if not counts_are_in_order or judge.case_count != asked:
            yield "The judge's counts do not fit the number of questions."


def _fidelity_faults(records: Records) -> Iterator[str]:
    benchmark = records.benchmark
    if benchmark is None or benchmark.public_gate is None:
        return
    gate = benchmark.public_gate
    rules = records.setup.challenge.fidelity
    if rules.rule == "tolerance" and gate.tolerance not in (rules.tolerance, rules.gpu_tolerance):
        yield "The public gate's tolerance is not the challenge's."
    if gate.passed and gate.max_logit_error > significant(gate.tolerance, 2):
        yield "The public gate passed with a logit beyond its tolerance."
    if benchmark.failure is not None:
        return

    accuracy = benchmark.accuracy
    if accuracy is None:
        if gate.passed and rules.rule == "budget" and not records.figures_withheld:
            yield "The public gate passed with no measure of its accuracy."
    elif accuracy.error > accuracy.allowed_error:
        yield "The benchmark passed with a larger error than is allowed."
    if sampling := benchmark.sampling:
        too_many_gaps = sampling.other_tokens > sampling.allowed_other_tokens
        gaps_too_large = sampling.mean_gap > sampling.allowed_mean_gap
        if too_many_gaps or gaps_too_large:
            yield "The benchmark passed with more or larger gaps than are allowed."


def _shard_faults(records: Records) -> Iterator[str]:
    shard = records.setup.shard
    if shard is None:
        if records.merge is not None:
            yield "There is a merge.json, though the run has no shards."
        return
    merged = records.merge.shards if records.merge else ()
    distinct_indexes = {each.index for each in merged}
    if max(records.machines) > shard.count or len(distinct_indexes) < len(merged):
        yield "A shard is beyond the number of shards, or is listed twice."
    if 1 in records.machines and shard.index != 1:
        yield "The job records are not those of the shard that asked the questions."


def _review_faults(records: Records) -> Iterator[str]:
    review = records.review
    if review is None:
        return
    for fault in review_faults(review):
        yield f"review.json: {fault}"
    digests = records.setup.digests
    if digests is None or review.submission != digests.submission:
        yield "review.json is of another submission."


def _timing_faults(records: Records) -> Iterator[str]:
    timings: list[SessionRecord | Totals] = [*records.sessions, *records.totals]
    for timing in timings:
        shards_machine = records.machines.get(timing.shard)
        if timing.digests != records.setup.digests or timing.machine != shards_machine:
            name = file_name(timing)
            yield f"{name} has other digests or another machine than its run or its shard."
    if records.totals and not records.publishes_only_totals:
        yield "There are totals in the place of sessions, though no hidden data was given."
    for session in records.sessions:
        sides = (session.baseline, session.candidate)
        if any(side.load_seconds is None or side.warm_up_seconds is None for side in sides):
            yield f"{file_name(session)} lacks the time of a load or of a warm-up."
        requests = [*session.baseline.requests, *session.candidate.requests]
        if not all(_matches_its_trace(request) for request in requests):
            name = file_name(session)
            yield f"{name} has a request whose times or output digest do not match its trace."


def _matches_its_trace(request: RequestTiming) -> bool:
    if request.first_token_seconds != request.prefill_seconds:
        return False
    trace = request.trace
    if trace is None:
        return True
    tokens = trace.tokens
    chunks = trace.chunks
    return (
        [token.index for token in tokens] == list(range(request.output_tokens))
        and trace.output_sha256 == digest_of([token.id for token in tokens])
        and sum(chunk.tokens for chunk in chunks) == request.prompt_tokens
        and math.isclose(sum(chunk.seconds for chunk in chunks), request.prefill_seconds)
        and math.isclose(tokens[0].seconds, request.first_token_seconds)
        and math.isclose(tokens[-1].seconds - tokens[0].seconds, request.decode_seconds or 0)
    )


def privacy_faults(records: Records) -> Iterator[str]:
    """Find what a run on hidden data must not publish."""
    allowed = disclosed(records).documents
    for document in records.documents:
        if document not in allowed:
            yield f"{file_name(document)} has more figures, or finer ones, than a hidden run shows."
    for session in records.sessions:
        if session != session.untraced():
            yield f"{file_name(session)} has a trace from a hidden case."
    for job, record in records.jobs.items():
        if record and record.failure and record.failure.detail and records.hidden_data_given:
            yield f"The {job} job's failure has a detail, though hidden data had been given out."
