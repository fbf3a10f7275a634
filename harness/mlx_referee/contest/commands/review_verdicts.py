"""Reads a maintainer's verdicts from the flags, and checks that they fit the review."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from mlx_referee.errors import UsageError
from mlx_referee.formats.review import CHECKS, LOGIN, MaintainerVerdict, Review
from mlx_referee.isolation.checkout import committed_digest
from mlx_referee.storage import trees


def parse_verdicts(
    typed: str | None, by: str | None, digest: str | None, submission: Path | None
) -> dict[str, MaintainerVerdict]:
    """Read `CHECK=pass,CHECK=fail`, as verdicts on the `submission`, or else on the `digest`."""
    if typed is None:
        return {}
    if by is None or not re.fullmatch(LOGIN, by):
        raise UsageError("--verdicts needs --by with the maintainer's GitHub login.")
    if submission is not None:
        digest = _digest_of(submission)
    if digest is None or not re.fullmatch("[0-9a-fA-F]{64}", digest):
        raise UsageError("--verdicts needs the --submission that you read, or its --digest.")

    verdicts: dict[str, MaintainerVerdict] = {}
    for item in typed.lower().split(","):
        name, _, word = item.partition("=")
        name = name.strip()
        word = word.strip()
        if not _is_check_name(name) or name in verdicts or word not in ("pass", "fail"):
            raise UsageError(
                f"--verdicts: cannot use {item[:80]!a}. Write CHECK=pass or CHECK=fail, at most"
                f" once for each of {', '.join(CHECKS)}; or for a runtime, rule_1 and so on."
            )
        verdicts[name] = MaintainerVerdict(passed=word == "pass", by=by, submission=digest.lower())
    return verdicts


def check_verdicts(
    verdicts: Mapping[str, MaintainerVerdict], *, submission: str, checks: Collection[str]
) -> None:
    """Refuse verdicts on other checks than these, or on a submission with another digest."""
    for name in verdicts:
        if name not in checks:
            raise UsageError(f"--verdicts: this review has no {name}. Use {', '.join(checks)}.")
    if any(verdict.submission != submission for verdict in verdicts.values()):
        raise UsageError(
            f"--verdicts: are on another submission than {submission}, which is under review."
            " Read that one, and name it."
        )


def check_open(verdicts: Mapping[str, MaintainerVerdict], review: Review) -> None:
    """Refuse a verdict on a drafter's check that is decided. A runtime's rules may be overruled."""
    if review.rules:
        return
    for name, check in review.by_name().items():
        if name in verdicts and check.decided_by in ("evidence", "reviewer"):
            raise UsageError(
                f"--verdicts: {name} is not open; the {check.decided_by} decided it. Leave it out."
            )


def _is_check_name(name: str) -> bool:
    return name in CHECKS or re.fullmatch("rule_[0-9]{1,2}", name) is not None


def _digest_of(submission: Path) -> str:
    if not submission.is_dir():
        raise UsageError(f"--submission {submission}: is not a folder. Check the path.")
    try:
        return committed_digest(submission)
    except trees.TreeError as error:
        raise UsageError(f"--submission {submission}: {error}. Name the reviewed one.") from None
