"""The files through which a GitHub Actions step reports. Outside Actions these do nothing."""

import os
import re
from pathlib import Path


def add_to_summary(markdown: str) -> None:
    _append("GITHUB_STEP_SUMMARY", markdown)


def set_output(name: str, value: int | str) -> None:
    _append("GITHUB_OUTPUT", f"{name}={value}")


def workflow_run() -> tuple[str, int]:
    """Return the run's id and its attempt. Outside Actions there is no id, and one attempt."""
    run, attempt = (
        value if re.fullmatch(r"[0-9]{1,15}", value := os.environ.get(name, "")) else ""
        for name in ("GITHUB_RUN_ID", "GITHUB_RUN_ATTEMPT")
    )
    return run, int(attempt or 1)


def _append(variable: str, text: str) -> None:
    if path := os.environ.get(variable):
        with Path(path).open("a", encoding="utf-8") as file:
            print(text, file=file)
