"""The generate track: the same model, generating freely, timed from request to last token."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.generate import (
    corpus,
    lengths,
    noise_sample,
    profile,
    scoring,
    summary,
    survey,
    totals,
)
from mlx_referee.contest.tracks.generate.work import GenerateWork
from mlx_referee.contest.tracks.runtimes.profile import ProfiledWork
from mlx_referee.contest.tracks.runtimes.track import NO_QUESTIONS, TimedTrack
from mlx_referee.contest.tracks.track import (
    CASES_AND_SEED,
    NoiseSample,
    RecordingPlan,
    TokenCounts,
    UnusedFlags,
)
from mlx_referee.errors import DocumentError, UsageError
from mlx_referee.formats.challenge import PUBLIC_CONVERSATIONS, PUBLIC_TEXTS, Challenge
from mlx_referee.formats.corpus import Corpus, read_material
from mlx_referee.formats.private import CorpusBundle
from mlx_referee.formats.questions import Question, QuestionSet
from mlx_referee.formats.records import Records
from mlx_referee.formats.score import Row, Score
from mlx_referee.formats.totals import AnyFigures
from mlx_referee.formats.types import Mode
from mlx_referee.measure.engine import Engine
from mlx_referee.progress import Progress


class GenerateTrack(TimedTrack[Corpus, CorpusBundle]):
    """Nothing of the baseline's is recorded. A corpus of texts takes the golden's place."""

    bundle_kind = CorpusBundle
    scoring = scoring.RULES
    lede = "How much faster than the baseline each runtime generates with"
    steps_after_resizing = ("If hidden texts are pinned, run `referee private --check`.",)
    first_profiled = profile.SCENARIO
    unused_flags = (
        UnusedFlags(
            command="golden",
            flags=("--texts", "--upgrade", "--out"),
            message=f"This track has no golden. Put your texts in {PUBLIC_TEXTS}, and use"
            " `referee golden` only to calibrate questions.",
        ),
        CASES_AND_SEED,
    )

    def fit_lengths(self, challenge: Challenge, context_tokens: int) -> dict[str, Any]:
        question_tokens = self._fitted_question_tokens(challenge, context_tokens)
        scenarios = [lengths.fitted_to_context(each, context_tokens) for each in challenge.scenario]
        return {"workload": {"question_tokens": question_tokens}, "scenario": scenarios}

    def scenario_lengths(
        self, challenge: Challenge, prompt_tokens: int | None, decode_tokens: int | None
    ) -> dict[str, Any]:
        return {"scenario": lengths.with_longest(challenge.scenario, prompt_tokens, decode_tokens)}

    def session_tokens(self, challenge: Challenge, mode: Mode, on_gpu: bool) -> TokenCounts:
        return lengths.session_tokens(challenge.scenarios_for(mode, on_gpu))

    def deferred_steps(self, name: str, folder: str) -> str:
        return (
            "Its questions belong to another model."
            f" Calibrate them with `referee golden {folder}`, or run the\n"
            f'"{name} prepare" workflow and commit the files that it makes.'
            " That also estimates a run's time."
        )

    def survey(
        self,
        context: RunContext,
        public: Corpus,
        questions: QuestionSet | None,
        clock: Callable[[], float],
    ) -> list[str]:
        return survey.survey_baseline(context, public, questions, clock)

    def read_texts(self, paths: Sequence[Path], encoding: str | None) -> Mapping[str, str]:
        return read_material(paths, encoding)

    def texts_for_golden(self, source: Path) -> None:
        return None

    def steps_to_use_own_texts(self) -> str:
        return f"replace {PUBLIC_TEXTS} and {PUBLIC_CONVERSATIONS} with your own"

    def plan_hidden(
        self, challenge: Challenge, texts: Mapping[str, str], case_count: int | None
    ) -> RecordingPlan:
        if case_count is not None:
            raise UsageError("--cases: the generate track records no cases. Leave it out.")
        corpus.require_a_sessions_text(challenge, Corpus.of(texts))
        return RecordingPlan(texts=texts, cases=0, min_prompts=0, hidden=True)

    def record(self, context: RunContext, plan: RecordingPlan) -> Corpus:
        return Corpus.of(plan.texts)

    def make_bundle(
        self, context: RunContext, plan: RecordingPlan, questions: Sequence[Question]
    ) -> CorpusBundle:
        hidden = self.record(context, plan)
        return CorpusBundle(corpus=hidden, questions=self._hidden_questions(context, questions))

    def bundle_without_model(
        self, plan: RecordingPlan, questions: Sequence[Question], progress: Progress
    ) -> CorpusBundle | None:
        if questions:  # they are calibrated on the baseline
            return None
        progress.warn(NO_QUESTIONS)
        return CorpusBundle(corpus=Corpus.of(plan.texts), questions=None)

    def read_golden(self, path: Path) -> Corpus:
        return corpus.read_corpus(path)

    def data_faults(
        self, challenge: Challenge, public: Corpus, bundle: CorpusBundle | None
    ) -> list[str]:
        return corpus.data_faults(challenge, public, bundle)

    def public_data_error(self, source: Path, faults: Sequence[str]) -> DocumentError:
        return DocumentError(source / self.public_texts, *faults)

    def work(self, context: RunContext, public: Corpus, pool: Corpus | None = None) -> GenerateWork:
        return GenerateWork(context, public, pool)

    def profile(self, context: RunContext, candidate: Engine, public: Corpus) -> list[ProfiledWork]:
        return profile.profile_scenarios(context, candidate, public)

    def sample_noise(
        self, context: RunContext, candidate: Engine, public: Corpus, sessions: int
    ) -> NoiseSample:
        return noise_sample.sample_noise(context, candidate, public, sessions)

    def sum_up(self, records: Records) -> AnyFigures:
        return totals.sum_up(records)

    def coverage_faults(
        self, records: Records, public: Corpus, bundle: CorpusBundle | None
    ) -> list[str]:
        gate = records.benchmark.public_gate if records.benchmark else None
        if gate and gate.passed and gate.case_count < len(records.setup.challenge.scenario):
            return ["The public gate did not try every scenario."]
        return []

    def describe(self, challenge: Challenge) -> list[Row]:
        return summary.describe(challenge)

    def summarise(self, score: Score) -> list[Row]:
        return summary.summarise(score)
