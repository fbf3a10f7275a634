"""Which cases and questions a run uses, and whether there are enough of them."""

import random
from collections.abc import Mapping
from typing import Any, get_args

from msgspec.structs import replace

from mlx_referee.contest.tracks.runtimes.questions import hidden_question_faults
from mlx_referee.contest.tracks.track import RecordingPlan
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import Challenge, Plan
from mlx_referee.formats.golden import Case, Golden
from mlx_referee.formats.private import Bundle
from mlx_referee.formats.questions import ANSWER_TOKENS
from mlx_referee.formats.records import Records
from mlx_referee.formats.types import Device, Mode

_SECRET = random.SystemRandom()


def shortened(case: Case, steps: int) -> Case:
    return replace(case, steps=case.steps[:steps])


def public_sessions(golden: Golden, plan: Plan) -> list[list[Case]]:
    """Give each session a full request, then other prompts to prefill, as far as there are any."""
    full, sessions = full_cases(golden, plan), []
    for index in range(plan.sessions):
        chosen = full[index % len(full)]
        others = [case for case in golden.cases if case is not chosen]
        extra = min(plan.prefills - 1, len(others))
        prefills = [others[(index * extra + n) % len(others)] for n in range(extra)]
        sessions.append(_requests(chosen, prefills, plan))
    return sessions


def hidden_sessions(pool: Golden, plan: Plan) -> list[list[Case]]:
    """Draw cases at random and never twice, so that nothing learnt in a session helps later."""
    chosen = _SECRET.sample(full_cases(pool, plan), plan.sessions)
    names, extra = {case.name for case in chosen}, plan.prefills - 1
    rest = _SECRET.sample([c for c in pool.cases if c.name not in names], plan.sessions * extra)
    sessions = [
        _requests(case, rest[n * extra : (n + 1) * extra], plan) for n, case in enumerate(chosen)
    ]
    # Or a worker would know which prompt it decodes after, and could move work into that one alone.
    return [_SECRET.sample(requests, len(requests)) for requests in sessions]


def rounds_for(challenge: Challenge, mode: Mode, device: Device, pool: Golden) -> int:
    """Say how many times over a hidden run does its sessions. No case may be needed twice."""
    if mode != "official" or device == "cpu":
        return 1
    plan = challenge.official
    sessions = min(len(full_cases(pool, plan)), len(pool.cases) // plan.prefills)
    return max(min(challenge.gpu_rounds, sessions // plan.sessions), 1)


def _golden_faults(challenge: Challenge, golden: Golden) -> list[str]:
    wanted, longest = challenge.workload.prompt_tokens, max(len(c.steps) for c in golden.cases)
    faults = [
        f"cases[{number}].prompt_tokens: has {len(case.prompt_tokens)} tokens, but"
        f" workload.prompt_tokens is {wanted}."
        for number, case in enumerate(golden.cases)
        if len(case.prompt_tokens) != wanted
    ][:1]
    if challenge.fidelity.rule == "budget" and golden.sketch_seed is None:
        faults.append("sketch_seed: is null, but a budget needs a golden made in float32.")
    if longest != challenge.golden_steps:
        faults.append(
            f"cases: the longest has {longest} steps, but the challenge's largest decode_tokens"
            f" is {challenge.golden_steps}."
        )
    return faults


def coverage_faults(records: Records, public: Golden, bundle: Bundle | None) -> list[str]:
    gate = records.benchmark.public_gate if records.benchmark else None
    steps = sum(len(case.steps) for case in public.cases)
    faults, setup = [], records.setup
    if gate and gate.passed and setup.mode != "quick" and gate.checked_steps != steps:
        faults.append("The public gate did not check the whole golden.")
    if bundle and setup.machine:
        rounds = rounds_for(setup.challenge, setup.mode, setup.machine.device, bundle.golden)
        if setup.rounds != rounds:
            faults.append("The run did not plan the right number of sessions.")
    return faults


def full_cases(golden: Golden, plan: Plan) -> list[Case]:
    return [case for case in golden.cases if len(case.steps) >= plan.decode_tokens]


def _requests(full: Case, prefills: list[Case], plan: Plan) -> list[Case]:
    return [shortened(full, plan.decode_tokens), *(shortened(case, 1) for case in prefills)]


def plan_hidden(challenge: Challenge, texts: Mapping[str, str], cases: int | None) -> RecordingPlan:
    plan = challenge.official
    if cases is not None and cases < plan.sessions:
        raise UsageError(f"--cases {cases}: {plan.sessions} sessions need {plan.sessions} or more.")
    needed = plan.sessions * plan.prefills
    on_gpu = 0 if cases else challenge.gpu_rounds * plan.sessions
    return RecordingPlan(texts, cases or 2 * plan.sessions, needed, hidden=True, gpu_cases=on_gpu)


def fit_lengths(challenge: Challenge, context_tokens: int) -> dict[str, dict[str, Any]]:
    room = max(context_tokens - ANSWER_TOKENS, 1)
    settings = {"workload": {"question_tokens": min(challenge.workload.question_tokens, room)}}
    if context_tokens < challenge.workload.prompt_tokens + challenge.golden_steps:
        settings["workload"]["prompt_tokens"] = context_tokens * 2 // 3
        for mode in get_args(Mode):
            steps = min(challenge.plan(mode).decode_tokens, context_tokens // 3)
            settings[mode] = {"decode_tokens": steps}
    return settings


def data_faults(challenge: Challenge, public: Golden, bundle: Bundle | None) -> list[str]:
    if bundle is None:
        return _golden_faults(challenge, public)
    pool = bundle.golden
    faults = _golden_faults(challenge, pool)
    for plan in (challenge.official, challenge.quick):
        full, needed = len(full_cases(pool, plan)), plan.sessions * plan.prefills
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
