"""The commands that run a submission: `run`, each of its jobs, `check`, `profile` and `merge`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from mlx_referee.cli.pages import check_page, write_page
from mlx_referee.cli.parameters import HERE, ChallengeOperand, GivenTerminal
from mlx_referee.cli.terminal import Terminal
from mlx_referee.contest.jobs.options import RefFlag, RunOptions, SubmissionFlag
from mlx_referee.errors import Exit
from mlx_referee.flags import FIELDS_ARE_FLAGS, at_most_one, flag, operand, switch

if TYPE_CHECKING:
    from mlx_referee.formats.records import Job
    from mlx_referee.formats.score import Score

JOB_SUMMARIES: dict["Job", str] = {
    "setup": "check the inputs, fetch the model and test the sandbox",
    "transform": "turn the checkpoint into each side's layout",
    "benchmark": "run the gates and the timed sessions",
    "answers": "turn the questions' continuations into private texts",
    "judge": "have Claude compare those with the references",
}
_RUN_DEFAULTS = RunOptions()
_PROFILE_ACTION = at_most_one()


def run(
    challenge: ChallengeOperand = HERE,
    /,
    *,
    options: Annotated[RunOptions, FIELDS_ARE_FLAGS] = _RUN_DEFAULTS,
    page: Annotated[Path | None, flag("FILE", "also write the run's page, as HTML")] = None,
    terminal: GivenTerminal,
) -> int:
    """Score a submission."""
    from mlx_referee.contest.jobs.pipeline import JOBS, run_jobs

    public = options.out or challenge / "results"
    if page:
        check_page(page, public)
    score = run_jobs(JOBS, replace(options, challenge=challenge, out=public), terminal)
    if page:
        write_page(page, public)
    return _show_ending(score, public, terminal)


def job_command(job: "Job") -> Callable[..., int]:
    """Make the command that runs this one job."""

    def run_job(
        challenge: ChallengeOperand = HERE,
        /,
        *,
        options: Annotated[RunOptions, FIELDS_ARE_FLAGS] = _RUN_DEFAULTS,
        work: Annotated[Path, flag("DIR", "the run folder")],
        terminal: GivenTerminal,
    ) -> int:
        from mlx_referee.contest.jobs.pipeline import run_jobs

        score = run_jobs([job], replace(options, challenge=challenge, work=work), terminal)
        return _show_ending(score, options.out or work / "public", terminal)

    return run_job


def _show_ending(score: "Score", public: Path, terminal: Terminal) -> int:
    from mlx_referee.cli.results import show_score
    from mlx_referee.contest.jobs.pipeline import awaits_a_job

    if score.failure is not None and awaits_a_job(score):
        terminal.note(f"Done. The next job is `referee {score.failure.job}`.")
        return Exit.PASSED
    return show_score(terminal, score, public)


def check(
    source: ChallengeOperand = HERE,
    /,
    *,
    submission: SubmissionFlag = None,
    ref: RefFlag = None,
    full: Annotated[bool, switch("every public case and question")] = False,
    terminal: GivenTerminal,
) -> int:
    """Run the public gates on a submission, with no timing."""
    from mlx_referee.cli.results import show_check, show_score
    from mlx_referee.contest.commands.check import check
    from mlx_referee.contest.jobs.pipeline import JOBS, run_jobs
    from mlx_referee.contest.tracks import track_of
    from mlx_referee.formats.challenge import read_challenge_to_run

    options = RunOptions(challenge=source, submission=submission, ref=ref, quick=not full)
    challenge = read_challenge_to_run(source)
    track = track_of(challenge)
    if not track.has_public_gate:  # its whole run is a check
        rows = track.describe(challenge)
        score = run_jobs(JOBS, options, terminal)
        return show_score(terminal, score, public=None, about=rows)
    checked = check(options, terminal)
    return show_check(terminal, checked.rows, checked.failure)


def profile(
    challenge: ChallengeOperand = HERE,
    /,
    *,
    submission: SubmissionFlag = None,
    ref: RefFlag = None,
    out: Annotated[
        Path | None, flag("FILE", "the trace (default: DIR/profile.json)", group=_PROFILE_ACTION)
    ] = None,
    shell_command: Annotated[
        str | None,
        flag(
            "COMMAND",
            "run this shell command instead, outside the sandbox",
            name="--exec",
            group=_PROFILE_ACTION,
        ),
    ] = None,
    terminal: GivenTerminal,
) -> int:
    """Show where the time goes, in a worker's environment."""
    from mlx_referee.contest.commands.profile import profile, run_command

    options = RunOptions(challenge=challenge, submission=submission, ref=ref, quick=True)
    if shell_command is not None:
        return run_command(options, shell_command, terminal)
    rows = profile(options, out, terminal)
    terminal.table((row.name, row.result, None) for row in rows)
    return Exit.PASSED


def merge(
    paths: Annotated[list[Path], operand("PATH", "a shard's public folder, or a folder of those")],
    /,
    *,
    out: Annotated[Path, flag("PATH", "the run's public folder")],
    terminal: GivenTerminal,
) -> int:
    """Combine the shards of a run."""
    from mlx_referee.cli.results import show_score
    from mlx_referee.contest.commands.merge import merge

    score = merge(paths, out, terminal)
    return show_score(terminal, score, out)
