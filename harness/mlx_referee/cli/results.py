"""Shows a score: a small table, then the verdict in words."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from mlx_referee.cli.terminal import STYLES, Terminal
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.wording import about_folder, change_text, notices, remedy_text, score_text
from mlx_referee.errors import Code, Exit, RunError
from mlx_referee.formats.score import Row, Score
from mlx_referee.formats.text import neutralise
from mlx_referee.storage.runner_files import workflow_run


def show_score(
    terminal: Terminal, score: Score, public: Path | None, about: Sequence[Row] = ()
) -> Exit:
    """Print a score, and return the exit code. A finished shard has done its part, too."""
    if score.failure is not None and score.failure.code is Code.AWAITING_MERGE:
        terminal.note(f"This shard is done, in {public}. Combine them all with `referee merge`.")
        return Exit.PASSED
    headline = ("Score", score_text(score), score.change or score.status)
    if public:
        about = about_folder(public)
    summary = track_of(score).summarise(score)
    terminal.table([headline, *_cells(about), *_cells(summary)])

    if score.failure is not None:
        terminal.explain(score.failure.code, score.failure.detail, terminal.out, remedy_text(score))
    else:
        terminal.out.print(f"Passed. {change_text(score)}".strip(), style=STYLES["passed"])
    for notice in notices(score):
        terminal.out.print(notice)
    if public is not None:
        ending = f"This was {_kind_of_run(score)}. The records are in {public}"
        terminal.out.print(neutralise(ending), soft_wrap=True)
    return Exit.PASSED if score.failure is None else score.failure.code.exit


def _cells(rows: Iterable[Row]) -> list[tuple[str, str, str | None]]:
    return [(row.name, row.result, row.outcome) for row in rows]


def _kind_of_run(score: Score) -> str:
    if score.mode == "official":
        return "an official run"
    run_id, _ = workflow_run()
    return "a preview" if run_id else "a local run"


def result_lines(score: Score, public: Path) -> str:
    """Say what a valid folder's result is. A folder can be a valid record of a failure."""
    failure = score.failure
    rows = [
        Row("Challenge", score.challenge),
        Row("Mode", score.mode),
        Row("Commit", score.metrics.commit or "none"),
        *about_folder(public),
        Row("Status", f"{score.status} ({failure.code})" if failure else score.status),
        Row("Score", change_text(score) if score.head_to_head else score_text(score)),
    ]
    width = max(len(row.name) for row in rows)
    lines = [f"{row.name:{width}}  {row.result}" for row in rows]
    lines += notices(score)
    return "\n".join(neutralise(line) for line in lines)


def show_check(terminal: Terminal, rows: Sequence[Row], failure: RunError | None) -> Exit:
    terminal.table(_cells(rows))
    if failure is not None:
        terminal.explain(failure.code, failure.detail, terminal.out)
        return failure.exit
    terminal.out.print("Passed. `referee run --quick` times it.", style=STYLES["passed"])
    return Exit.PASSED
