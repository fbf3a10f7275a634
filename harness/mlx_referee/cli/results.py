"""Shows a score: a small table, then the verdict in words."""

from pathlib import Path

from mlx_referee.cli.terminal import STYLES, Terminal
from mlx_referee.formats.score import Score
from mlx_referee.formats.text import neutralise
from mlx_referee.publish.wording import CHANGES, HOLDS, score_text
from mlx_referee.tracks import track_of


def show_score(terminal: Terminal, score: Score, public: Path) -> None:
    headline = ("Score", score_text(score), score.change or score.status)
    rows = track_of(score).summarise(score)
    terminal.table([headline, *((row.name, row.result, row.outcome) for row in rows)])

    if score.failure is not None:
        terminal.explain(score.failure.code, score.failure.detail, terminal.out)
    else:
        terminal.out.print(f"Passed. {CHANGES[score.change]}", style=STYLES["passed"])
    if score.hold is not None:
        terminal.out.print(HOLDS[score.hold])
    kind = "Official" if score.mode == "official" else f"Unofficial ({score.mode})"
    terminal.out.print(neutralise(f"{kind}. The records are in {public}"), soft_wrap=True)
