"""Explains a wrong answer on a public case, in text that its author can act on."""

from mlx_referee.errors import Code, RunError
from mlx_referee.measure.engine import Bench
from mlx_referee.measure.fidelity import Mismatch
from mlx_referee.measure.tokenizer import open_tokenizer

CONTEXT_TOKENS = 12


def diagnose(bench: Bench, mismatch: Mismatch) -> RunError:
    case, answer, worst = mismatch.case, mismatch.answer, mismatch.comparison
    step, chosen = case.steps[mismatch.index], answer.ids[0]
    place = f"Case {case.name}, step {mismatch.index} of {len(case.steps)}"
    if mismatch.code is Code.INVALID_LOGITS:
        return RunError(mismatch.code, f"{place}: there are too few logits for a vocabulary.")

    before = [*case.prompt_tokens, *case.fed_tokens[: mismatch.index]][-CONTEXT_TOKENS:]
    sequences = [before, [step.expected], [chosen], [worst.token]]
    with open_tokenizer(bench) as tokenizer:
        preceding, expected, actual, furthest = tokenizer.decode(sequences)

    golden = dict(zip(step.top_ids, step.top_logits, strict=True))
    lines = [
        f"{place}, after {preceding!r}",
        f"  expected {expected!r} (token {step.expected}), logit {step.top_logits[0]:.4f}",
        f"  actual   {actual!r} (token {chosen}), logit {answer.logits[0]:.4f}",
    ]
    if chosen != step.expected:
        gap = step.top_logits[0] - golden.get(chosen, step.top_logits[-1])
        bound = "" if chosen in golden else "at least "
        lines.append(
            f"  logit gap: the reference prefers its token by {bound}{gap:.4f};"
            f" a near-tie is {2 * mismatch.tolerance:g} or less"
        )
    lines.append(
        f"  logit error: {worst.error:.4g} on {furthest!r} (token {worst.token});"
        f" the tolerance is {mismatch.tolerance:g}"
    )
    return RunError(mismatch.code, "\n".join(lines))
