"""The base of the two tracks whose submissions are runtimes."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlx_referee.contest.tracks.context import Entry, G, RunContext
from mlx_referee.contest.tracks.runtimes.benchmark import run_benchmark
from mlx_referee.contest.tracks.runtimes.check import run_check
from mlx_referee.contest.tracks.runtimes.profile import ProfiledWork
from mlx_referee.contest.tracks.runtimes.questions import calibrate_questions
from mlx_referee.contest.tracks.runtimes.work import TrackWork
from mlx_referee.contest.tracks.track import (
    BASELINE_FILES,
    B,
    Checked,
    Checkpointer,
    NoiseSample,
    TextsByKind,
    Track,
)
from mlx_referee.formats.challenge import PUBLIC_QUESTIONS, PUBLIC_TEXTS, Challenge
from mlx_referee.formats.corpus import CONVERSATION_MARK
from mlx_referee.formats.questions import ANSWER_TOKENS, Question, QuestionSet
from mlx_referee.formats.types import Mode
from mlx_referee.measure.engine import Engine

NO_QUESTIONS = "Without --questions, official runs skip the first-token and semantic gates."


class TimedTrack(Track[G, B]):
    """A track that times a runtime against the baseline, in sessions, and asks it questions."""

    required_files = BASELINE_FILES
    public_texts = PUBLIC_TEXTS
    transformed_sides = ("baseline", "candidate")
    runs_a_server = False
    has_public_gate = True
    par = 1
    unit = "×"
    hidden_failure_advice = "It passed on the public data and failed on hidden data."
    private_usage = "--texts TEXTS --questions FILE"
    steps_after_resizing: tuple[str, ...] = ()
    """What the organiser has to do once `referee calibrate --resize` has changed the lengths."""
    first_profiled: str
    """How the first name in a profile begins. `referee profile` knows its own file by that."""

    def split_texts(self, texts: Mapping[str, str]) -> TextsByKind:
        prose = {}
        conversations = {}
        for name, text in texts.items():
            if name.startswith(CONVERSATION_MARK):
                conversations[name] = text
            else:
                prose[name] = text
        return TextsByKind(prose=prose, conversations=conversations)

    def public_question_file(self, source: Path) -> Path | None:
        path = source / PUBLIC_QUESTIONS
        return path if path.exists() else None

    def shard_fault(self, challenge: Challenge, mode: Mode, count: int) -> str | None:
        sessions = challenge.plan(mode).sessions
        if count > sessions:
            return f"{sessions} sessions make at most {sessions} shards. Use fewer."
        return None

    def is_reviewed(self, challenge: Challenge) -> bool:
        return bool(challenge.review.rules)

    @abstractmethod
    def work(self, context: RunContext, public: G, pool: G | None = None) -> TrackWork:
        """Choose the driver and its tasks. `pool` is the hidden data, if the run has any."""

    def measure(self, context: RunContext, entry: Entry[G], checkpoint: Checkpointer) -> None:
        work = self.work(context, entry.public, entry.pool)
        with work.reference_at_hand():
            run_benchmark(context, work, entry, checkpoint)

    def check(
        self,
        context: RunContext,
        candidate: Engine,
        public: G,
        *,
        questions: QuestionSet | None,
        mode: Mode,
    ) -> Checked:
        """Run the public gates, with no timing."""
        work = self.work(context, public)
        with work.reference_at_hand():
            return run_check(context, work, candidate, questions=questions, mode=mode)

    @abstractmethod
    def profile(self, context: RunContext, candidate: Engine, public: G) -> list[ProfiledWork]:
        """Time and trace each part of the score, on the public data."""

    @abstractmethod
    def sample_noise(
        self, context: RunContext, candidate: Engine, public: G, sessions: int
    ) -> NoiseSample:
        """Time official sessions on the public data, to study the timing itself."""

    def more_sessions_warning(self, challenge: Challenge) -> str | None:
        """Say what may no longer suit the challenge, once its official runs have more sessions."""
        return None

    def _fitted_question_tokens(self, challenge: Challenge, context_tokens: int) -> int:
        room = max(context_tokens - ANSWER_TOKENS, 1)
        return min(challenge.workload.question_tokens, room)

    def _hidden_questions(
        self, context: RunContext, questions: Sequence[Question]
    ) -> QuestionSet | None:
        if not questions:
            context.progress.warn(NO_QUESTIONS)
            return None
        return calibrate_questions(context, questions)
