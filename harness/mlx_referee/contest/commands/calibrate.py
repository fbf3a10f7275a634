"""`referee calibrate`: the baseline against itself, to learn what this runner can resolve."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from mlx_referee.contest.commands.baseline import baseline_context, variant
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.data import read_public_data
from mlx_referee.contest.tracks import timed_track
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import read_challenge
from mlx_referee.formats.identity import MAX_SHARDS
from mlx_referee.formats.score import Row
from mlx_referee.formats.settings import MAX_SESSIONS
from mlx_referee.measure.sample_size import Noise, TimedPart, balanced_counts
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import machine_lock
from mlx_referee.storage.files import check_writable_file, write_atomically
from mlx_referee.storage.templates import render

USUAL_PRECISIONS = (0.05, 0.02, 0.01, 0.005)


@dataclass(frozen=True)
class CalibrateOptions:
    """`precision` is the 95% half-width that the organiser wants, as a share."""

    sessions: int
    precision: float
    plot: Path
    write: bool
    shards: int = 1
    resize: bool = False
    submission: Path | None = None
    """Timed in place of the baseline's twin. A drafter's luck is noise that the twin lacks."""


def calibrate(source: Path, order: CalibrateOptions, progress: Progress) -> list[Row]:
    challenge = read_challenge(source)
    track, public = timed_track(challenge, "calibrate"), read_public_data(challenge, source).golden
    if order.sessions % 2 or not 4 <= order.sessions <= MAX_SESSIONS:
        raise UsageError(f"--sessions must be an even number from 4 to {MAX_SESSIONS}.")
    if not 1 <= order.shards <= MAX_SHARDS:
        raise UsageError(f"--shards must be from 1 to {MAX_SHARDS}.")
    check_writable_file(order.plot, "--plot")
    with (
        machine_lock(progress),
        baseline_context(challenge, source, progress) as context,
        variant(context, order.submission or source / "baseline") as twin,
    ):
        began = monotonic()
        rehearsal = track.rehearse(context, twin, public, order.sessions)
        seconds = (monotonic() - began) / order.sessions
    sessions, found = rehearsal.sessions, rehearsal.scored
    noise, planned = (
        Noise(found.session_scores, seconds, order.shards),
        max(challenge.official.sessions, 4),
    )
    needed, (low, high) = noise.sessions_for(order.precision), found.score.ci95

    counts = range(4, max(2 * planned, min(2 * (needed or 0), 200), 12) + 1, 2)
    curve = [(count, noise.half_width(count), noise.minutes(count)) for count in counts]
    plot = calibration_svg(noise.scores, curve, planned, order.precision)
    write_atomically(order.plot, plot.encode())
    if order.write and needed is not None:
        update_settings(source, official={"sessions": needed})
        progress.note(f"official.sessions is now {needed}. Commit challenge.toml.")
        if challenge.private.sha256 and needed > challenge.official.sessions:
            progress.warn(
                "The hidden pool may be too small for that. Run `referee private --check`."
            )
    elif order.write:
        progress.warn("No number of sessions reaches that precision, so nothing was changed.")
    sizes = balanced_counts(rehearsal.parts)
    if order.resize and sizes != [part.count for part in rehearsal.parts]:
        update_settings(source, **rehearsal.resized(sizes))
        remake = (
            " Run `referee golden` and `referee private` again." if track.traits.recorded else ""
        )
        progress.note(f"The short parts are now longer.{remake} Then calibrate once more.")
    return [
        Row(
            "The submission" if order.submission else "Baseline against itself",
            f"{found.score.ratio:.3f} ({low:.3f} to {high:.3f})",
        ),
        Row("Schedule", f"{sessions[0].schedule}, frozen by {context.machine.freezer}"),
        Row("Noise", f"{noise.spread:.2%} a session, from {len(sessions)} of {seconds:.0f} s each"),
        *map(_part_row, rehearsal.parts, sizes),
        Row(
            f"An official run of {planned} sessions"
            + (f" on {order.shards} machines" if order.shards > 1 else ""),
            f"±{noise.half_width(planned):.1%}; detects a speedup of"
            f" {noise.detectable(planned):.1%}; {noise.minutes(planned):.0f} min",
        ),
        *(_cost(noise, wanted) for wanted in sorted({*USUAL_PRECISIONS, order.precision})[::-1]),
        Row("Plot", str(order.plot)),
    ]


def _part_row(part: TimedPart, size: int) -> Row:
    text = f"{part.spread:.2%} a session, from {part.seconds:.2g} s of it"
    advice = f"; too short: raise {part.setting} to {size}" if size > part.count else ""
    return Row(f"Noise of {part.name}", text + advice)


def _cost(noise: Noise, precision: float) -> Row:
    sessions = noise.sessions_for(precision)
    cost = sessions and f"{sessions} sessions, {noise.minutes(sessions):.0f} min"
    return Row(f"For ±{100 * precision:g}%", cost or f"over {MAX_SESSIONS} sessions")


_WIDTH, _HEIGHT, _TICKS = 300, 200, 4


def calibration_svg(
    scores: Sequence[float],
    curve: Sequence[tuple[int, float, float]],
    planned: int,
    precision: float,
) -> str:
    """A point of `curve` is a number of sessions, its half-width and its minutes."""
    reach = max(1.2 * max(abs(score - 1) for score in scores), 1e-4)
    top = max(2 * precision, 1.1 * curve[1][1])
    most = curve[-1][0]
    shares = [tick / _TICKS for tick in range(_TICKS + 1)]
    return render(
        "calibration.svg",
        {"px": "{:.1f}".format},
        width=_WIDTH,
        height=_HEIGHT,
        dots=[
            (_WIDTH * (index + 0.5) / len(scores), _HEIGHT * (1 - (score - 1) / reach) / 2)
            for index, score in enumerate(scores)
        ],
        score_ticks=[(_HEIGHT * share, f"{reach * (1 - 2 * share):+.1%}") for share in shares],
        line=[
            (_WIDTH * count / most, _HEIGHT * (1 - width / top))
            for count, width, _ in curve
            if width <= top
        ],
        width_ticks=[(_HEIGHT * share, f"±{top * (1 - share):.1%}") for share in shares],
        cost_ticks=[
            (_WIDTH * count / most, count, f"{minutes:.0f} min")
            for count, _, minutes in curve[::-1][:: max(len(curve) // _TICKS, 1)]
        ],
        planned=_WIDTH * planned / most,
        wanted=_HEIGHT * (1 - precision / top),
    )
