"""Which cases and questions a run uses, and whether there are enough of them."""

import random

from msgspec.structs import replace

from mlx_referee.formats.challenge import Challenge, Plan
from mlx_referee.formats.golden import Case, Golden
from mlx_referee.formats.private import Bundle
from mlx_referee.formats.questions import QuestionSet
from mlx_referee.formats.records import Records

_SECRET = random.SystemRandom()


def shortened(case: Case, steps: int) -> Case:
    return replace(case, steps=case.steps[:steps])


def public_sessions(golden: Golden, plan: Plan) -> list[list[Case]]:
    """For each session a full request, then other prompts to prefill, as far as there are any."""
    full, sessions = full_cases(golden, plan), []
    for index in range(plan.sessions):
        chosen = full[index % len(full)]
        others = [case for case in golden.cases if case is not chosen]
        extra = min(plan.prefills - 1, len(others))
        prefills = [others[(index * extra + n) % len(others)] for n in range(extra)]
        sessions.append(_requests(chosen, prefills, plan))
    return sessions


def hidden_sessions(pool: Golden, plan: Plan) -> list[list[Case]]:
    """Drawn at random and never twice, so that nothing learnt in one session helps in another."""
    chosen = _SECRET.sample(full_cases(pool, plan), plan.sessions)
    names, extra = {case.name for case in chosen}, plan.prefills - 1
    rest = _SECRET.sample([c for c in pool.cases if c.name not in names], plan.sessions * extra)
    sessions = [
        _requests(case, rest[n * extra : (n + 1) * extra], plan) for n, case in enumerate(chosen)
    ]
    # Or a worker would know which prompt it decodes after, and could move work into that one alone.
    return [_SECRET.sample(requests, len(requests)) for requests in sessions]


def golden_faults(challenge: Challenge, golden: Golden) -> list[str]:
    wanted, longest = challenge.workload.prompt_tokens, max(len(c.steps) for c in golden.cases)
    faults = [
        f"cases[{number}].prompt_tokens: has {len(case.prompt_tokens)} tokens, but"
        f" workload.prompt_tokens is {wanted}."
        for number, case in enumerate(golden.cases)
        if len(case.prompt_tokens) != wanted
    ][:1]
    if longest != challenge.golden_steps:
        faults.append(
            f"cases: the longest has {longest} steps, but the challenge's largest decode_tokens"
            f" is {challenge.golden_steps}."
        )
    return faults


def describe(golden: Golden) -> str:
    full = sum(len(case.steps) > 1 for case in golden.cases)
    return f"{full} full and {len(golden.cases) - full} prefill-only cases"


def coverage_faults(records: Records, public: Golden, bundle: Bundle | None) -> list[str]:
    gate = records.benchmark.public_gate if records.benchmark else None
    steps = sum(len(case.steps) for case in public.cases)
    short = gate and gate.passed and records.setup.mode != "quick" and gate.checked_steps != steps
    return ["The public gate did not check the whole golden."] if short else []


def chosen_questions(questions: QuestionSet, plan: Plan, hidden: bool) -> QuestionSet:
    """Hidden questions come in a new order each run, so a worker cannot answer by position."""
    cases = _SECRET.sample(questions.cases, len(questions.cases)) if hidden else questions.cases
    return replace(questions, cases=tuple(cases[: plan.max_questions]))


def full_cases(golden: Golden, plan: Plan) -> list[Case]:
    return [case for case in golden.cases if len(case.steps) >= plan.decode_tokens]


def _requests(full: Case, prefills: list[Case], plan: Plan) -> list[Case]:
    return [shortened(full, plan.decode_tokens), *(shortened(case, 1) for case in prefills)]
