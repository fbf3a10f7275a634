"""The generate track's work in a run: its scenarios, drawn afresh from the texts."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.generate.summary import sampling_rows
from mlx_referee.contest.tracks.runtimes.rules import keeps_reference_loaded, references_at_once
from mlx_referee.contest.tracks.runtimes.work import GateTasks, VariantTasks
from mlx_referee.formats.challenge import Plan
from mlx_referee.formats.corpus import Corpus
from mlx_referee.formats.questions import ANSWER_TOKENS, CalibratedQuestion
from mlx_referee.formats.records import BenchmarkRecord
from mlx_referee.formats.score import Row
from mlx_referee.formats.types import Mode, Outcome
from mlx_referee.measure.accuracy import RequestErrors
from mlx_referee.measure.driver import SessionPlan, new_noise_seed
from mlx_referee.measure.drivers.shared_noise.driver import SharedNoise
from mlx_referee.measure.drivers.shared_noise.judging import by_scenario
from mlx_referee.measure.scenarios.prompts import Drawer, draw_session, tokenize_corpora
from mlx_referee.measure.scenarios.turns import Turn

_VARIANT_GATES_ON_A_GPU = 10
"""In 16 bits, one public gate has too few tokens to tell the mildest mutants from rounding."""


class GenerateWork:
    times_the_gates_cases = False

    def __init__(self, context: RunContext, public: Corpus, pool: Corpus | None = None) -> None:
        self._context = context
        corpora = tokenize_corpora(context, public, *([pool] if pool else []))
        self._public = corpora[0]
        self._pool = corpora[1] if pool else None
        self.public_driver = SharedNoise(context, context.reference, references_at_once(context))
        self.session_driver = self.public_driver

    def reference_at_hand(self) -> AbstractContextManager[None]:
        """One worker then replays the public gate, the sessions and the answers."""
        if keeps_reference_loaded(self._context):
            return self.public_driver.reference_worker.standing_by()
        return nullcontext()

    def gate_tasks(self, mode: Mode, questions: Sequence[CalibratedQuestion]) -> GateTasks:
        """Ask for each scenario once."""
        turns = Drawer(self._public).draw_each(self._context.challenge.scenario)
        return GateTasks(
            title="Generating each scenario on the public texts",
            cases=self._cut_short_if_quick(turns, mode),
            questions=[
                self.public_driver.greedy_task(each.id, each.prompt_tokens, ANSWER_TOKENS, ())
                for each in questions
            ],
            noise_seed=new_noise_seed(),
        )

    def variant_tasks(self) -> VariantTasks:
        gates = _VARIANT_GATES_ON_A_GPU if self._context.on_gpu else 1
        turns = Drawer(self._public).draw_each(self._context.challenge.scenario * gates)
        gate = GateTasks(title="Generating each scenario", cases=turns, noise_seed=new_noise_seed())
        longest = max(prompt.output_length for turn in turns for prompt in turn.prompts)
        return VariantTasks(gate, longest_reply=longest)

    def judged_parts(self, errors: Sequence[RequestErrors]) -> list[Sequence[RequestErrors]]:
        return list(by_scenario(errors).values())

    def session_plans(
        self, mode: Mode, plan: Plan, indexes: Sequence[int]
    ) -> dict[int, SessionPlan[Turn]]:
        scenarios = self._context.challenge.scenarios_for(mode, self._context.on_gpu)
        plans = {}
        for index in indexes:
            drawn = draw_session(scenarios, self._public, self._pool)
            plans[index] = replace(drawn, tasks=self._cut_short_if_quick(drawn.tasks, mode))
        return plans

    def correctness_rows(self, gate: BenchmarkRecord, outcome: Outcome) -> list[Row]:
        return sampling_rows(gate.sampling, outcome)

    def _cut_short_if_quick(self, turns: Sequence[Turn], mode: Mode) -> Sequence[Turn]:
        if mode != "quick":
            return turns
        return [turn.shortened(self._context.challenge.quick.decode_tokens) for turn in turns]
