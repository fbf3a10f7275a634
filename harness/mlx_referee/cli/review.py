"""`referee review`, and the table that it prints."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from mlx_referee.cli.parameters import HERE, ChallengeOperand, GivenTerminal
from mlx_referee.cli.terminal import EXIT_BY_STATUS, Terminal
from mlx_referee.contest.commands.options import ReviewFiles, ReviewOptions
from mlx_referee.contest.jobs.options import (
    CANDIDATE_SOURCE,
    PullRequestFlag,
    RefFlag,
    RunOptions,
    SubmissionFlag,
)
from mlx_referee.errors import Exit, UsageError
from mlx_referee.flags import FIELDS_ARE_FLAGS, flag

if TYPE_CHECKING:
    from mlx_referee.formats.review import Evidence, Place, Review, ReviewCheck

_DEFAULT_FILES = ReviewFiles()
_STATES = {True: "passed", False: "failed", None: "incomplete"}
_EFFECTS = ("fails", "opens", "informs")
_MAX_EVIDENCE_SHOWN = 8


def review(
    challenge: ChallengeOperand = HERE,
    /,
    *,
    submission: SubmissionFlag = None,
    ref: RefFlag = None,
    pull_request: PullRequestFlag = None,
    work: Annotated[
        Path | None,
        flag("DIR", "review the unfinished run in this run folder", group=CANDIDATE_SOURCE),
    ] = None,
    private: Annotated[
        str | None, flag("PATH_OR_URL", "the folder or bucket with the held-out bundle")
    ] = None,
    files: Annotated[ReviewFiles, FIELDS_ARE_FLAGS] = _DEFAULT_FILES,
    step: Annotated[
        Literal["fetch", "gather", "judge"] | None, flag("NAME", "with --work: only this step")
    ] = None,
    verdicts: Annotated[
        str | None,
        flag("CHECK=pass|fail,...", "a maintainer's verdicts on open checks, or on rules"),
    ] = None,
    by: Annotated[str | None, flag("LOGIN", "whose verdicts they are")] = None,
    digest: Annotated[str | None, flag("SHA256", "what they are on, or give --submission")] = None,
    terminal: GivenTerminal,
) -> int:
    """Check a drafter's provenance, weights and code."""
    from mlx_referee.contest.commands.review import amend, parse_verdicts, review_alone, review_run

    if work is None and files.out is None:
        raise UsageError("--out is missing. Name the folder that gets review.json.")
    if work is None and step is not None:
        raise UsageError("--step needs --work, the folder of a run that `referee setup` started.")
    if work is not None and (private or pull_request):
        raise UsageError("--work: that run has its inputs. Give them to `referee setup` instead.")
    parsed_verdicts = parse_verdicts(verdicts, by, digest, submission)
    options = ReviewOptions(verdicts=parsed_verdicts, **asdict(files))
    if work is not None:
        # The run's own last job gives the verdict, so a workflow goes on to it whatever this says.
        if result := review_run(work, step, options, terminal):
            _show(terminal, result)
        return Exit.PASSED
    if options.verdicts and options.out:
        result = amend(options.out, options.verdicts)
    else:
        run_options = RunOptions(
            challenge=challenge,
            submission=submission,
            ref=ref,
            pull_request=pull_request,
            private=private,
        )
        result = review_alone(run_options, options, terminal)
    _show(terminal, result)
    return EXIT_BY_STATUS[result.status]


def _show(terminal: Terminal, review: "Review") -> None:
    checks = review.by_name().items()
    terminal.table((name, _describe_check(check), _STATES[check.passed]) for name, check in checks)
    ending = f"Review {review.status}. The submission's digest is {review.submission}"
    terminal.out.print(ending, soft_wrap=True)


def _describe_check(check: "ReviewCheck") -> str:
    gravest_first = sorted(check.evidence, key=lambda item: _EFFECTS.index(item.effect))
    lines = [_describe_evidence(item) for item in gravest_first[:_MAX_EVIDENCE_SHOWN]]
    left_out = len(gravest_first) - _MAX_EVIDENCE_SHOWN
    if left_out > 0:
        lines.append(f"And {left_out} more, in review.json.")
    if check.reviewer is not None:
        cited = ", ".join(_describe_place(place) for place in check.reviewer.citations)
        lines.append(f"Reviewer: {check.reviewer.ground.replace('_', ' ')}. {cited}")
    if check.maintainer is not None:
        lines.append(f"Decided by {check.maintainer.by}.")
    return "\n".join(lines)


def _describe_evidence(item: "Evidence") -> str:
    sentence = item.sign.meaning
    if item.place:
        sentence = f"{_describe_place(item.place)}: {sentence}"
    if item.value is not None:
        sentence += f" ({item.value:g})"
    return sentence


def _describe_place(place: "Place") -> str:
    file = place.file or f"file {place.number}"
    return f"{file}:{place.line}" if place.line else file
