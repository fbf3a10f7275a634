"""The files through which a GitHub Actions step reports. Outside Actions these do nothing."""

import os
import re
from pathlib import Path
from typing import NamedTuple


class RunAttempt(NamedTuple):
    run_id: str
    attempt: int


def add_to_summary(markdown: str) -> None:
    _append("GITHUB_STEP_SUMMARY", markdown)


def set_output(name: str, value: int | str) -> None:
    _append("GITHUB_OUTPUT", f"{name}={value}")


def workflow_run() -> RunAttempt:
    """Return the run's id and its attempt. Outside Actions there is no id, and one attempt."""
    attempt = _digits_in("GITHUB_RUN_ATTEMPT") or "1"
    return RunAttempt(run_id=_digits_in("GITHUB_RUN_ID"), attempt=int(attempt))


def _digits_in(variable: str) -> str:
    """Return an environment variable if it is a number, and otherwise an empty string."""
    value = os.environ.get(variable, "")
    return value if re.fullmatch(r"[0-9]{1,15}", value) else ""


def _append(variable: str, text: str) -> None:
    if path := os.environ.get(variable):
        with Path(path).open("a", encoding="utf-8") as file:
            print(text, file=file)
