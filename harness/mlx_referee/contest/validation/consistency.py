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
    ended = False
    for job, record in records.jobs.items():
        if record is not None and ended:
            yield f"The {job} job has a record, though an earlier job did not finish."
        if (
            record is not None
            and record.failure is not None
            and record.failure.job not in (job, "validate")
        ):
            yield f"The {job} job's record names another job's failure."
        ended = ended or record is None or record.failure is not None
    yield from _count_faults(records)
    yield from _fidelity_faults(records)
    yield from _shard_faults(records)
    if review := records.review:
        yield from (f"review.json: {fault}" for fault in review_faults(review))
        if records.setup.digests is None or review.submission != records.setup.digests.submission:
            yield "review.json is of another submission."
    yield from _timing_faults(records)


def _timing_faults(records: Records) -> Iterator[str]:
    timings: list[SessionRecord | Totals] = [*records.sessions, *records.totals]
    for each in timings:
        if (each.digests, each.machine) != (
            records.setup.digests,
            records.machines.get(each.shard),
        ):
            name = file_name(each)
            yield f"{name} has other digests or another machine than its run or its shard."
    if records.totals and not records.publishes_only_totals:
        yield "There are totals in the place of sessions, though no hidden data was given."
    for session in records.sessions:
        name = file_name(session)
        if not all(map(_adds_up, (*session.baseline.requests, *session.candidate.requests))):
            yield f"{name} has a request whose times or output digest do not match its trace."


def _setup_faults(records: Records) -> Iterator[str]:
    setup, digests = records.setup, records.setup.digests
    if any(challenge_contradictions(setup.challenge)):
        yield "setup.json holds a challenge that contradicts itself."
    if setup.mode != "quick" and setup.hidden != (setup.mode == "official"):
        yield "An official run uses hidden data, and a preview does not."
    if setup.mode == "official" and setup.challenge.semantic.required > setup.semantic_required:
        yield "The challenge requires the semantic gate, but the run does not."
    if digests is None or setup.machine is None:
        if setup.failure is None:
            yield "setup.json has no digests or no machine, though the job finished."
        return
    if digests.challenge != document_digest(setup.challenge):
        yield "The challenge in setup.json does not match its digest."
    pinned = setup.challenge.private.sha256 if setup.hidden else None
    if digests.bundle != pinned or (setup.hidden and pinned is None):
        yield "The run's bundle is not the one that its challenge pins."


def _shard_faults(records: Records) -> Iterator[str]:
    shard, merged = records.setup.shard, records.merge.shards if records.merge else ()
    if shard is None:
        if records.merge is not None:
            yield "There is a merge.json, though the run has no shards."
        return
    if max(records.machines) > shard.count or len({s.index for s in merged}) < len(merged):
        yield "A shard is beyond the number of shards, or is listed twice."
    if 1 in records.machines and shard.index != 1:
        yield "The job records are not those of the shard that asked the questions."


def _fidelity_faults(records: Records) -> Iterator[str]:
    benchmark, rules = records.benchmark, records.setup.challenge.fidelity
    if benchmark is None or (public := benchmark.public_gate) is None:
        return
    if rules.rule == "tolerance" and public.tolerance not in (rules.tolerance, rules.gpu_tolerance):
        yield "The public gate's tolerance is not the challenge's."
    if public.passed and public.max_logit_error > significant(public.tolerance, 2):
        yield "The public gate passed with a logit beyond its tolerance."
    if (accuracy := benchmark.accuracy) is None:
        dropped = benchmark.failure is not None or records.figures_withheld
        if public.passed and rules.rule == "budget" and not dropped:
            yield "The public gate passed with no measure of its accuracy."
    elif benchmark.failure is None and accuracy.error > accuracy.allowed_error:
        yield "The benchmark passed with a larger error than is allowed."
    found = benchmark.sampling if benchmark.failure is None else None
    if found and (
        found.other_tokens > found.allowed_other_tokens or found.mean_gap > found.allowed_mean_gap
    ):
        yield "The benchmark passed with more or larger gaps than are allowed."


def _count_faults(records: Records) -> Iterator[str]:
    transform, answers, judge = records.transform, records.answers, records.judge
    weighed = transform and not transform.failure and track_of(records.setup.challenge).traits.timed
    if transform and weighed and None in (transform.baseline, transform.candidate):
        yield "transform.json lacks a side's weights, though the job finished."
    if judge and not judge.failure and records.setup.semantic_required > judge.required:
        yield "The run requires the semantic gate, but the judge's record does not."
    if records.figures_withheld:
        return
    gate = records.benchmark.first_token if records.benchmark else None
    asked = gate.case_count if gate else 0
    if gate and gate.pass_count > asked:
        yield "More first tokens passed than were asked for."
    if answers and not answers.failure and answers.answer_count != asked:
        yield "The number of answers is not the number of questions."
    judged = judge if judge and not judge.failure else None
    if judged and not judged.pass_count <= judged.verdict_count <= judged.case_count == asked:
        yield "The judge's counts do not fit the number of questions."


def _adds_up(request: RequestTiming) -> bool:
    if request.first_token_seconds != request.prefill_seconds:
        return False
    if (trace := request.trace) is None:
        return True
    tokens, chunks = trace.tokens, trace.chunks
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
