"""The speed track's hidden bundle: making one, and whether it can serve a challenge."""

from collections.abc import Sequence

from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.private import Bundle, Sources
from mlx_referee.formats.questions import Question, question_faults, questions_asked
from mlx_referee.tracks.runtime import fed_tokens
from mlx_referee.tracks.speed.calibration import calibrate_questions
from mlx_referee.tracks.speed.cases import full_cases, golden_faults
from mlx_referee.tracks.speed.golden import make_golden
from mlx_referee.tracks.tokenizer import open_tokenizer
from mlx_referee.tracks.track import Arena, GoldenOrder


def bundle_order(challenge: Challenge, sources: Sources, cases: int | None) -> GoldenOrder:
    plan = challenge.official
    if cases is not None and cases < plan.sessions:
        raise UsageError(f"--cases {cases}: {plan.sessions} sessions need {plan.sessions} or more.")
    return GoldenOrder(
        sources.by_name, cases or 2 * plan.sessions, min_prompts=plan.sessions * plan.prefills
    )


def make_bundle(arena: Arena, order: GoldenOrder, asked: Sequence[Question]) -> Bundle:
    golden = make_golden(arena, order)
    with open_tokenizer(arena) as tokenizer:
        spelled = tokenizer.decode([[*c.prompt_tokens, *fed_tokens(c)] for c in golden.cases])
    questions = calibrate_questions(arena, asked) if asked else None
    if questions is None:
        arena.progress.warn(
            "Without --questions, official runs skip the first-token and semantic gates."
        )
    return Bundle(golden=golden, texts=tuple(spelled), questions=questions)


def bundle_faults(challenge: Challenge, bundle: Bundle, public: Golden) -> list[str]:
    pool, questions, rules = bundle.golden, bundle.questions, challenge.semantic
    faults = golden_faults(challenge, pool)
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
    asked = questions_asked(questions, challenge.official.max_questions)
    if (asked or rules.required) and asked < rules.min_pass_count:
        faults.append(f"questions: a run asks {asked}, fewer than semantic.min_pass_count.")
    return faults + (
        question_faults(questions, challenge.workload.question_tokens) if questions else []
    )
