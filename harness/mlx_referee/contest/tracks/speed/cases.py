"""Which cases and questions a run uses, and whether there are enough of them."""

import random

from msgspec.structs import replace

from mlx_referee.contest.tracks.runtimes.questions import hidden_question_faults
from mlx_referee.formats.challenge import Challenge, Plan
from mlx_referee.formats.golden import Case, Golden
from mlx_referee.formats.private import Bundle
from mlx_referee.formats.records import Records
from mlx_referee.formats.types import Device, Mode

_SECRET = random.SystemRandom()


def shortened(case: Case, steps: int) -> Case:
    return replace(case, steps=case.steps[:steps])


def full_cases(golden: Golden, plan: Plan) -> list[Case]:
    return [case for case in golden.cases if len(case.steps) >= plan.decode_tokens]


def public_sessions(golden: Golden, plan: Plan) -> list[list[Case]]:
    """Give each session a full request, then other prompts to prefill, as far as there are any."""
    full = full_cases(golden, plan)
    sessions = []
    for index in range(plan.sessions):
        chosen = full[index % len(full)]
        others = [case for case in golden.cases if case is not chosen]
        extra = min(plan.prefills - 1, len(others))
        first = index * extra
        prefills = [others[place % len(others)] for place in range(first, first + extra)]
        sessions.append(_requests(chosen, prefills, plan))
    return sessions


def hidden_sessions(pool: Golden, plan: Plan) -> list[list[Case]]:
    """Draw cases at random and never twice, so that nothing learnt in a session helps later."""
    chosen = _SECRET.sample(full_cases(pool, plan), plan.sessions)
    chosen_names = {case.name for case in chosen}
    others = [case for case in pool.cases if case.name not in chosen_names]
    extra = plan.prefills - 1
    prefills = _SECRET.sample(others, plan.sessions * extra)
    sessions = []
    for index, case in enumerate(chosen):
        first = index * extra
        requests = _requests(case, prefills[first : first + extra], plan)
        # Or a worker would know which prompt it decodes after, and could move work into that one.
        sessions.append(_SECRET.sample(requests, len(requests)))
    return sessions


def _requests(full: Case, prefills: list[Case], plan: Plan) -> list[Case]:
    prefill_only = [shortened(case, 1) for case in prefills]
    return [shortened(full, plan.decode_tokens), *prefill_only]


def rounds_for(challenge: Challenge, mode: Mode, device: Device, pool: Golden) -> int:
    """Say how many times over a hidden run does its sessions. No case may be needed twice."""
    if mode != "official" or device == "cpu":
        return 1
    plan = challenge.official
    possible_sessions = min(len(full_cases(pool, plan)), len(pool.cases) // plan.prefills)
    possible_rounds = possible_sessions // plan.sessions
    return max(min(challenge.gpu_rounds, possible_rounds), 1)


def coverage_faults(records: Records, public: Golden, bundle: Bundle | None) -> list[str]:
    setup = records.setup
    gate = records.benchmark.public_gate if records.benchmark else None
    steps = sum(len(case.steps) for case in public.cases)
    faults = []
    if gate and gate.passed and setup.mode != "quick" and gate.checked_steps != steps:
        faults.append("The public gate did not check the whole golden.")
    if bundle and setup.machine:
        rounds = rounds_for(setup.challenge, setup.mode, setup.machine.device, bundle.golden)
        if setup.rounds != rounds:
            faults.append("The run did not plan the right number of sessions.")
    return faults


def data_faults(challenge: Challenge, public: Golden, bundle: Bundle | None) -> list[str]:
    if bundle is None:
        return _golden_faults(challenge, public)
    pool = bundle.golden
    faults = _golden_faults(challenge, pool)
    for plan in (challenge.official, challenge.quick):
        full = len(full_cases(pool, plan))
        needed = plan.sessions * plan.prefills
        if full < plan.sessions or len(pool.cases) < needed:
            faults.append(
                f"cases: {plan.sessions} sessions need {plan.sessions} full cases and {needed} in"
                f" all, but the pool has {full} and {len(pool.cases)}."
            )
            break
    published = {case.prompt_tokens for case in public.cases}
    if any(case.prompt_tokens in published for case in pool.cases):
        faults.append("cases: a hidden prompt is also in the public golden.")
    return faults + hidden_question_faults(challenge, bundle.questions)


def _golden_faults(challenge: Challenge, golden: Golden) -> list[str]:
    faults = []
    wanted = challenge.workload.prompt_tokens
    for number, case in enumerate(golden.cases):
        if len(case.prompt_tokens) != wanted:
            faults.append(
                f"cases[{number}].prompt_tokens: has {len(case.prompt_tokens)} tokens, but"
                f" workload.prompt_tokens is {wanted}."
            )
            break
    longest = max(len(case.steps) for case in golden.cases)
    if longest != challenge.golden_steps:
        faults.append(
            f"cases: the longest has {longest} steps, but the challenge's largest decode_tokens"
            f" is {challenge.golden_steps}."
        )
    return faults
