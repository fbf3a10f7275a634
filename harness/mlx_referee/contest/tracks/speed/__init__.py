"""The speed track: the same model on a faster runtime."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.profile import ProfiledWork
from mlx_referee.contest.tracks.runtimes.track import TimedTrack
from mlx_referee.contest.tracks.speed import (
    cases,
    golden,
    noise_sample,
    profile,
    scoring,
    summary,
    survey,
    totals,
)
from mlx_referee.contest.tracks.speed.rules import require_budget
from mlx_referee.contest.tracks.speed.work import SpeedWork
from mlx_referee.contest.tracks.track import NoiseSample, RecordingPlan
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, Challenge
from mlx_referee.formats.golden import Golden, read_golden
from mlx_referee.formats.private import Bundle
from mlx_referee.formats.questions import Question, QuestionSet
from mlx_referee.formats.records import Records
from mlx_referee.formats.score import Row, Score
from mlx_referee.formats.text import read_texts
from mlx_referee.formats.totals import AnyFigures
from mlx_referee.formats.types import Device, Mode
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.sessions import STINT_SECONDS
from mlx_referee.measure.tokenizer import open_tokenizer

_CUDA_STINT_SECONDS = 0.05


class SpeedTrack(TimedTrack[Golden, Bundle]):
    bundle_kind = Bundle
    scoring = scoring.RULES
    lede = "How much faster than the baseline each runtime runs"
    steps_after_resizing = ("Run `referee golden` and `referee private` again.",)
    first_profiled = profile.PREFILL_CHUNK

    def fit_lengths(self, challenge: Challenge, context_tokens: int) -> dict[str, Any]:
        workload = {"question_tokens": self._fitted_question_tokens(challenge, context_tokens)}
        settings = {"workload": workload}
        if context_tokens < challenge.workload.prompt_tokens + challenge.golden_steps:
            workload["prompt_tokens"] = context_tokens * 2 // 3
            for mode in get_args(Mode):
                steps = min(challenge.plan(mode).decode_tokens, context_tokens // 3)
                settings[mode] = {"decode_tokens": steps}
        return settings

    def survey(
        self,
        context: RunContext,
        public: Golden,
        questions: QuestionSet | None,
        clock: Callable[[], float],
    ) -> list[str]:
        return survey.survey_baseline(context, public, questions, clock)

    def read_texts(self, paths: Sequence[Path], encoding: str | None) -> Mapping[str, str]:
        return read_texts(paths, encoding)

    def plan_hidden(
        self, challenge: Challenge, texts: Mapping[str, str], case_count: int | None
    ) -> RecordingPlan:
        sessions = challenge.official.sessions
        if case_count is not None and case_count < sessions:
            raise UsageError(f"--cases {case_count}: {sessions} sessions need {sessions} or more.")
        return RecordingPlan(
            texts=texts,
            cases=case_count or 2 * sessions,
            min_prompts=sessions * challenge.official.prefills,
            hidden=True,
            gpu_cases=0 if case_count else challenge.gpu_rounds * sessions,
        )

    def record(self, context: RunContext, plan: RecordingPlan) -> Golden:
        return golden.make_golden(context, plan)

    def published_passages(self, context: RunContext, public: Golden) -> Sequence[str]:
        """Spell out every case, since the texts that they were cut from may not have been kept."""
        return _spell_out(context, public)

    def make_bundle(
        self, context: RunContext, plan: RecordingPlan, questions: Sequence[Question]
    ) -> Bundle:
        pool = self.record(context, plan)
        texts = _spell_out(context, pool)
        calibrated = self._hidden_questions(context, questions)
        return Bundle(golden=pool, texts=texts, questions=calibrated)

    def read_golden(self, path: Path) -> Golden:
        return read_golden(path)

    def read_logit_golden(self, source: Path) -> Golden:
        return self.read_golden(source / PUBLIC_GOLDEN)

    def data_faults(self, challenge: Challenge, public: Golden, bundle: Bundle | None) -> list[str]:
        return cases.data_faults(challenge, public, bundle)

    def require_current(
        self, challenge: Challenge, public: Golden, bundle: Bundle | None = None
    ) -> None:
        require_budget(challenge, public, bundle.golden if bundle else public)

    def rounds(self, challenge: Challenge, mode: Mode, device: Device, bundle: Bundle) -> int:
        return cases.rounds_for(challenge, mode, device, bundle.golden)

    def _automatic_stint_seconds(self, device: Device) -> float:
        """A CUDA host's speed jumps quickly, so it gets short stints.

        They would cost too much on Metal, whose watch is slow. On the generate track they would
        cut into a pipeline.
        """
        return _CUDA_STINT_SECONDS if device == "cuda" else STINT_SECONDS

    def work(self, context: RunContext, public: Golden, pool: Golden | None = None) -> SpeedWork:
        return SpeedWork(context, public, pool)

    def profile(self, context: RunContext, candidate: Engine, public: Golden) -> list[ProfiledWork]:
        return profile.profile_steps(context, candidate, public)

    def more_sessions_warning(self, challenge: Challenge) -> str | None:
        if challenge.private.sha256 is None:
            return None
        return "The hidden pool may be too small for that. Run `referee private --check`."

    def sample_noise(
        self, context: RunContext, candidate: Engine, public: Golden, sessions: int
    ) -> NoiseSample:
        return noise_sample.sample_noise(context, candidate, public, sessions)

    def sum_up(self, records: Records) -> AnyFigures:
        return totals.sum_up(records)

    def coverage_faults(self, records: Records, public: Golden, bundle: Bundle | None) -> list[str]:
        return cases.coverage_faults(records, public, bundle)

    def describe(self, challenge: Challenge) -> list[Row]:
        return summary.describe(challenge)

    def summarise(self, score: Score) -> list[Row]:
        return summary.summarise(score)


def _spell_out(context: RunContext, recorded: Golden) -> tuple[str, ...]:
    with open_tokenizer(context) as tokenizer:
        return tuple(tokenizer.decode(recorded.passages()))
