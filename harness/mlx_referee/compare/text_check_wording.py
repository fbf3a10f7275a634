"""The check of the text that the sides wrote, in words, and the column "Same model". Pure.

The shipped engines' text gets a test of its likelihood. That of a runtime.py is replayed, which
gives errors of logits.
"""

from mlx_referee.compare.conclusion import is_at_fault
from mlx_referee.compare.finding_wording import TitledText
from mlx_referee.formats.comparison import (
    OVERALL,
    PAST_1024,
    SAMPLER,
    Check,
    Comparison,
    ModelRecord,
    Result,
)

_TITLES = {OVERALL: "All tokens", SAMPLER: "Sampler", PAST_1024: "Past 1,024 tokens"}


def check_lines(record: ModelRecord) -> list[str]:
    ran = [check for check in record.checks if check.outcome != "skipped"]
    return [_check_line(check) for check in ran if check.name in _TITLES]


def _check_line(check: Check) -> str:
    line = f"{_TITLES[check.name]}: {check.outcome}."
    if check.error is not None and check.base_error is not None and check.allowed_error is not None:
        return (
            f"{line} Over {check.tokens:,} tokens, HEAD's logit error is {check.error:.2g} and"
            f" BASE's {check.base_error:.2g}. The limit is {check.allowed_error:.2g}."
        )
    if check.name == OVERALL and check.outcome == "passed" and check.tokens:
        return (
            "Likelihood: the timed text is as likely as the model's own, over"
            f" {check.tokens:,} tokens."
        )
    return line


def unchecked_text(record: ModelRecord) -> list[TitledText]:
    """Give a line for each reason, with the scenarios whose text was not checked for it."""
    names_by_reason: dict[str, list[str]] = {}
    for check in record.checks:
        if check.outcome == "skipped":
            names_by_reason.setdefault(check.reason, []).append(check.name)
    lines = []
    for reason, names in names_by_reason.items():
        listed = ", ".join(name for name in names if name != OVERALL) or OVERALL
        lines.append(TitledText("Text not checked", f"{listed} ({reason})" if reason else listed))
    return lines


def failure_details(record: ModelRecord) -> list[TitledText]:
    return [
        TitledText(f"Another model: {_title(check)}", check.reason) for check in _to_blame(record)
    ]


def _to_blame(record: ModelRecord) -> list[Check]:
    """The check of all tokens is to blame only if no part of them failed."""
    failed = [check for check in record.checks if check.outcome == "failed"]
    return [check for check in failed if check.name != OVERALL] or failed


def _title(check: Check) -> str:
    return _TITLES[check.name].lower() if check.name in _TITLES else f"scenario {check.name}"


def same_model_cell(result: Result, record: ModelRecord, comparison: Comparison) -> str:
    """Say NO only of the row that is to blame, and yes only of one whose own text was checked."""
    if result.speedup is None:
        return "skipped"
    outcome = next((each.outcome for each in record.checks if each.name == result.scenario), None)
    if outcome == "failed":
        return "NO"
    whole_is_to_blame = any(check.name == OVERALL for check in _to_blame(record))
    if result.same_model is False or whole_is_to_blame:
        if not is_at_fault(record, accept_change=False, max_kl=comparison.max_kl):
            return "close enough"
        if not is_at_fault(record, comparison.accept_change):
            return "change accepted"
        return "NO" if result.scenario == OVERALL else "fails elsewhere"
    return "yes" if outcome == "passed" and result.same_model else "text not checked"
