"""The speed track's work in a run: a golden's cases, fed a token at a time."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.work import GateTasks, VariantTasks
from mlx_referee.contest.tracks.speed.cases import hidden_sessions, public_sessions
from mlx_referee.contest.tracks.speed.rules import require_budget, warn_about_rules
from mlx_referee.formats.challenge import Plan
from mlx_referee.formats.golden import Case, Golden
from mlx_referee.formats.questions import CalibratedQuestion
from mlx_referee.formats.records import BenchmarkRecord
from mlx_referee.formats.score import Row
from mlx_referee.formats.types import Mode, Outcome
from mlx_referee.measure.accuracy import RequestErrors
from mlx_referee.measure.driver import SessionPlan
from mlx_referee.measure.drivers.fed_tokens.driver import FedTokens
from mlx_referee.measure.drivers.fed_tokens.lengths import draw_requests
from mlx_referee.measure.drivers.fed_tokens.requests import FedRequest


class SpeedWork:
    def __init__(self, context: RunContext, public: Golden, pool: Golden | None = None) -> None:
        timed = pool or public
        require_budget(context.challenge, public, timed)
        self._context = context
        self._public = public
        self._pool = pool
        self.public_driver = FedTokens(context, public.sketch_seed or "")
        self.session_driver = FedTokens(context, timed.sketch_seed or "")
        self.times_the_gates_cases = pool is None

    def reference_at_hand(self) -> AbstractContextManager[None]:
        """The golden has all that is needed of it."""
        return nullcontext()

    def gate_tasks(self, mode: Mode, questions: Sequence[CalibratedQuestion]) -> GateTasks:
        warn_about_rules(self._context)
        lengths = draw_requests(self._context, self._public.cases)
        return GateTasks(
            title=f"Checking against the public golden, and at {len(lengths)} other lengths",
            cases=[FedRequest.of(case) for case in self._gate_cases(mode)],
            questions=[_question_request(question) for question in questions],
            lengths=lengths,
        )

    def variant_tasks(self) -> VariantTasks:
        gate = self.gate_tasks("preview", questions=())
        if not self._context.on_gpu:
            # In float32 one case parts the groups a thousandfold, and a CPU has no time for more.
            gate = replace(gate, cases=[max(gate.cases, key=lambda case: case.work)])
        return VariantTasks(gate, longest_reply=self._context.challenge.golden_steps)

    def judged_parts(self, errors: Sequence[RequestErrors]) -> list[Sequence[RequestErrors]]:
        return []

    def session_plans(
        self, mode: Mode, plan: Plan, indexes: Sequence[int]
    ) -> dict[int, SessionPlan[FedRequest]]:
        if self._pool is None:
            cases_by_session = public_sessions(self._public, plan)
        else:
            cases_by_session = hidden_sessions(self._pool, plan)
        warm_up = [FedRequest.warm_up(self._public.cases[0])]
        plans = {}
        for index in indexes:
            requests = [FedRequest.of(case) for case in cases_by_session[index]]
            plans[index] = SessionPlan(tasks=requests, warm_up=warm_up)
        return plans

    def correctness_rows(self, gate: BenchmarkRecord, outcome: Outcome) -> list[Row]:
        steps = gate.public_gate.checked_steps if gate.public_gate else 0
        return [Row("Correctness", f"{steps:,} golden steps right", outcome)]

    def _gate_cases(self, mode: Mode) -> Sequence[Case]:
        """Choose all, or on a CPU's quick run one session's. A GPU needs all, and has time."""
        if mode == "quick" and not self._context.on_gpu:
            return public_sessions(self._public, self._context.challenge.quick)[0]
        return self._public.cases


def _question_request(question: CalibratedQuestion) -> FedRequest:
    fed_tokens = [question.baseline_first_step.expected]
    return FedRequest(f"question {question.id}", question.prompt_tokens, fed_tokens)
