"""The generate track's benchmark: a public gate, the paired sessions, then the questions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from msgspec.structs import replace

from mlx_referee.contest.tracks.generate.questions import run_question_gate
from mlx_referee.contest.tracks.generate.scoring import weights_of
from mlx_referee.contest.tracks.generate.summary import sampling_rows
from mlx_referee.contest.tracks.runtimes.questions import chosen_questions
from mlx_referee.contest.tracks.runtimes.records import accuracy_of, own_sessions, session_records
from mlx_referee.contest.tracks.runtimes.rules import budget_rule, choose_schedule, gate_bench
from mlx_referee.contest.tracks.runtimes.scoring import fidelity_metrics
from mlx_referee.contest.tracks.runtimes.summary import fidelity_rows
from mlx_referee.contest.tracks.track import Checked, Checkpointer, Entry, Rehearsal, RunContext
from mlx_referee.errors import Code, Exit, RunError
from mlx_referee.formats.corpus import Corpus
from mlx_referee.formats.questions import QuestionSet
from mlx_referee.formats.records import BenchmarkRecord, Failure, Outcome, PublicGate, Sampling
from mlx_referee.formats.scenarios import MAX_STREAMS
from mlx_referee.formats.score import Row
from mlx_referee.formats.types import Mode
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.generation import Texts, time_generation, write, write_both
from mlx_referee.measure.prompts import Material, Programme, draw_programme, read_material
from mlx_referee.measure.replay import Judged, Pair, check_replay, replay
from mlx_referee.measure.sample_size import TimedPart
from mlx_referee.measure.sessions import Session
from mlx_referee.measure.speedups import scenario_run, scenario_speedups
from mlx_referee.stats import significant


@dataclass(frozen=True)
class GateResult:
    """`record` is what the benchmark has to show once the gate has run."""

    record: BenchmarkRecord
    failure: RunError | None
    pairs: Sequence[Pair] = ()
    logit_limit: float = 0.0


def measure(context: RunContext, entry: Entry[Corpus], checkpoint: Checkpointer) -> None:
    plan, hidden = context.challenge.plan(entry.mode), entry.pool is not None
    public, *pool = read_material(context, *filter(None, (entry.public, entry.pool)))
    gate = run_public_gate(context, entry.candidate, public, entry.mode)
    # Once this says that the gate passed, nothing that a worker writes is shown on a hidden run.
    checkpoint(
        record := replace(gate.record, failure=Failure(code=Code.UNFINISHED, job="benchmark"))
    )
    if gate.failure is not None:
        raise gate.failure

    programmes = {
        index: _draw(context, entry.mode, public, *pool)
        for index in own_sessions(plan.sessions, entry.shard)
    }
    official = entry.mode == "official"
    sessions, judged = _time(context, entry.candidate, entry.rival, programmes, official, hidden)
    record = replace(record, accuracy=accuracy_of(judged.verdict), sampling=sampling_of(judged))
    # All or none: the number of finished sessions would say where a hidden failure was.
    checkpoint(record, *session_records(context, entry, sessions))

    if entry.questions is not None:
        questions = chosen_questions(entry.questions, plan, hidden)
        first_token, answers, failure = run_question_gate(
            context, entry.candidate, questions, gate.pairs, gate.logit_limit, hidden
        )
        checkpoint(record := replace(record, first_token=first_token), answers)
        if failure is not None:
            raise failure
    checkpoint(replace(record, failure=None))


def run_public_gate(
    context: RunContext, candidate: Engine, public: Material, mode: Mode
) -> GateResult:
    """Try each scenario once, with no clock. Raises only for trouble not the candidate's."""
    drawn = _draw(context, mode, public)
    once = {exchange.scenario: exchange for exchange in drawn.timed}
    programme = Programme(drawn.seed, (), list(once.values()))
    bench, together = gate_bench(context, mode)
    try:
        texts = write_both(bench, context.baseline, candidate, programme, together)
    except RunError as error:
        if error.exit is not Exit.FAILED:
            raise
        gate = PublicGate(
            passed=False, case_count=0, checked_steps=0, max_logit_error=0, tolerance=0
        )
        return GateResult(BenchmarkRecord(public_gate=gate), error)
    pairs = replay(context, context.baseline, [texts])
    judged, failure = check_replay(context, budget_rule(context), pairs, hidden=False)
    verdict = judged.verdict
    gate = PublicGate(
        passed=failure is None,
        case_count=0 if failure else len(pairs),
        checked_steps=0 if failure else len(judged.gaps),
        max_logit_error=significant(min(verdict.largest_error, 1e18), 2),
        tolerance=verdict.logit_limit,
    )
    record = BenchmarkRecord(
        public_gate=gate, accuracy=accuracy_of(verdict), sampling=sampling_of(judged)
    )
    return GateResult(record, failure, pairs, verdict.logit_limit)


