"""The draft track: guess the target model's next tokens."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlx_referee.contest.tracks.context import Entry, RunContext
from mlx_referee.contest.tracks.draft import golden, replay, scoring, summary, totals
from mlx_referee.contest.tracks.track import (
    CASES_AND_SEED,
    Checkpointer,
    RecordingPlan,
    TextsByKind,
    Track,
    UnusedFlags,
)
from mlx_referee.formats.challenge import PUBLIC_CONVERSATIONS, Challenge
from mlx_referee.formats.conversations import DraftGolden, read_conversations
from mlx_referee.formats.private import DraftBundle
from mlx_referee.formats.questions import Question
from mlx_referee.formats.records import Records
from mlx_referee.formats.score import Row, Score
from mlx_referee.formats.totals import AnyFigures
from mlx_referee.formats.types import Mode
from mlx_referee.measure.tokenizer import open_tokenizer


class DraftTrack(Track[DraftGolden, DraftBundle]):
    """A submission is a server. Nothing is timed, so there are no sessions and no questions."""

    required_files = ("serve.sh",)
    public_texts = PUBLIC_CONVERSATIONS
    bundle_kind = DraftBundle
    scoring = scoring.RULES
    transformed_sides = ()
    runs_a_server = True
    has_public_gate = False
    par = 0
    unit = ""
    lede = "How well, from 0 to 1, each drafter predicts"
    hidden_failure_advice = "It failed on hidden data. First see whether `referee run` fails too."
    private_usage = "--texts CONVERSATIONS"
    unused_flags = (
        UnusedFlags(
            command="golden",
            flags=("--upgrade", "--questions"),
            message="--upgrade and --questions: the draft track has no use for them.",
        ),
        CASES_AND_SEED,
        UnusedFlags(
            command="private",
            flags=("--questions",),
            message="--questions: the draft track asks none. Leave it out.",
        ),
    )

    def fit_lengths(self, challenge: Challenge, context_tokens: int) -> dict[str, Any]:
        return golden.fit_lengths(challenge, context_tokens)

    def read_texts(self, paths: Sequence[Path], encoding: str | None) -> Mapping[str, str]:
        return read_conversations(paths, encoding)

    def split_texts(self, texts: Mapping[str, str]) -> TextsByKind:
        return TextsByKind(prose={}, conversations=texts)

    def plan_hidden(
        self, challenge: Challenge, texts: Mapping[str, str], case_count: int | None
    ) -> RecordingPlan:
        return golden.plan_hidden(challenge, texts, case_count)

    def record(self, context: RunContext, plan: RecordingPlan) -> DraftGolden:
        return golden.make_golden(context, plan)

    def make_bundle(
        self, context: RunContext, plan: RecordingPlan, questions: Sequence[Question]
    ) -> DraftBundle:
        held_out = self.record(context, plan)
        with open_tokenizer(context) as tokenizer:
            texts = tuple(tokenizer.decode(held_out.passages()))
        return DraftBundle(golden=held_out, texts=texts)

    def read_golden(self, path: Path) -> DraftGolden:
        return golden.read_golden(path)

    def data_faults(
        self, challenge: Challenge, public: DraftGolden, bundle: DraftBundle | None
    ) -> list[str]:
        return golden.data_faults(challenge, public, bundle)

    def shard_fault(self, challenge: Challenge, mode: Mode, count: int) -> str | None:
        if count > 1:
            return "the draft track has no sessions to share out. Leave it out."
        return None

    def measure(
        self, context: RunContext, entry: Entry[DraftGolden], checkpoint: Checkpointer
    ) -> None:
        replay.measure(context, entry, checkpoint)

    def is_reviewed(self, challenge: Challenge) -> bool:
        return True

    def sum_up(self, records: Records) -> AnyFigures:
        return totals.sum_up(records)

    def coverage_faults(
        self, records: Records, public: DraftGolden, bundle: DraftBundle | None
    ) -> list[str]:
        return golden.coverage_faults(records, public, bundle)

    def describe(self, challenge: Challenge) -> list[Row]:
        return summary.describe(challenge)

    def summarise(self, score: Score) -> list[Row]:
        return summary.summarise(score)
