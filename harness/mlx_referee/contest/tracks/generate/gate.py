"""The public gate: each scenario once on the public texts, with no clock."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.records import accuracy_of, judged_gate, stopped_gate
from mlx_referee.contest.tracks.runtimes.rules import budget_rule, gate_bench
from mlx_referee.errors import Exit, RunError
from mlx_referee.formats.records import BenchmarkRecord, Sampling
from mlx_referee.formats.types import Mode
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.generation import write_both
from mlx_referee.measure.prompts import Material, Programme, draw_programme
from mlx_referee.measure.replay import Judged, Pair, check_replay, replay
from mlx_referee.stats import significant


@dataclass(frozen=True)
class GateResult:
    """`record` is what the benchmark has to show once the gate has run."""

    record: BenchmarkRecord
    failure: RunError | None
    pairs: Sequence[Pair] = ()
    logit_limit: float = 0.0


def run_public_gate(
    context: RunContext, candidate: Engine, public: Material, mode: Mode
) -> GateResult:
    """Check the candidate. Raises RunError only for trouble that is not the candidate's."""
    drawn = programme_for(context, mode, public)
    once = {exchange.scenario: exchange for exchange in drawn.timed}
    programme = replace(drawn, warm_up=(), timed=list(once.values()))
    bench, together = gate_bench(context, mode)
    try:
        texts = write_both(bench, context.baseline, candidate, programme, together)
    except RunError as error:
        if error.exit is not Exit.FAILED:
            raise
        return GateResult(BenchmarkRecord(public_gate=stopped_gate()), error)
    pairs = replay(context, context.baseline, [texts])
    judged, failure = check_replay(context, budget_rule(context), pairs, hidden=False)
    verdict = judged.verdict
    cases, steps = (0, 0) if failure else (len(pairs), len(judged.gaps))
    gate = judged_gate(verdict, failure is None, cases, steps)
    record = BenchmarkRecord(
        public_gate=gate, accuracy=accuracy_of(verdict), sampling=sampling_of(judged)
    )
    return GateResult(record, failure, pairs, verdict.logit_limit)


def programme_for(context: RunContext, mode: Mode, *materials: Material) -> Programme:
    """Draw one session's requests. A quick run cuts their outputs short."""
    programme = draw_programme(
        context.challenge.scenarios_for(mode, context.device != "cpu"), *materials
    )
    if mode != "quick":
        return programme
    timed = [each.shortened(context.challenge.quick.decode_tokens) for each in programme.timed]
    return replace(programme, timed=timed)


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
