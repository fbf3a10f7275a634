"""Shows a score: a small table, then the verdict in words."""

from pathlib import Path

from mlx_referee.cli.terminal import STYLES, Terminal
from mlx_referee.formats.score import Score
from mlx_referee.formats.text import neutralise
from mlx_referee.tracks import track_of

_CHANGES = {
    "faster": "It is faster than the baseline.",
    "slower": "It is slower than the baseline.",
    "unclear": "Whether it is faster is unclear: the interval includes 1.",
    None: "",
}


def show_score(terminal: Terminal, score: Score, public: Path) -> None:
    headline: tuple[str, str, str | None] = ("Score", "none", score.status)
    if score.score is not None and score.score_ci95 is not None:
        low, high = score.score_ci95
        headline = (
            "Score",
            f"{score.score:.3f} (95% interval {low:.3f} to {high:.3f})",
            score.change,
        )
    rows = track_of(score).summarise(score)
    terminal.table([headline, *((row.name, row.result, row.outcome) for row in rows)])

    if score.failure is not None:
        terminal.explain(score.failure.code, score.failure.detail, terminal.out)
    else:
        terminal.out.print(f"Passed. {_CHANGES[score.change]}", style=STYLES["passed"])
    if score.hold == "implausible":
        terminal.out.print("The score is beyond what the challenge finds plausible, so it is held.")
    kind = "Official" if score.mode == "official" else f"Unofficial ({score.mode})"
    terminal.out.print(neutralise(f"{kind}. The records are in {public}"), soft_wrap=True)
