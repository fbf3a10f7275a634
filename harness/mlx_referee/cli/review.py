"""`referee review`: its flags, and what they ask for."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from mlx_referee.cli import flags
from mlx_referee.errors import Exit, UsageError

if TYPE_CHECKING:
    from mlx_referee.cli.terminal import Terminal
    from mlx_referee.formats.review import Evidence, Place, Review, ReviewCheck

_EXITS = {"passed": Exit.PASSED, "failed": Exit.FAILED, "incomplete": Exit.INCOMPLETE}
_STATES = {True: "passed", False: "failed", None: "incomplete"}
_EFFECTS = ("fails", "opens", "informs")
_SHOWN = 8


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_challenge(parser)
    flags.add_candidate(parser).add_argument(
        "--work", metavar="DIR", type=Path, help="review the unfinished run in this run folder"
    )
    parser.add_argument(
        "--trajectory", metavar="PATH", type=Path, help="default: the submission's trajectory/"
    )
    parser.add_argument(
        "--private", metavar="PATH_OR_URL", help="the folder or bucket with the held-out bundle"
    )
    parser.add_argument(
        "--out", metavar="PATH", type=Path, help="the folder for review.json; it may be a run's"
    )
    parser.add_argument(
        "--notes",
        metavar="FILE",
        type=Path,
        help="keep the reviewer's explanations, which are private",
    )
    parser.add_argument(
        "--step", choices=["fetch", "gather", "judge"], help="with --work: only this step"
    )
    group = parser.add_argument_group("a maintainer's verdicts on open checks, or on rules")
    group.add_argument("--verdicts", metavar="CHECK=pass|fail,...", help="the verdicts")
    group.add_argument("--by", metavar="LOGIN", help="whose they are")
    group.add_argument("--digest", metavar="SHA256", help="what they are on, or give --submission")


def run(arguments: Namespace, terminal: "Terminal") -> int:
    from mlx_referee.contest.commands import review
    from mlx_referee.contest.commands.options import ReviewOptions
    from mlx_referee.contest.jobs.options import RunOptions

    _check_flags(arguments)
    submission = flags.optional_path(arguments.submission)
    verdicts = review.parse_verdicts(arguments.verdicts, arguments.by, arguments.digest, submission)
    options = ReviewOptions(arguments.trajectory, arguments.out, arguments.notes, verdicts)
    if arguments.work is not None:
        # The run's own last job gives the verdict, so a workflow goes on to it whatever this says.
        if result := review.review_run(arguments.work, arguments.step, options, terminal):
            _show(terminal, result)
        return Exit.PASSED
    if verdicts:
        result = review.amend(arguments.out, verdicts)
    else:
        run_options = RunOptions(
            challenge=Path(arguments.dir),
            submission=submission,
            ref=arguments.ref,
            pull_request=arguments.pull_request,
            private=arguments.private,
        )
        result = review.review_alone(run_options, options, terminal)
    _show(terminal, result)
    return _EXITS[result.status]


def _check_flags(arguments: Namespace) -> None:
    if arguments.work is None and arguments.out is None:
        raise UsageError("--out is missing. Name the folder that gets review.json.")
    if arguments.work is None and arguments.step is not None:
        raise UsageError("--step needs --work, the folder of a run that `referee setup` started.")
    if arguments.work is not None and (arguments.private or arguments.pull_request):
        raise UsageError("--work: that run has its inputs. Give them to `referee setup` instead.")


def _show(terminal: "Terminal", review: "Review") -> None:
    checks = review.by_name().items()
    terminal.table((name, _account(check), _STATES[check.passed]) for name, check in checks)
    ending = f"Review {review.status}. The submission's digest is {review.submission}"
    terminal.out.print(ending, soft_wrap=True)


def _account(check: "ReviewCheck") -> str:
    weightiest = sorted(check.evidence, key=lambda item: _EFFECTS.index(item.effect))
    lines = [_sentence(item) for item in weightiest[:_SHOWN]]
    if len(weightiest) > _SHOWN:
        lines.append(f"And {len(weightiest) - _SHOWN} more, in review.json.")
    if check.reviewer is not None:
        cited = ", ".join(map(_where, check.reviewer.citations))
        lines.append(f"Reviewer: {check.reviewer.ground.replace('_', ' ')}. {cited}")
    if check.maintainer is not None:
        lines.append(f"Decided by {check.maintainer.by}.")
    return "\n".join(lines)


def _sentence(item: "Evidence") -> str:
    place = f"{_where(item.place)}: " if item.place else ""
    return place + item.sign.meaning + ("" if item.value is None else f" ({item.value:g})")


def _where(place: "Place") -> str:
    return (place.file or f"file {place.number}") + (f":{place.line}" if place.line else "")
