"""The question gate: an answer has to begin as the baseline's may, and be the model's own."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import Any, NamedTuple

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.gate import GateResult
from mlx_referee.contest.tracks.runtimes.questions import answer_plan, ask, spoken_tokens, tie_limit
from mlx_referee.contest.tracks.runtimes.rules import budget_rule
from mlx_referee.errors import Code, Exit, RunError
from mlx_referee.formats.private import Answer, Answers
from mlx_referee.formats.questions import CalibratedQuestion, QuestionSet
from mlx_referee.formats.records import FirstTokenGate
from mlx_referee.formats.types import Outcome
from mlx_referee.measure.driver import Driver, SessionPlan, TaskResult
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.fidelity import near_ties
from mlx_referee.stats import significant

REPLAYED_ANSWERS = 16
"""The baseline replays this many answers, drawn in secret after all have been given."""
SHOWN_FAILURES = 10
_SECRET = random.SystemRandom()


class Answered(NamedTuple):
    """What came of asking a run's questions."""

    record: FirstTokenGate
    answers: Answers
    failure: RunError | None


def judge_first_token(question: CalibratedQuestion, token: int, limit: float) -> Outcome:
    """Accept what the question accepts, and whatever nearly ties with the baseline's token.

    A question records only the best few tokens. If all of those tie, so may any other, and the
    outcome is "skipped". The check on the answer's logits then has to decide.
    """
    step = question.baseline_first_step
    tied = near_ties(step, limit)
    if token in tied or token in question.supplied_first_tokens:
        return "passed"
    return "skipped" if len(tied) == len(step.top_ids) else "failed"


@dataclass(frozen=True)
class QuestionGate:
    """It follows a public gate that the candidate has passed."""

    context: RunContext
    driver: Driver[Any, Any]
    questions: QuestionSet
    public_gate: GateResult

    def run(self, candidate: Engine, hidden: bool) -> Answered:
        """Ask the candidate. A fault that the baseline shares is not the candidate's."""
        prompts = [case.prompt_tokens for case in self.questions.cases]
        plan = answer_plan(self.driver, prompts, self.questions.stop_tokens)
        try:
            given = ask(self.context, self.driver, candidate, plan)
        except RunError as error:
            if error.exit is Exit.FAILED:  # a long question may be too much for the baseline too
                self._ask_the_baseline(plan, plan.tasks)
            raise
        missed = self._numbers_with("failed", dict(enumerate(given)))
        if missed:
            answers = self._ask_the_baseline(plan, [plan.tasks[number] for number in missed])
            if shared := self._numbers_with("failed", dict(zip(missed, answers, strict=True))):
                raise self.context.baseline.blame(self._first_token_failure(shared))
            failure: RunError | None = self._first_token_failure(missed)
        else:
            failure = self._check_answers(plan, given, hidden)
        return Answered(_record(given, len(missed)), self._answers(given), failure)

    def judge_those_in_the_gate(self) -> RunError | None:
        """Judge the first tokens of questions that were asked along with the public gate."""
        gate = self.public_gate
        asked = slice(gate.first_question, gate.first_question + len(self.questions.cases))
        missed = self._numbers_with("failed", dict(enumerate(gate.candidate[asked])))
        shared = self._numbers_with("failed", dict(enumerate(gate.baseline[asked])))
        own = [number for number in missed if number not in shared]
        return self._first_token_failure(own) if own else None

    def _numbers_with(self, outcome: Outcome, answers: dict[int, TaskResult]) -> list[int]:
        """List the questions whose first token has this outcome."""
        limit = tie_limit(self.context, self.questions.device, self.public_gate.logit_limit)
        return [
            number
            for number, answer in answers.items()
            if judge_first_token(self.questions.cases[number], answer.output_tokens[0], limit)
            == outcome
        ]

    def _ask_the_baseline(
        self, plan: SessionPlan[Any], tasks: Sequence[Any]
    ) -> Sequence[TaskResult]:
        return ask(self.context, self.driver, self.context.baseline, replace(plan, tasks=tasks))

    def _check_answers(
        self, plan: SessionPlan[Any], given: Sequence[TaskResult], hidden: bool
    ) -> RunError | None:
        """Check the logits of some answers, and of each whose first token is undecided."""
        try:
            for answer in given:
                self.driver.check_form(answer, trusted=self.public_gate.baseline[0])
        except RunError as error:
            return error
        drawn = _SECRET.sample(range(len(given)), min(len(given), REPLAYED_ANSWERS))
        undecided = self._numbers_with("skipped", dict(enumerate(given)))
        chosen = [given[number] for number in sorted({*drawn, *undecided})]
        trusted = self._ask_the_baseline(plan, [answer.task for answer in chosen])
        collector = self.driver.collector()
        collector.add(plan.noise_seed, trusted, chosen)
        # The public gate's cases come along because they show what the baseline's own error is.
        cases = [each for each in self.public_gate.errors if each.has_reference.any()]
        errors = [*collector.errors(), *cases]
        return self.driver.judge(budget_rule(self.context), errors, hidden).failure

    def _first_token_failure(self, numbers: Sequence[int]) -> RunError:
        cases = [self.questions.cases[number] for number in numbers[:SHOWN_FAILURES]]
        lines = [f"Question {c.id}: the baseline answers {c.baseline_answer!r}" for c in cases]
        return RunError(Code.FIRST_TOKEN, "\n".join(lines))

    def _answers(self, given: Sequence[TaskResult]) -> Answers:
        answers = [
            Answer(
                prompt=case.prompt,
                references=tuple(case.references),
                tokens=spoken_tokens(answer, self.questions.stop_tokens),
            )
            for case, answer in zip(self.questions.cases, given, strict=True)
        ]
        return Answers(answers=tuple(answers))


def _record(given: Sequence[TaskResult], missed: int) -> FirstTokenGate:
    seconds = [answer.first_token_seconds for answer in given]
    return FirstTokenGate(
        case_count=len(given),
        pass_count=len(given) - missed,
        mean_seconds=significant(fmean(seconds), 2),
        p50_seconds=significant(median(seconds), 2),
        max_seconds=significant(max(seconds), 2),
    )