def check(
    context: RunContext,
    candidate: Engine,
    public: Corpus,
    questions: QuestionSet | None,
    mode: Mode,
) -> Checked:
    gate = run_public_gate(context, candidate, read_material(context, public)[0], mode)
    record, failure = gate.record, gate.failure
    assert record.public_gate is not None
    first: Outcome = "skipped"
    if questions and failure is None:
        failure = run_question_gate(
            context, candidate, questions, gate.pairs, gate.logit_limit, hidden=False
        )[2]
        first = "failed" if failure else "passed"
    drifts = gate.failure is not None and gate.failure.code is Code.LOGIT_DRIFT
    right: Outcome = "passed" if gate.failure is None else "skipped" if drifts else "failed"
    true: Outcome = "passed" if gate.failure is None else "failed" if drifts else "skipped"
    found = fidelity_metrics(
        context.challenge, context.machine, record.public_gate, record.accuracy
    )
    rows = [
        *sampling_rows(record.sampling, right),
        *fidelity_rows(found, true),
        Row("First token", f"{len(questions.cases) if questions else 0} questions", first),
    ]
    return Checked(rows, failure)


def rehearse(context: RunContext, candidate: Engine, public: Corpus, sessions: int) -> Rehearsal:
    """Time and check official sessions on the public texts, outside a run."""
    (material,) = read_material(context, public)
    programmes = {index: _draw(context, "official", material) for index in range(sessions)}
    timed, _ = _time(context, candidate, None, programmes, official=True, hidden=False)
    found = scenario_speedups(timed, weights := weights_of(context.challenge))
    parts = [
        TimedPart(
            name=each.name,
            weight=weights[each.name],
            speedups=found.parts[each.name],
            seconds=fmean(scenario_run(session.baseline, each.name).seconds for session in timed),
            setting="repeats",
            count=each.repeats,
            most=MAX_STREAMS,
        )
        for each in context.challenge.scenario
    ]
    return Rehearsal(
        timed, found, parts, lambda counts: {"scenario": [{"repeats": n} for n in counts]}
    )


def _draw(context: RunContext, mode: Mode, *materials: Material) -> Programme:
    programme = draw_programme(
        context.challenge.scenarios_for(mode, context.device != "cpu"), *materials
    )
    if mode != "quick":
        return programme
    timed = [each.shortened(context.challenge.quick.decode_tokens) for each in programme.timed]
    return Programme(programme.seed, programme.warm_up, timed)


def _time(
    context: RunContext,
    candidate: Engine,
    rival: Engine | None,
    programmes: Mapping[int, Programme],
    official: bool,
    hidden: bool,
) -> tuple[list[Session], Judged]:
    """Time the sessions, and replay them only then, so that no failure's time says where it was."""
    challenge, rule = context.challenge, budget_rule(context)
    schedule = choose_schedule(challenge, context.machine, official)
    sessions, texts = time_generation(
        context,
        rival or context.baseline,
        candidate,
        programmes,
        schedule,
        challenge.workload.stint_seconds,
    )
    if rival is not None:  # it may not set the budget, so the baseline does the same requests
        trusted = [write(context, context.baseline, each) for each in programmes.values()]
        rivals = [Texts(t.seed, own, t.baseline) for t, own in zip(texts, trusted, strict=True)]
        texts = [Texts(t.seed, own, t.candidate) for t, own in zip(texts, trusted, strict=True)]
        if failure := check_replay(
            context, rule, replay(context, context.baseline, rivals), hidden
        )[1]:
            raise rival.blame(failure)
    judged, failure = check_replay(context, rule, replay(context, context.baseline, texts), hidden)
    if failure is not None:
        raise failure
    return sessions, judged


def sampling_of(judged: Judged) -> Sampling:
    tokens, limits = len(judged.gaps), judged.limits
    (count, total), (own_count, own_total) = map(limits.tally, (judged.gaps, judged.baseline_gaps))
    return Sampling(
        tokens=tokens,
        other_tokens=count,
        baseline_other_tokens=own_count,
        allowed_other_tokens=limits.count,
        mean_gap=significant(total / tokens, 2),
        baseline_mean_gap=significant(own_total / tokens, 2),
        allowed_mean_gap=significant(limits.total / tokens, 2),
    )
