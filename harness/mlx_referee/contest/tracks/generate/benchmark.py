"""The generate track's benchmark: a public gate, the paired sessions, then the questions."""

from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from mlx_referee.contest.tracks.context import Entry, RunContext
from mlx_referee.contest.tracks.generate.gate import programme_for, run_public_gate, sampling_of
from mlx_referee.contest.tracks.generate.questions import run_question_gate
from mlx_referee.contest.tracks.runtimes.benchmark import finish_with_questions, store_gate
from mlx_referee.contest.tracks.runtimes.records import accuracy_of, own_sessions, session_records
from mlx_referee.contest.tracks.runtimes.rules import budget_rule, choose_schedule
from mlx_referee.contest.tracks.track import Checkpointer
from mlx_referee.formats.corpus import Corpus
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.generation import Texts, time_generation, write
from mlx_referee.measure.prompts import Programme, read_material
from mlx_referee.measure.replay import Judged, check_replay, replay
from mlx_referee.measure.sessions import Session


def measure(context: RunContext, entry: Entry[Corpus], checkpoint: Checkpointer) -> None:
    plan, hidden = entry.plan, entry.pool is not None
    public, *pool = read_material(context, *filter(None, (entry.public, entry.pool)))
    gate = run_public_gate(context, entry.candidate, public, entry.mode)
    record = store_gate(checkpoint, gate.record, gate.failure)

    programmes = {
        index: programme_for(context, entry.mode, public, *pool)
        for index in own_sessions(plan.sessions, entry.shard)
    }
    official = entry.mode == "official"
    sessions, judged = time_and_replay(
        context, entry.candidate, entry.rival, programmes, official, hidden
    )
    record = replace(record, accuracy=accuracy_of(judged.verdict), sampling=sampling_of(judged))
    # All or none: the number of finished sessions would say where a hidden failure was.
    checkpoint(record, *session_records(context, entry, sessions))

    ask = partial(run_question_gate, context, entry.candidate, gate=gate, hidden=hidden)
    finish_with_questions(context, entry, checkpoint, record, ask)


def time_and_replay(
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
        context.stint_seconds,
    )
    if rival is not None:  # it may not set the budget, so the baseline does the same requests
        trusted = [write(context, context.baseline, each) for each in programmes.values()]
        rivals = [Texts(t.seed, own, t.baseline) for t, own in zip(texts, trusted, strict=True)]
        texts = [Texts(t.seed, own, t.candidate) for t, own in zip(texts, trusted, strict=True)]
        _, failure = check_replay(context, rule, replay(context, context.baseline, rivals), hidden)
        if failure is not None:
            raise rival.blame(failure)
    judged, failure = check_replay(context, rule, replay(context, context.baseline, texts), hidden)
    if failure is not None:
        raise failure
    return sessions, judged
