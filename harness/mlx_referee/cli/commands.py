"""Every command, in the order of `referee --help`. A function's docstring is its help."""

from cyclopts import App

from mlx_referee.cli import (
    board,
    check_github,
    comment,
    compare,
    compare_github,
    contest_workflows,
    machine,
    organise,
    review,
    runs,
    validate,
)

REFEREE = App(
    name="referee",
    help="""Is it still the same model, and how much faster is it, give or take?

    exit codes: 0 passed; 1 the submission failed; 2 bad usage or organiser input; 3 incomplete,
    through no fault of the submission
    """,
    # `dispatch` answers these two itself, since Cyclopts would load rich to print them.
    help_flags=(),
    version_flags=(),
)
REFEREE.command(compare.compare)
REFEREE.command(compare_github.compare_workflows)
REFEREE.command(compare_github.compare_comment)
REFEREE.command(organise.init)
REFEREE.command(runs.run)
REFEREE.command(runs.check)
REFEREE.command(runs.profile)
for job, summary in runs.JOB_SUMMARIES.items():
    REFEREE.command(runs.job_command(job), name=job, help=f"One job: {summary}.")
REFEREE.command(validate.validate)
REFEREE.command(runs.merge)
REFEREE.command(organise.calibrate)
REFEREE.command(organise.mutants)
REFEREE.command(organise.golden)
REFEREE.command(organise.private)
REFEREE.command(organise.questions)
REFEREE.command(organise.prepare)
REFEREE.command(organise.upgrade)
REFEREE.command(comment.comment)
REFEREE.command(review.review)

_BOARD = App(
    name="board", help="Keep the leaderboard, and build its site.", help_flags=(), version_flags=()
)
REFEREE.command(_BOARD)
_BOARD.command(board.add)
for action, summary in board.RULING_SUMMARIES.items():
    _BOARD.command(board.ruling_command(action), name=action, help=summary)
_BOARD.command(board.admit)
_BOARD.command(board.build)
_BOARD.command(board.show)

REFEREE.command(contest_workflows.workflows)
REFEREE.command(check_github.check_github)
REFEREE.command(machine.doctor)
REFEREE.command(machine.clean)
